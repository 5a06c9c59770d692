"""Export of an experiment for Kaldi: the data directories `train`, `enroll` and `test`, trials and scores."""

import dataclasses
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import soundfile

from spkid.arrays import Array, Arrays, Batch, make_text_column
from spkid.audio.clips import Clip, make_clips, open_clip
from spkid.audio.tracks import compute_channel_ranges
from spkid.core.data import Data
from spkid.engine.graph import Graph
from spkid.engine.node import MapTask, Node
from spkid.errors import SpkidError
from spkid.experiment.evaluate import load_trials_and_scores
from spkid.experiment.experiment import Experiment
from spkid.experiment.plan import Plan
from spkid.formats.atomic import open_atomic
from spkid.formats.float16 import convert_to_float32
from spkid.formats.kaldi.ark import write_ark
from spkid.formats.names import escape_id, unescape_bytes
from spkid.formats.trials.lists import write_trials
from spkid.formats.trials.scores import write_scores
from spkid.models.neural.extractor import Neural
from spkid.parallel import map_in_threads

DIRECTORY_BY_ROLE = {"background": "train", "enrol": "enroll", "test": "test"}
ARK_SOURCES = {"feats": ("feats", "frames"), "vectors": ("vectors", "vectors")}
"""The archive and the column that each ark is written from, by the ark's name."""
NEURAL_ARK_SOURCES = {"xvector": ("raw", "raw")}
DEFAULT_SAMPLE_RATE = 16000
READ_BATCH_SIZE = 64
FILL_GAPS_FILTER = "aresample=async=1:first_pts=0"

KaldiTables = dict[str, dict[str, str]]
"""The entries of each file in a data directory, by the file's name."""
RowKey = str | tuple[str, str]
"""An utterance's name; in the enrollment also its model's, as one utterance can enrol several models."""


def export_kaldi_files(experiment: Experiment, output_directory: Path) -> list[Path]:
    """Write what `experiment` has built so far to the new or empty `output_directory`, and list the files."""
    if output_directory.exists() and any(output_directory.iterdir()):
        raise SpkidError(f"{output_directory} is not empty. Name a new directory.")
    with experiment.open_session():
        plan = experiment.make_plan()
        ids_by_role = {
            role: _export_role(plan, role, output_directory / name)
            for role, name in DIRECTORY_BY_ROLE.items()
        }
        if plan.graph.get_path(plan.scores).exists():
            trials, scores = load_trials_and_scores(plan.corpus, plan.graph.get_archive(plan.scores))
            test_ids = make_text_column(ids_by_role["test"][name] for name in trials.tests.tolist())
            trials = dataclasses.replace(trials, tests=test_ids)
            write_trials(output_directory / "trials", trials)
            write_scores(output_directory / "scores", trials, scores)
    return sorted(path for path in output_directory.rglob("*") if path.is_file())


def _export_role(plan: Plan, role: str, directory: Path) -> dict[RowKey, str]:
    """Write one role's data directory with its features and embeddings, and return its rows' Kaldi ids."""
    data = plan.corpus.get_role(role, labelled=True).data
    if not data.count:
        return {}
    is_enrollment = role == "enrol"
    columns = dict(data.read())
    kaldi_columns = _relabel_by_model(columns) if is_enrollment else columns
    write_data_directory(directory, kaldi_columns)
    ids = dict(zip(_get_row_keys(columns, is_enrollment), _make_utterance_ids(kaldi_columns)))
    for planner in plan.system_set.planners:
        ark_sources = ARK_SOURCES | (NEURAL_ARK_SOURCES if Neural in planner.system else {})
        for ark_name, (kind, column) in ark_sources.items():
            node = plan.graph.nodes.get(f"{planner.prefix}{kind}-{role}")
            if node and (batches := _read_batches(plan.graph, node)):
                rows = _iterate_original_rows(batches, column, is_enrollment)
                write_ark(
                    directory / f"{planner.prefix}{ark_name}", ((ids[key], array) for key, array in rows)
                )
    return ids


