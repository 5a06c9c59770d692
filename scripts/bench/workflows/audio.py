"""The cases on audio, which is spliced from the corpus's tests.

The small inputs use `pretrained`. The large ones use a small gmm-svm, so that no network dominates.
"""

import json
from collections.abc import Iterator
from itertools import batched, cycle
from pathlib import Path

import numpy as np
import soundfile

import spkid
from scripts.bench.search import INDEXED_SPEAKER_COUNT, fill_index
from scripts.bench.timing import SPKID, Benchmark, Rows, measure_command, write_manifest
from scripts.bench.use import list_enrollment_paths
from scripts.bench.workflows.case import Case, Peer
from spkid.models.neural import extractor, hub

RATE = 16000
MIN_TEST_SECONDS = 3
"""A shorter file may be refused, which would stop the benchmark."""
TRAINING_UTTERANCE_COUNT = 200
WORDS_PER_SEGMENT = 12
WORDS_PER_SECOND = 3
QUERY_COUNT = 10


def generate_audio_cases(bench: Benchmark, directory: Path, is_large: bool) -> Iterator[Case]:
    """Write the inputs to `directory`, and yield the cases that read them."""
    model = _train_model(bench, directory) if is_large else "pretrained"
    test_rows = [
        row
        for row in bench.rows
        if row["role"] == "test" and soundfile.info(row["path"]).duration > MIN_TEST_SECONDS
    ]
    speakers = spkid.Speakers(model, directory / "speakers.db")
    for name, paths in list(list_enrollment_paths(bench).items())[: 12 if is_large else 3]:
        speakers.enrol(name, paths)
    yield from _generate_conversation_cases(directory, model, test_rows, 1200 if is_large else 30)
    yield from _generate_collection_cases(directory, model, test_rows, 60 if is_large else 2)
    yield from _generate_store_cases(directory, model, test_rows, 300 if is_large else 20)
    yield from _generate_search_cases(bench, directory, is_large)


def _train_model(bench: Benchmark, directory: Path) -> Path:
    rows = []
    for role, count in ("background", TRAINING_UTTERANCE_COUNT), ("enrol", None), ("test", 50):
        role_rows = [row for row in bench.rows if row["role"] == role]
        rows += _sample_rows(role_rows, count or len(role_rows))
    experiment_directory = bench.run_experiment("gmm-svm", write_manifest(directory, rows))[1]
    measure_command(SPKID, "export", "--exp", experiment_directory, directory / "model.h5")
    return directory / "model.h5"


def _sample_rows(rows: Rows, count: int) -> Rows:
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:count]]


def _write_conversation(path: Path, rows: Rows, seconds: float) -> list[spkid.Turn]:
    """Join `rows` up to about `seconds`, and return the turns."""
    turns = []
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for row in cycle(rows):
            start = file.frames / RATE
            if start >= seconds:
                return turns
            file.write(soundfile.read(row["path"])[0])
            turns.append(spkid.Turn(start, file.frames / RATE, row["speaker"]))


def _write_transcript(path: Path, seconds: float) -> None:
    words = [
        {"word": f" word{index}", "start": index / WORDS_PER_SECOND, "end": (index + 1) / WORDS_PER_SECOND}
        for index in range(int(seconds * WORDS_PER_SECOND))
    ]
    segments = [
        {
            "start": segment_words[0]["start"],
            "end": segment_words[-1]["end"],
            "text": "".join(word["word"] for word in segment_words),
            "words": segment_words,
        }
        for segment_words in batched(words, WORDS_PER_SEGMENT, strict=False)
    ]
    path.write_text(json.dumps({"segments": segments, "word_segments": words}))


