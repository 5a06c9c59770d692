"""Search and linking, on the last directory of TALKS, which is spliced from the corpus's tests."""

import time
from pathlib import Path

import numpy as np
from sklearn.metrics import adjusted_rand_score

import spkid
from scripts.bench.timing import SPKID, Benchmark, measure_command
from scripts.bench.turns import list_talk_directories
from scripts.bench.use import list_enrollment_paths
from spkid.audio.directories import list_audio_files
from spkid.diarization.search.index_file import IndexedRecording, IndexFile

INDEXED_SPEAKER_COUNT = 100_000
SPEAKERS_PER_RECORDING = 4
TURNS_PER_SPEAKER = 20

TurnsByRecording = dict[str, list[spkid.Turn]]


def benchmark_search(bench: Benchmark) -> None:
    """index, search and diarize --link with the pretrained model"""
    if not (directories := list_talk_directories()):
        return
    directory = directories[-1]
    reference = spkid.read_rttm(directory / "reference.rttm")
    output_directory = bench.make_empty_directory("search")
    speakers = spkid.Speakers("pretrained", output_directory / "speakers.db")
    enrollment_paths = list_enrollment_paths(bench)
    for name, paths in enrollment_paths.items():
        speakers.enrol(name, *paths)

    index_path = output_directory / "talks.index"
    for label in ("index", "index again"):
        cost = measure_command(SPKID, "index", "pretrained", directory, "--out", index_path)
        print(f"  {label:24}{cost} {cost.cpu_seconds:.1f} CPU s", flush=True)
    print_retrieval_metrics(index_path, speakers, reference)

    rttm = output_directory / "linked.rttm"
    cost = measure_command(SPKID, "diarize", "pretrained", directory, "--link", "--rttm", rttm)
    print(f"  {'diarize --link':24}{cost} {cost.cpu_seconds:.1f} CPU s")
    print_linking_metrics(reference, spkid.read_rttm(rttm))


def benchmark_query(bench: Benchmark) -> None:
    """search among 100,000 speakers with the pretrained model"""
    for directory in list_talk_directories()[-1:]:
        output_directory = bench.make_empty_directory("search")
        index_path = output_directory / "talks.index"
        speakers = spkid.Speakers("pretrained", output_directory / "speakers.db")
        name, paths = next(iter(list_enrollment_paths(bench).items()))
        speakers.enrol(name, *paths)
        spkid.index(speakers.model, list_audio_files(directory)[0], out=index_path)
        fill_index(index_path, speakers.model)
        print_query_times(index_path, speakers, name, paths[0])


def print_retrieval_metrics(index_path: Path, speakers: spkid.Speakers, reference: TurnsByRecording) -> None:
    """Print the mean R-precision of the enrolled speakers who talk, and the errors of the decisions."""
    precisions = []
    is_accepted: dict[bool, list[bool]] = {True: [], False: []}
    for speaker in speakers.store.speakers():
        relevant = {name for name, turns in reference.items() if speaker.name in {turn[2] for turn in turns}}
        results = spkid.search(index_path, speaker.name, speakers=speakers, top=len(reference))
        is_relevant = [Path(result.path).stem in relevant for result in results]
        for result, is_target in zip(results, is_relevant):
            is_accepted[is_target].append(result.accepted)
        if relevant:
            precisions.append(sum(is_relevant[: len(relevant)]) / len(relevant))
    print(f"    R-precision {np.mean(precisions):.3f} over {len(precisions)} queries")
    for is_target, label in ((True, "relevant"), (False, "other")):
        print(
            f"    accepted {sum(is_accepted[is_target])} of {len(is_accepted[is_target])} {label} recordings"
        )


def print_linking_metrics(reference: TurnsByRecording, hypothesis: TurnsByRecording) -> None:
    """Print the adjusted Rand index of all reference turns, each with the label that overlaps it most."""
    expected_labels = []
    actual_labels = []
    for name, turns in reference.items():
        for start, end, speaker in turns:
            overlaps = [min(end, turn.end) - max(start, turn.start) for turn in hypothesis[name]]
            expected_labels.append(speaker)
            actual_labels.append(hypothesis[name][np.argmax(overlaps)].speaker)
    print(
        f"    adjusted Rand index {adjusted_rand_score(expected_labels, actual_labels):.3f}, "
        f"{len(set(actual_labels))} labels for {len(set(expected_labels))} people",
        flush=True,
    )


def fill_index(index_path: Path, model: spkid.Model) -> None:
    """Add `INDEXED_SPEAKER_COUNT` speakers with random embeddings to an index of the pretrained model."""
    rng = np.random.default_rng(0)
    labels = [f"speaker{number + 1}" for number in range(SPEAKERS_PER_RECORDING)]
    turns = [
        spkid.Turn(3.0 * row, 3.0 * row + 2, label) for row, label in enumerate(labels * TURNS_PER_SPEAKER)
    ]
    with IndexFile(index_path, model).open_tables(write=True) as tables:
        template = {name: column[:1] for name, column in next(tables.iterate_speakers()).embeddings.items()}
        for digest in rng.integers(2**62, size=INDEXED_SPEAKER_COUNT // len(labels)).tolist():
            embeddings = {
                label: template | {"raw": rng.permuted(template["raw"], axis=1)} for label in labels
            }
            tables.add_recording(digest, IndexedRecording(turns, embeddings))
            tables.update_files({f"/archive/{digest}.wav": digest})


def print_query_times(index_path: Path, speakers: spkid.Speakers, name: str, audio_path: str) -> None:
    """Print the CPU time of a query after the start, and that of the whole command."""
    print(f"  {INDEXED_SPEAKER_COUNT:,} more speakers: {index_path.stat().st_size / 1e6:.0f} MB")
    for label, query in (("name", name), ("audio", audio_path)):
        cpu_seconds = []
        for _ in range(3):
            start = time.process_time()
            spkid.search(index_path, query, speakers=speakers)
            cpu_seconds.append(time.process_time() - start)
        cost = measure_command(SPKID, "search", index_path, query, "--speakers", speakers.store.path)
        print(
            f"    search by {label}: {min(cpu_seconds):.2f} CPU s after the start; "
            f"the command {cost} {cost.cpu_seconds:.2f} CPU s",
            flush=True,
        )
