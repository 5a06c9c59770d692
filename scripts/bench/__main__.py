import argparse
import compileall
import shutil
import sys
import tempfile
from pathlib import Path

import spkid
from scripts.bench import (
    collection,
    commands,
    kernels,
    kills,
    normalization,
    pretrained,
    runs,
    scale,
    search,
    shapes,
    sizes,
    trials,
    turns,
    use,
    workflows,
)
from scripts.bench.timing import Benchmark

PARTS = {
    "mfcc": kernels.benchmark_mfcc,
    "em": kernels.benchmark_em_iteration,
    "start": commands.benchmark_start_up,
    "main": runs.benchmark_interfaces,
    "systems": runs.benchmark_systems,
    "commands": commands.benchmark_commands,
    "use": use.benchmark_trained_model,
    "pretrained": pretrained.benchmark_pretrained,
    "turns": turns.benchmark_diarization,
    "turns-speed": turns.benchmark_diarization_speed,
    "turns-length": turns.benchmark_recording_length,
    "search": search.benchmark_search,
    "query": search.benchmark_query,
    "collection": collection.benchmark_batch_commands,
    "sizes": sizes.benchmark_input_sizes,
    "workflows": workflows.benchmark_workflows,
    "recipes": runs.benchmark_recipes,
    "shapes": shapes.benchmark_corpus_shapes,
    "scale": scale.benchmark_tenfold_corpus,
    "jobs": scale.benchmark_jobs,
    "cores": scale.benchmark_critical_path,
    "speakers": scale.benchmark_many_speakers,
    "evaluate": trials.benchmark_evaluate,
    "as-norm": normalization.benchmark_as_norm,
    "dtw": kernels.benchmark_dtw,
    "kills": kills.benchmark_kill_recovery,
}

parser = argparse.ArgumentParser(description=sys.modules[__package__].__doc__)
parser.add_argument("manifest", type=Path, help="of 16 kHz WAV files, with roles")
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}, or shipped configs; all by default")
parser.add_argument(
    "--kaldi-chain", help="a script that runs Kaldi's i-vector chain on MANIFEST in DIRECTORY"
)
options = parser.parse_args()
# As pip does. Under PYTHONDONTWRITEBYTECODE, each command would otherwise compile its modules again.
compileall.compile_dir(spkid.__path__[0], quiet=2)
with tempfile.TemporaryDirectory() as scratch_directory:
    bench = Benchmark(options.manifest.resolve(), Path(scratch_directory), options.kaldi_chain)
    if not shutil.which("compute-mfcc-feats"):
        print("Kaldi's programs are not on PATH, so they are not timed.")
    for part in options.parts or PARTS:
        if part in PARTS:
            print(f"\n{PARTS[part].__doc__}", flush=True)
            PARTS[part](bench)
        else:
            runs.benchmark_systems(bench, [part])