def _generate_conversation_cases(
    directory: Path, model: Path | str, rows: Rows, seconds: int
) -> Iterator[Case]:
    rows = _sample_rows(rows, len(rows))
    turns = _write_conversation(directory / "talk.flac", rows, seconds)
    spkid.write_rttm(directory / "talk.rttm", {"talk": turns})
    _write_transcript(directory / "words.json", seconds)
    input_size = f"{seconds / 60:g} minutes, {len({turn.speaker for turn in turns})} speakers"
    diarize = "diarize", model, "talk.flac"
    measure_command(SPKID, "diarize", model, rows[0]["path"])  # It compiles the networks.
    peer = Peer.from_spkid(*diarize)
    options_by_name = {
        "--transcript": ["--transcript=words.json", "--captions=named.json", "--captions=named.srt"],
        "--embeddings": ["--embeddings=speakers.npz", "--talk-time=times.csv", "--no-overlap"],
        "--speaker-audio": ["--speaker-audio=voices/{speaker}.wav"],
    }
    for name, options in options_by_name.items():
        yield Case(f"`diarize {name}`", input_size, [*diarize, *options], peer)
    track = "track", model, "--speakers=speakers.db", "talk.flac"
    yield Case("`track --separate-unknown`", input_size, [*track, "--separate-unknown"], peer)
    label = turns[0].speaker
    speaker_paths = [row["path"] for row in rows[: len(turns)] if row["speaker"] == label]
    yield Case(
        "`enrol --rttm`",
        input_size,
        ["enrol", model, "--speakers=cut.db", "host", "talk.flac", "--rttm=talk.rttm", f"--label={label}"],
        Peer.from_spkid("enrol", model, "--speakers=whole.db", "host", *speaker_paths),
    )


def _generate_collection_cases(directory: Path, model: Path | str, rows: Rows, count: int) -> Iterator[Case]:
    (directory / "talks").mkdir()
    for index, talk_rows in enumerate(batched(_sample_rows(rows, 2 * count), 2, strict=True)):
        _write_conversation(directory / f"talks/{index}.wav", talk_rows, 15)
    input_size = f"{count} dialogues"
    peer = Peer.from_spkid("diarize", model, "talks")
    yield Case("`diarize --link`", input_size, ["diarize", model, "talks", "--link"], peer)
    yield Case("`index`", input_size, ["index", model, "talks", "--out=talks.index"], peer)


def _generate_store_cases(directory: Path, model: Path | str, rows: Rows, count: int) -> Iterator[Case]:
    rows = _sample_rows(rows, count)
    paths = [row["path"] for row in rows]
    manifest = write_manifest(directory, [row | {"role": ""} for row in rows])
    input_size = f"{count} files"
    store = "--speakers=speakers.db"
    peer = Peer.from_spkid("embed", model, *paths, "--out=tests.npz")
    yield Case("`tune`", input_size, ["tune", model, store, manifest], peer)
    yield Case("`identify`, tuned", input_size, ["identify", model, store, *paths], peer)
    if model == "pretrained":
        network = hub.fetch_model_file(extractor.CAMPPLUS)
        arguments = ["embed", network, *paths, "--whole-utterance", "--out=whole.ark"]
        yield Case("`embed --whole-utterance`", input_size, arguments, peer)


def _generate_search_cases(bench: Benchmark, directory: Path, is_large: bool) -> Iterator[Case]:
    """Both sizes use `pretrained`, as a trained model's embeddings are too wide for a large index."""
    speakers = spkid.Speakers("pretrained", directory / "queries.db")
    paths_by_name = dict(list(list_enrollment_paths(bench).items())[: QUERY_COUNT if is_large else 1])
    for name, paths in paths_by_name.items():
        speakers.enrol(name, paths[0])
    index_path = directory / "archive.index"
    spkid.index(speakers.model, directory / "talks/0.wav", out=index_path)
    if is_large:
        fill_index(index_path, speakers.model)
    input_size = f"{INDEXED_SPEAKER_COUNT:,} speakers" if is_large else "2 speakers"
    yield Case(
        "`search`",
        f"{input_size}, queries: {len(paths_by_name)}",
        ["search", index_path, *paths_by_name, "--speakers=queries.db"],
        Peer.from_script("SQLite and one product", "search_index", index_path, len(paths_by_name)),
    )
    if is_large:
        arguments = ["index", "pretrained", "talks/1.wav", "--out", index_path]
        yield Case(
            "`index`, one more file", input_size, arguments, Peer.from_spkid("diarize", *arguments[1:3])
        )