def _get_row_keys(batch: Batch, is_enrollment: bool) -> list[RowKey]:
    utterances = batch["utterance"].tolist()
    return list(zip(batch["model"].tolist(), utterances)) if is_enrollment else utterances


def _read_batches(graph: Graph, node: Node) -> Iterator[Batch] | None:
    """Return the rows of `node`: stored, or computed if it is optional and its inputs exist. Or else None."""
    if graph.get_path(node).exists():
        archive = graph.get_archive(node)
        data = Data(archive.count_rows("utterance"), {}).with_stored_columns(archive, archive)
        return map(data.read, data.blocks(READ_BATCH_SIZE))
    if not (node.is_optional and all(archive.path.exists() for archive in node.inputs)):
        return None
    assert isinstance(node.task, MapTask)
    blocks = map_in_threads(node.task.function, node.task.make_blocks())
    return ({name: convert_to_float32(column) for name, column in block.items()} for block in blocks)


def _iterate_original_rows(
    batches: Iterator[Batch], column: str, is_enrollment: bool
) -> Iterator[tuple[RowKey, Array]]:
    """Yield each utterance's `column`, without the augmented copies that follow it."""
    seen_keys = set()
    for batch in batches:
        for key, array in zip(_get_row_keys(batch, is_enrollment), batch[column]):
            if key not in seen_keys:
                seen_keys.add(key)
                yield key, array


def _relabel_by_model(columns: Arrays) -> Arrays:
    """Make each model a speaker, where Kaldi looks it up; and an utterance, if every model has only one."""
    models = columns["model"]
    relabelled = columns | {"speaker": models}
    if len(set(models.tolist())) == len(models) and (models != columns["speaker"]).any():
        relabelled["utterance"] = models
    return relabelled


def _make_utterance_ids(columns: Batch) -> list[str]:
    """Return the utterance names, prefixed by the speaker's if both must have one sort order."""
    speakers = columns["speaker"].tolist()
    utterances = columns["utterance"].tolist()
    for separator in None, "-", "!":  # No character of an escaped name sorts before the last.
        ids = utterances
        if separator:
            ids = [f"{speaker}{separator}{name}" for speaker, name in zip(speakers, utterances)]
        speakers_by_id = [
            speaker for _, speaker in sorted(zip(map(escape_id, ids), map(escape_id, speakers)))
        ]
        if speakers_by_id == sorted(speakers_by_id) and len(set(ids)) == len(ids):
            break
    return ids


def write_data_directory(directory: str | os.PathLike[str], columns: Batch) -> None:
    """Write the corpus `columns` as a Kaldi data directory.

    Audio that is not mono 16-bit WAV at the corpus's lowest sample rate gets an ffmpeg command in `wav.scp`.
    """
    directory = os.path.abspath(directory)
    sample_rate = min(filter(None, columns["rate"].tolist()), default=DEFAULT_SAMPLE_RATE)
    ids = list(map(escape_id, _make_utterance_ids(columns)))
    tables = _build_speaker_tables(ids, columns) | _build_audio_tables(ids, columns, sample_rate)
    for name, table in tables.items():
        if table:
            with open_atomic(f"{directory}/{name}") as file:
                file.writelines(
                    f"{key} {table[key]}".rstrip().encode(errors="surrogateescape") + b"\n"
                    for key in sorted(table)
                )


def _build_speaker_tables(ids: list[str], columns: Batch) -> KaldiTables:
    def map_utterances(column: str) -> dict[str, str]:
        values = columns[column].tolist()
        entries = (
            [" ".join(value.split()) for value in values] if column == "text" else map(escape_id, values)
        )
        return dict(zip(ids, entries)) if any(values) else {}

    utt2spk = map_utterances("speaker")
    spk2utt = defaultdict(list)
    for utterance in sorted(utt2spk):
        spk2utt[utt2spk[utterance]].append(utterance)
    spk2gender = {utt2spk[utterance]: sex for utterance, sex in map_utterances("sex").items() if sex}
    return {
        "utt2spk": utt2spk,
        "spk2utt": {speaker: " ".join(utterances) for speaker, utterances in spk2utt.items()},
        "spk2gender": spk2gender if len(spk2gender) == len(spk2utt) else {},
        "text": map_utterances("text"),
        "utt2session": map_utterances("session"),
        "utt2role": map_utterances("role"),
    }


