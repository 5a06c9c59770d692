"""The inner loops, beside other libraries'."""

import os
import shutil
import warnings
from functools import partial

import numpy as np
import python_speech_features
from sklearn.mixture import GaussianMixture

from scripts.bench.timing import SPKID, Benchmark, measure_best_seconds, measure_command, write_manifest
from spkid.audio.clips import Clip, read_clip
from spkid.features.cepstra import build_cepstral_tables, compute_cepstra
from spkid.features.settings import FeatureSettings
from spkid.models.gmm import em
from spkid.models.sequence.dtw import compute_dtw_distances
from spkid.parallel import use_threads

PLAIN_MFCC_SETTINGS = ["kind=mfcc", "deltas=0", "vad=null", "normalise=none"]


def benchmark_mfcc(bench: Benchmark) -> None:
    """MFCC with 40 filters and 30 cepstra, on one core"""
    settings = FeatureSettings()
    signals = [read_clip(Clip(row["path"]), 16000) for row in bench.rows[::20]]
    table = build_cepstral_tables(settings)
    seconds = sum(map(len, signals)) / 16000
    with use_threads(1):
        spkid_seconds = measure_best_seconds(
            3, lambda: [compute_cepstra([[argument]], settings, table) for argument in signals]
        )
        peer_seconds = measure_best_seconds(
            3,
            lambda: [
                python_speech_features.mfcc(argument, numcep=30, nfilt=40, winfunc=np.hamming)
                for argument in signals
            ],
        )
    print(
        f"  in memory: {seconds / spkid_seconds:,.0f} x real time; "
        f"{peer_seconds / spkid_seconds:.1f} x python_speech_features"
    )
    if not shutil.which("compute-mfcc-feats"):
        return
    directory = bench.make_empty_directory("mfcc")
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    (directory / "wav.scp").write_text("".join(f"{row['utterance']} {row['path']}\n" for row in bench.rows))
    sizes = ["--num-mel-bins=40", "--num-ceps=30", "--dither=0"]
    kaldi = measure_command(
        "compute-mfcc-feats", *sizes, f"scp:{directory}/wav.scp", f"ark:{directory}/mfcc.ark", **one_core
    )
    changes = [f"--set=features.{change}" for change in PLAIN_MFCC_SETTINGS]
    measure_command(
        SPKID,
        "prepare-data",
        write_manifest(bench.make_empty_directory("mfcc"), bench.rows),
        "--exp",
        directory / "exp",
        *changes,
    )
    cost = measure_command(SPKID, "extract-feats", "--exp", directory / "exp", **one_core)
    print(f"  from WAV files, whole process: {cost}; {kaldi.seconds / cost.seconds:.1f} x compute-mfcc-feats")


def benchmark_em_iteration(bench: Benchmark) -> None:
    """One EM iteration over 200,000 frames of 59 dimensions, with 512 diagonal Gaussians"""
    frames = np.random.default_rng(0).standard_normal((200_000, 59), np.float32)
    floor = em.compute_variance_floor(frames, 0.01)
    with use_threads(None):
        gmm = em.train_by_splitting(frames, 512, floor, 1, 50)
        spkid_seconds = measure_best_seconds(5, lambda: em.run_em(gmm, frames, floor, 1))
        starts = {"weights_init": gmm.weights, "means_init": gmm.means, "precisions_init": 1 / gmm.variances}

        def fit_sklearn_gmm(iteration_count: int) -> None:
            with warnings.catch_warnings(action="ignore"):
                GaussianMixture(
                    512,
                    covariance_type="diag",
                    tol=0,
                    max_iter=iteration_count,
                    init_params="random_from_data",
                    **starts,
                ).fit(frames)

        # The difference leaves out what `fit` does before and after its iterations.
        peer_seconds = (
            measure_best_seconds(1, lambda: fit_sklearn_gmm(4))
            - measure_best_seconds(1, lambda: fit_sklearn_gmm(1))
        ) / 3
    print(f"  {spkid_seconds:.3f} s; {peer_seconds / spkid_seconds:.1f} x scikit-learn")


def _compute_librosa_distances(tests, templates):
    import librosa

    def compute_distance(test, template):
        totals = librosa.sequence.dtw(test.T, template.T, weights_mul=np.array([2, 1, 1]), backtrack=False)
        # librosa counts the first pair of frames once, and spkid twice.
        return (totals[-1, -1] + totals[0, 0]) / (len(test) + len(template))

    return np.array([[compute_distance(test, template) for template in templates] for test in tests])


def benchmark_dtw(bench: Benchmark) -> None:
    """DTW on one core, distances included: tests x templates, of about so many frames"""
    rng = np.random.default_rng(0)
    for *counts, mean in [(60, 60, 60), (100, 3, 60), (1, 3, 60), (10, 10, 300), (1, 1, 1000)]:
        lengths = [rng.integers(mean // 2, 3 * mean // 2, count) for count in counts]
        sides = [[rng.standard_normal((n, 40), np.float32) for n in side] for side in lengths]
        np.testing.assert_allclose(
            compute_dtw_distances(*sides), _compute_librosa_distances(*sides), rtol=1e-4
        )
        with use_threads(1):
            spkid_seconds, peer_seconds = (
                measure_best_seconds(5, partial(argument, *sides))
                for argument in (compute_dtw_distances, _compute_librosa_distances)
            )
        print(
            f"  {counts[0]} x {counts[1]}, {mean}: {1e3 * spkid_seconds:.2f} ms; "
            f"{peer_seconds / spkid_seconds:.1f} x librosa"
        )
