"""Average linkage and nearest neighbors of length-normalized embeddings, by cosine similarity."""

from dataclasses import dataclass

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.parallel import map_in_threads

TILE_SIZE = 1024
"""SciPy needs the whole distance matrix, so more embeddings are clustered in tiles, in linear memory."""
MAX_EXACT_CLUSTERS = 4000
APPROXIMATE_MERGE_TOLERANCE = 0.1
"""Above `MAX_EXACT_CLUSTERS`, a cluster also joins its nearest neighbor if their similarity is within this
of the neighbor's highest. Few rounds are then needed."""


@dataclass(frozen=True)
class Dendrogram:
    """The merges of average linkage, in order of decreasing similarity."""

    embedding_count: int
    pairs: Array
    """[merges, 2]: the index of one embedding from each of the two clusters."""
    similarities: Array
    """[merges]: the mean cosine similarity across the two clusters."""

    def count_clusters(self, threshold: float) -> int:
        """Return the number of clusters after all the merges whose similarity exceeds `threshold`."""
        return self.embedding_count - int((self.similarities > threshold).sum())

    def assign_labels(self, cluster_count: int) -> Array:
        """Return the label of each embedding when `cluster_count` clusters are left."""
        merge_count = self.embedding_count - cluster_count
        return label_connected_components(self.embedding_count, self.pairs[:merge_count])


def build_dendrogram(embeddings: Array, min_similarity: float = -np.inf) -> Dendrogram:
    """Run average linkage on `embeddings` [count, dimension], and keep the merges above `min_similarity`."""
    if 2 <= len(embeddings) <= TILE_SIZE:
        pairs, similarities = _link_with_scipy(embeddings)
    else:
        pairs, similarities = _link_in_tiles(embeddings, min_similarity)
    order = np.argsort(-similarities, kind="stable")
    order = order[similarities[order] > min_similarity]
    return Dendrogram(len(embeddings), pairs[order], similarities[order])


def _link_with_scipy(embeddings: Array) -> tuple[Array, Array]:
    """Return the pairs and the similarities of a `Dendrogram`."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    cosines = squareform(embeddings @ embeddings.T, checks=False)
    merges = linkage(np.subtract(1, cosines, dtype=np.float64), "average")
    children = merges[:, :2].astype(int)
    # SciPy numbers each new cluster after the embeddings. One of its embeddings represents it here.
    representatives = list(range(len(embeddings)))
    for child in children[:, 0].tolist():
        representatives.append(representatives[child])
    return np.array(representatives)[children], (1 - merges[:, 2]).astype(np.float32)


def _link_in_tiles(embeddings: Array, min_similarity: float) -> tuple[Array, Array]:
    """Return the pairs and the similarities of a `Dendrogram`, unsorted.

    The mean cosine across two clusters is the dot product of their mean embeddings. Reciprocal nearest
    neighbors are merged whatever happens elsewhere, so each round merges all such pairs at once.
    """
    means = embeddings
    sizes = np.ones(len(embeddings), np.float32)
    representatives = np.arange(len(embeddings))
    merged_pairs = [np.empty((0, 2), int)]
    merged_similarities = [np.empty(0, np.float32)]
    while len(means) > 1:
        indices = np.arange(len(means))
        neighbors, similarities = find_nearest_neighbors(means, means, indices)
        tolerance = APPROXIMATE_MERGE_TOLERANCE if len(means) > MAX_EXACT_CLUSTERS else 0
        is_reciprocal = neighbors[neighbors] == indices
        is_nearly_reciprocal = similarities >= similarities[neighbors] - tolerance
        is_merged = np.where(is_reciprocal, indices < neighbors, is_nearly_reciprocal)
        is_merged &= similarities > min_similarity
        if not is_merged.any():
            break
        pairs = np.column_stack([indices, neighbors])[is_merged]
        merged_pairs.append(representatives[pairs])
        merged_similarities.append(similarities[is_merged])

        labels = label_connected_components(len(means), pairs)
        merged_sizes = np.bincount(labels, sizes).astype(np.float32)
        first_members = np.unique(labels, return_index=True)[1]
        # A merge never raises a cluster's highest similarity, so a cluster below the threshold is final.
        is_active = similarities[first_members] > min_similarity
        means = (sum_by_label(means * sizes[:, None], labels) / merged_sizes[:, None])[is_active]
        sizes = merged_sizes[is_active]
        representatives = representatives[first_members][is_active]
    return np.concatenate(merged_pairs), np.concatenate(merged_similarities)


def sum_by_label(embeddings: Array, labels: Array) -> Array:
    """Return the sum [labels, dimension] of the embeddings that have each integer label."""
    from scipy.sparse import csr_array

    ones = np.ones(len(labels), embeddings.dtype)
    return csr_array((ones, (labels, np.arange(len(labels))))) @ embeddings


def compute_between_cosine(embeddings: Array, labels: Array) -> float:
    """Return the mean cosine of the pairs of `embeddings` that have different `labels`, or 0 without any."""
    sums = sum_by_label(embeddings, labels).astype(np.float64)
    sizes = np.bincount(labels)
    pair_count = len(labels) ** 2 - sizes @ sizes
    return float((np.square(sums.sum(0)).sum() - np.square(sums).sum()) / max(pair_count, 1))


def find_nearest_neighbors(queries: Array, candidates: Array, excluded_indices: Array) -> tuple[Array, Array]:
    """Return the index of the candidate with the highest dot product for each query, and that product.

    `excluded_indices` [queries] names one candidate that each query must skip, such as itself.
    """

    def search_tile(query_slice: slice) -> tuple[Array, Array]:
        excluded = excluded_indices[query_slice]
        rows = np.arange(len(excluded))
        best_indices = np.zeros(len(rows), int)
        best_products = np.full(len(rows), -np.inf, np.float32)
        for tile in make_batch_slices(len(candidates), TILE_SIZE):
            products = queries[query_slice] @ candidates[tile].T
            is_in_tile = (excluded >= tile.start) & (excluded < tile.stop)
            products[rows[is_in_tile], excluded[is_in_tile] - tile.start] = -np.inf
            columns = products.argmax(1)
            tile_products = products[rows, columns]
            best_indices = np.where(tile_products > best_products, tile.start + columns, best_indices)
            best_products = np.maximum(tile_products, best_products)
        return best_indices, best_products

    indices, products = zip(*map_in_threads(search_tile, make_batch_slices(len(queries), TILE_SIZE)))
    return np.concatenate(indices), np.concatenate(products)


def label_connected_components(node_count: int, edges: Array) -> Array:
    """Return the component label of each node of an undirected graph with `edges` [edges, 2]."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    adjacency = coo_array((np.ones(len(edges)), edges.T), (node_count, node_count))
    return connected_components(adjacency, directed=False)[1]


def compute_cluster_similarities(embeddings: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Compare each embedding with its cluster and with the nearest other cluster.

    Return its mean cosine with the rest of its cluster (NaN for a singleton), the label of the nearest other
    cluster, and its mean cosine with that cluster.
    """
    sums = sum_by_label(embeddings, labels)
    sizes = np.bincount(labels).astype(np.float32)
    within_sums = np.einsum("ij,ij->i", embeddings, sums[labels]) - 1
    peer_counts = sizes[labels] - 1
    within_similarities = np.where(peer_counts > 0, within_sums / np.maximum(peer_counts, 1), np.nan)
    return within_similarities, *find_nearest_neighbors(embeddings, sums / sizes[:, None], labels)