def _build_audio_tables(ids: list[str], columns: Batch, sample_rate: int) -> KaldiTables:
    clips = {utterance: clip for utterance, clip in zip(ids, make_clips(columns)) if clip.path}
    recordings = clips
    segments = {}
    if any(clip.start or clip.end >= 0 for clip in clips.values()):
        full_clips = {utterance: clip._replace(start=0, end=-1) for utterance, clip in clips.items()}
        recording_ids = {
            clip: f"recording{index:07d}" for index, clip in enumerate(sorted(set(full_clips.values())))
        }
        recordings = {recording_id: clip for clip, recording_id in recording_ids.items()}
        for utterance, clip in clips.items():
            end = f"{clip.end:.6f}" if clip.end >= 0 else "-1"
            segments[utterance] = f"{recording_ids[full_clips[utterance]]} {clip.start:.6f} {end}"
    durations = {}
    if not clips and columns["seconds"].all():
        durations = dict(zip(ids, map("{:g}".format, columns["seconds"].tolist())))
    return {
        "utt2dur": durations,
        "wav.scp": {name: format_wav_scp_entry(clip, sample_rate) for name, clip in recordings.items()},
        "segments": segments,
        "feats.scp": {
            utterance: unescape_bytes(entry)
            for utterance, entry in zip(ids, columns["feats"].tolist())
            if entry
        },
    }


def format_wav_scp_entry(clip: Clip, rate: int) -> str:
    """Return the clip's path if Kaldi reads it, or else a pipe that gives mono 16-bit WAV at `rate` Hz."""
    if not clip.command and _is_kaldi_wav(clip.path, rate):
        return clip.path
    prefix = f"{clip.path} | " if clip.command else ""
    source = "-" if clip.command else shlex.quote(clip.path)
    filters = _format_filter_options(clip)
    return f"{prefix}ffmpeg -nostdin -v error -i {source} {filters} -ar {rate} -acodec pcm_s16le -f wav - |"


def _format_filter_options(clip: Clip) -> str:
    """Return the ffmpeg options that give the clip's channel, or the mix, on the container's timeline."""
    tracks = []
    has_gaps = False
    if not clip.command and os.path.isfile(clip.path):
        with open_clip(clip) as source:
            tracks = compute_channel_ranges(source.track_channel_counts)
            has_gaps = source.has_gaps()
            seconds = source.length() / source.rate if tracks else 0
    if tracks and clip.channel < 0:
        # Padded and then cut, as amix can drop samples when one of its inputs ends.
        graph = "".join(f"[0:a:{index}]{FILL_GAPS_FILTER},apad[a{index}];" for index in range(len(tracks)))
        labels = "".join(f"[a{index}]" for index in range(len(tracks)))
        return f"-filter_complex '{graph}{labels}amix=inputs={len(tracks)}' -t {seconds:.6f} -ac 1"
    for index, channels in enumerate(tracks):
        if clip.channel in channels:
            return f"-map 0:a:{index} -af '{FILL_GAPS_FILTER},pan=mono|c0=c{channels.index(clip.channel)}'"
    if clip.channel >= 0:
        return f"-af '{FILL_GAPS_FILTER + ',' if has_gaps else ''}pan=mono|c0=c{clip.channel}'"
    return f"-af {FILL_GAPS_FILTER} -ac 1" if has_gaps else "-ac 1"


def _is_kaldi_wav(path: str, rate: int) -> bool:
    try:
        info = soundfile.info(os.fsencode(path))
    except soundfile.LibsndfileError:
        return False
    has_format = (info.format, info.subtype, info.channels, info.samplerate) == ("WAV", "PCM_16", 1, rate)
    return has_format and info.frames > 0 and path.lower().endswith(".wav")
