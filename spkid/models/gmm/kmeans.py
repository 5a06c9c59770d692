"""scikit-learn's k-means, restricted to the calling thread."""

from typing import TYPE_CHECKING, Any

from spkid.arrays import Array
from spkid.parallel import get_thread_pools

if TYPE_CHECKING:
    from sklearn.cluster import KMeans


def fit_kmeans(
    points: Array, cluster_count: int, seed: int, weights: Array | None = None, **options: Any
) -> KMeans:
    """Fit `KMeans(**options)` to `points` [N, D], which have the sample `weights` [N].

    More OpenMP threads would compete with spkid's own threads, and would change the rounding.
    """
    from sklearn.cluster import KMeans

    with get_thread_pools().limit(limits=1, user_api="openmp"):
        return KMeans(cluster_count, random_state=seed, **options).fit(points, sample_weight=weights)
