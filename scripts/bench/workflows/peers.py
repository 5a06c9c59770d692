"""The peers' jobs, written with common libraries and no checks: `python peers.py FUNCTION ARGUMENT...`."""

import sys

import numpy as np

TILE_SIZE = 1024


def read_trial_column(path: str, name: str):
    import pandas as pd

    return pd.read_csv(path, sep=" ", names=["model", "test", name])


def join_scores(trials_path: str, score_paths: list[str]):
    """Return the trials, with the column `label` and a column that is named for each score file."""
    table = read_trial_column(trials_path, "label")
    for path in score_paths:
        table = table.merge(read_trial_column(path, path))
    return table


def print_error_rates(is_target, scores) -> None:
    from sklearn.metrics import det_curve

    false_alarm_rates, miss_rates, _ = det_curve(is_target, scores)
    print(np.maximum(false_alarm_rates, miss_rates).min(), (miss_rates + 99 * false_alarm_rates).min())


def evaluate_scores(trials_path: str, *score_paths: str) -> None:
    """Print each score file's EER and minDCF, without intervals."""
    table = join_scores(trials_path, list(score_paths))
    for path in score_paths:
        print_error_rates(table["label"] == "target", table[path])


def fuse_scores(development_list: str, evaluation_list: str, *extensions: str) -> None:
    """Fuse the score files that are named like the lists, with each of `extensions`."""
    from sklearn.linear_model import LogisticRegression

    development, evaluation = (
        join_scores(path, [path + extension for extension in extensions])
        for path in (development_list, evaluation_list)
    )
    regression = LogisticRegression(class_weight="balanced")
    regression.fit(development.iloc[:, 3:].to_numpy(), development["label"] == "target")
    evaluation["llr"] = regression.decision_function(evaluation.iloc[:, 3:].to_numpy())
    evaluation[["model", "test", "llr"]].to_csv("peer.llrs", sep=" ", header=False, index=False)


def read_embeddings(scp_path: str):
    """Return the names, and the matrix of unit rows."""
    import kaldiio

    names, embeddings = zip(*kaldiio.load_scp_sequential(scp_path))
    return names, np.array(embeddings) / np.linalg.norm(embeddings, axis=1, keepdims=True)


def score_with_as_norm(scp_path: str, cohort_size: str, top: str, *trials_paths: str) -> None:
    """Score and evaluate each list by cosine, with AS-norm against the last `cohort_size` embeddings."""
    import pandas as pd

    names, embeddings = read_embeddings(scp_path)
    statistics = []
    for start in range(0, len(embeddings), TILE_SIZE):
        cohort_scores = embeddings[start : start + TILE_SIZE] @ embeddings[-int(cohort_size) :].T
        top_scores = np.partition(cohort_scores, -int(top))[:, -int(top) :]
        statistics.append([top_scores.mean(1), top_scores.std(1)])
    means, deviations = np.hstack(statistics)
    for path in trials_paths:
        table = read_trial_column(path, "label")
        sides = [pd.Index(names).get_indexer(table[side]) for side in ("model", "test")]
        cosines = np.einsum("ij,ij->i", embeddings[sides[0]], embeddings[sides[1]])
        table["score"] = sum((cosines - means[rows]) / deviations[rows] for rows in sides) / 2
        table[["model", "test", "score"]].to_csv("peer.scores", sep=" ", header=False, index=False)
        print_error_rates(table["label"] == "target", table["score"])


def copy_embeddings(scp_path: str) -> None:
    import kaldiio

    kaldiio.save_ark("peer.ark", dict(kaldiio.load_scp_sequential(scp_path)), "peer.scp")


def find_nearest_neighbors(npz_path: str) -> None:
    """Find each embedding's nearest neighbor, which is the first step of any agglomerative clustering."""
    from sklearn.neighbors import NearestNeighbors

    with np.load(npz_path) as file:
        NearestNeighbors(n_neighbors=1, algorithm="brute").fit(list(file.values())).kneighbors()


def search_index(index_path: str, query_count: str) -> None:
    """Read all the indexed embeddings, and rank them by their products with the first `query_count`."""
    import sqlite3

    rows = sqlite3.connect(index_path).execute("SELECT embedding FROM speakers").fetchall()
    embeddings = np.frombuffer(b"".join(blob for (blob,) in rows), np.float32).reshape(len(rows), -1)
    np.argsort(embeddings[: int(query_count)] @ embeddings.T)


def compute_diarization_error(reference_path: str, hypothesis_path: str) -> None:
    from pyannote.database.util import load_rttm
    from pyannote.metrics.diarization import DiarizationErrorRate

    hypotheses = load_rttm(hypothesis_path)
    metric = DiarizationErrorRate(collar=0.5)
    print([metric(reference, hypotheses[name]) for name, reference in load_rttm(reference_path).items()])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
