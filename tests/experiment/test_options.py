"""Each option matches its formula in the reference, checked on the experiment's own archives."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from spkid.formats.archive import Archive
from spkid.models.subspace.linear_subspace import Subspace
from tests.runs import read_manifest_rows, write_manifest

EIGENVOICES = "vector=eigenvoices projection.nap=0 eigenvoices.voices=8 scorer=cosine norm.method=none"
UNPROJECTED = "projection.nap=0 projection.centre=0 projection.unit_length=0 adapt.per=utterance"


@pytest.fixture
def run_with_settings(run, exp, store):
    """A function that runs gmm-svm with space-separated overrides, and returns its archives by name."""

    def run_experiment(*overrides, until="score"):
        run("--cache", store, *(f"--set={override}" for override in " ".join(overrides).split()), until=until)
        return {path.stem: Archive(path.resolve()) for path in exp.glob("*.h5")}

    return run_experiment


def compute_covariance(vectors):
    return np.cov(vectors.T, bias=True)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_adapt_weights_and_variances(run_with_settings, covariance):
    archives = run_with_settings(
        f"ubm.covariance={covariance} features.cepstra=8 adapt.variances=1 adapt.weights=1 scorer=gmm-ubm"
    )
    ubm = archives["ubm"]
    models = archives["models"]
    assert ubm["variances"].shape == ((16, 16, 16) if covariance == "full" else (16, 16))
    for name in ("weights", "variances"):
        assert models[name].shape == (6, *ubm[name].shape)
        assert abs(models[name] - ubm[name]).max() > 0.01
    assert_allclose(models["weights"].sum(1), 1, 1e-4)


def test_ubm_kmeans_initialization_matches_split_likelihood(run_with_settings):
    split, kmeans = (
        run_with_settings(f"ubm.start={start}", until="train-ubm")["ubm"] for start in ("split", "kmeans")
    )
    curve = "curve.UBM log-likelihood per frame"
    assert abs(split["means"] - kmeans["means"]).max() > 0.5
    assert abs(split[curve][-1] - kmeans[curve][-1]) < 1


def test_raw_supervector_equals_map_means(run_with_settings):
    for per, size in {"speaker": 3, "utterance": 1}.items():
        archives = run_with_settings(UNPROJECTED, f"adapt.per={per} supervector.scale=raw adapt.relevance=7")
        counts, sums = (archives["stats-enrol"][name][:size].sum(0) for name in ("counts", "sums"))
        means = (sums + 7 * archives["ubm"]["means"]) / (counts[:, None] + 7)
        assert len(archives["vectors-enrol"]["vectors"]) == 18 // size
        assert_allclose(archives["vectors-enrol"]["vectors"][0], means.ravel(), atol=1e-4)


@pytest.mark.parametrize("top", [5, None])
def test_score_normalization_matches_formula(run_with_settings, top):
    archives = {
        method: run_with_settings(f"scorer=cosine norm.method={method} norm.top={top}")
        for method in ("none", "z", "t", "s")
    }
    raw = archives["none"]["scores"]["scores"]
    cohort = archives["s"]["cohort"]
    tests = run_with_settings("scorer=cosine", until="make-supervectors")["vectors-test"]["vectors"]

    def normalize_by_cohort(scores, cohort_scores):
        highest = -np.sort(-cohort_scores)[:, :top]
        return (scores - highest.mean(1, keepdims=True)) / highest.std(1, keepdims=True)

    z_scores = normalize_by_cohort(raw.T, archives["s"]["models"]["vector"] @ cohort["test.vectors"].T).T
    t_scores = normalize_by_cohort(raw, tests @ cohort["model.vector"].T)
    for method, expected_scores in {"z": z_scores, "t": t_scores, "s": (z_scores + t_scores) / 2}.items():
        assert_allclose(archives[method]["scores"]["scores"], expected_scores, rtol=1e-3, atol=1e-2)


def test_svm_kernel_and_impostors(run_with_settings):
    backend = run_with_settings("svm.kernel=polynomial svm.degree=2 svm.impostors=enrolled norm.method=none")[
        "backend"
    ]
    vectors = backend["impostors"]
    width = backend["width"]
    assert backend["speaker"].tolist() == [f"simulated{number:03}" for number in range(12, 18)]
    assert_allclose(backend["gram"], (1 + vectors @ vectors.T / width**2) ** 2, atol=1e-4)
    backend = run_with_settings("svm.kernel=rbf svm.sigma=0.7 svm.relative_sigma=0 svm.max_impostors=24")[
        "backend"
    ]
    vectors = backend["impostors"]
    assert np.unique(backend["speaker"].tolist(), return_counts=True)[1].tolist() == [2] * 12
    assert_allclose(backend["gram"], np.exp(-cdist(vectors, vectors, "sqeuclidean") / 0.98), atol=1e-4)


def test_z_norm_cohort_disjoint_from_svm_impostors(run_with_settings):
    archives = run_with_settings("norm.method=z")
    impostors = set(archives["backend"]["speaker"].tolist())
    cohort = set(archives["cohort"]["test.speaker"].tolist())
    assert (len(impostors), len(cohort), impostors & cohort) == (9, 3, set())


@pytest.mark.parametrize("soft", [0, 1])
def test_nap_removes_or_shrinks_directions(run_with_settings, soft):
    archives = run_with_settings(f"projection.nap=5 projection.soft_nap={soft}", until="make-supervectors")
    max_component = abs(archives["vectors-test"]["vectors"] @ archives["projection"]["nap"].T).max()
    assert archives["projection"]["nap"].shape[0] == 5
    assert max_component > 0.01 if soft else max_component < 1e-4


def test_standardization_pca_and_whitening(run_with_settings):
    archives = run_with_settings(UNPROJECTED, "projection.standardise=1", until="make-supervectors")
    vectors = archives["vectors-background"]["vectors"]
    assert_allclose(vectors.std(0), 1, 1e-3)
    archives = run_with_settings(UNPROJECTED, "projection.pca=20 projection.whiten=1 scorer=plda plda.rank=8")
    assert_allclose(compute_covariance(archives["vectors-background"]["vectors"]), np.eye(20), atol=0.02)
    assert archives["backend"]["transform"].shape == (20, 8)


def test_mllr_applies_one_transform_per_class(run_with_settings):
    archives = run_with_settings("adapt.method=mllr mllr.classes=2 mllr.shape=diagonal")
    before = archives["ubm"]["means"]
    after = archives["adapted-enrol"]["means"][0]
    classes = archives["classes"]["classes"]
    assert set(classes) == {0, 1}
    assert abs(after - before).max() > 0.01
    for is_in_class in (classes == 0, classes == 1):
        for old, new in zip(before[is_in_class].T, after[is_in_class].T):
            assert_allclose(np.polyval(np.polyfit(old, new, 1), old), new, atol=1e-3)


def test_mllr_map_equals_map_from_mllr_means(run_with_settings):
    alone, both = (
        run_with_settings(f"adapt.method={method} mllr.shape=full adapt.per=utterance")
        for method in ("mllr", "mllr-map")
    )
    statistics = both["stats-enrol"]
    expected_means = (statistics["sums"] + 4 * alone["adapted-enrol"]["means"]) / (
        statistics["counts"][..., None] + 4
    )
    assert_allclose(both["adapted-enrol"]["means"], expected_means, atol=1e-3)


@pytest.mark.parametrize(("shape", "size"), [("diagonal", 24 * 2), ("block", 24 * 13), ("full", 24 * 25)])
def test_mllr_transform_dimension(run_with_settings, shape, size):
    archives = run_with_settings(
        f"vector=mllr-transform features.cepstra=12 mllr.shape={shape}", until="make-supervectors"
    )
    assert archives["raw-test"]["raw"].shape == (54, size)


def test_mled_means_in_eigenvoice_subspace(run_with_settings):
    archives = run_with_settings("adapt.method=mled eigenvoices.voices=3 projection.nap=0 scorer=cosine")
    voices = archives["subspace"]["voices"].reshape(3, -1)
    offsets = (archives["adapted-enrol"]["means"] - archives["subspace"]["mean"]).reshape(6, -1)
    assert_allclose(np.linalg.lstsq(voices.T, offsets.T)[0].T @ voices, offsets, atol=1e-3)
    assert abs(offsets).max() > 0.1


def test_eigenvoice_basis_ica_spans_pca_unlike_lda(run_with_settings):
    pca, ica, lda = (
        run_with_settings(EIGENVOICES, f"eigenvoices.basis={basis}")["subspace"]["voices"].reshape(8, -1)
        for basis in ("pca", "ica", "lda")
    )

    def compute_relative_residual(voices):
        return np.linalg.norm(np.linalg.lstsq(pca.T, voices.T)[0].T @ pca - voices) / np.linalg.norm(voices)

    assert compute_relative_residual(ica) < 1e-3 < 0.05 < compute_relative_residual(lda)
    assert abs(abs(ica) - abs(pca)).max() > 0.01


@pytest.mark.parametrize("scorer", ["angle", "euclidean"])
def test_distance_score_equals_negative_distance(run_with_settings, scorer):
    archives = run_with_settings(EIGENVOICES, f"scorer={scorer}")
    tests = archives["vectors-test"]["vectors"]
    speakers = archives["vectors-enrol"]["vectors"].reshape(6, 3, -1).mean(1)
    distances = (
        np.arccos(1 - cdist(tests, speakers, "cosine")) if scorer == "angle" else cdist(tests, speakers)
    )
    assert_allclose(archives["scores"]["scores"], -distances, atol=1e-3)


def test_eigenvoice_alignments_converge(run_with_settings):
    one, two, three = (
        run_with_settings(EIGENVOICES, f"eigenvoices.alignments={n}")["raw-test"]["raw"] for n in (1, 2, 3)
    )
    assert np.linalg.norm(two - one) > np.linalg.norm(three - two) > 0


def test_mles_increases_likelihood_and_separates_sexes(run_with_settings):
    archives = run_with_settings(EIGENVOICES, "eigenvoices.mles=3 eigenvoices.sex_sign=1")
    curve = archives["subspace"]["curve.MLES log-likelihood per frame"]
    background = archives["raw-background"]
    assert len(curve) == 3
    assert curve[-1] > curve[0]
    is_man = np.array([int(name[-3:]) % 2 == 1 for name in background["model"].tolist()])
    assert np.mean((background["raw"][:, 0] > 0) == is_man) > 0.95


def test_sex_balancing_favors_minority_sex(corpus, tmp_path, run, exp, store):
    rows = [
        row | {"sex": "f" if row["speaker"] < "simulated002" else "m"} for row in read_manifest_rows(corpus)
    ]
    fits = []
    for balance in ("speakers", "sexes"):
        overrides = (
            f"{EIGENVOICES} eigenvoices.voices=2 eigenvoices.mles=3 eigenvoices.balance={balance}".split()
        )
        run(
            "--cache",
            store,
            *(f"--set={override}" for override in overrides),
            corpus=write_manifest(tmp_path / "c.csv", rows),
        )
        subspace = Subspace.from_arrays(Archive(exp / "subspace.h5"))
        statistics = Archive(exp / "stats-background.h5")
        means = subspace.compute_means(Archive(exp / "raw-background.h5")["raw"])
        fit = means * (statistics["sums"] - statistics["counts"][..., None] * means / 2) / subspace.variances
        fits.append((fit[:18].sum(), fit[18:].sum()))
    (women, men), (balanced_women, balanced_men) = fits
    assert balanced_women > women
    assert balanced_men < men


def test_feature_dimension_rate_and_sliding_cmvn(run_with_settings):
    plain = "features.deltas=2 features.energy=none features.rate=8000 features.keep_mean=0 features.vad=null"
    whole, sliding = (
        run_with_settings(plain, more, until="extract-feats")["feats-test"]
        for more in ("", "features.sliding=0.5")
    )
    wide = run_with_settings(plain, "features.rate=16000", until="extract-feats")["feats-test"]
    frames = whole["frames"][0]
    assert frames.shape == wide["frames"][0].shape == (149, 71)
    assert abs(frames - wide["frames"][0]).max() > 1
    window = frames[50:100]
    assert_allclose(sliding["frames"][0][75], (frames[75] - window.mean(0)) / window.std(0), atol=0.01)


@pytest.mark.parametrize("quality", [0, 1])
def test_calibration_monotonic_only_without_quality_measures(run_with_settings, quality):
    archives = run_with_settings(f"calibration.enabled=1 calibration.quality={quality}")
    order = np.argsort(archives["raw-scores"]["scores"], axis=None)
    assert (np.diff(archives["scores"]["scores"].ravel()[order]) > -1e-5).all() != quality
    assert archives["calibration"]["quality"].shape[1] == 2 * quality


@pytest.mark.parametrize(("folds", "speakers"), [(2, 12), (3, 9)])
def test_folds_exclude_held_out_speakers_from_training(run_with_settings, folds, speakers):
    archives = run_with_settings(
        f"calibration.enabled=1 calibration.folds={folds} calibration.speakers={speakers}"
    )
    corpus = archives["corpus"]
    held_out = []
    assert f"fold{folds + 1}.scores" not in archives
    for fold in range(1, folds + 1):
        held_out.append({name[:12] for name in archives[f"fold{fold}.scores"]["utterance"].tolist()})
        for name in ("ubm", "projection", "backend", "cohort"):
            with h5py.File(archives[f"fold{fold}.{name}"].path) as file:
                is_training_row = np.isin(corpus["digest"], file["trained_on/digest"])
            training_speakers = set(corpus["speaker"][is_training_row].tolist())
            assert len(training_speakers) == 12 - speakers // folds
            assert not training_speakers & held_out[-1]
    assert len(set.union(*held_out)) == sum(map(len, held_out)) == speakers
