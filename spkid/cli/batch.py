"""The commands for many recordings at once: `embed`, `group` and `audit`."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli import options
from spkid.cli.hyperparameters import hyperparameter_option
from spkid.cli.output import print_result
from spkid.cli.overwrite import OverwritePolicy
from spkid.errors import SpkidError, format_error_list, raise_if_errors
from spkid.formats.names import escape_bytes

if TYPE_CHECKING:
    from spkid.audio.clips import Clip
    from spkid.inference.batch.embedding import Skipped
    from spkid.inference.model import Model
    from spkid.models.neural.settings import PresetName

EMBEDDING_EXTENSIONS = (".npz", ".npy", ".ark", ".scp", ".h5", ".hdf5")
MAX_LISTED_SPEAKERS = 10

TableColumns = dict[str, list[Any]]

audio_inputs = click.argument("audio", nargs=-1, required=True, type=click.Path())
batch_options = options.combine_options(
    options.overwrite, options.channel, options.jobs, options.device, options.as_json
)


def _make_overwrite_policy(
    model: str, inputs: Sequence[str], output_paths: Sequence[Path], overwrite: bool
) -> OverwritePolicy:
    """Return the policy for these inputs. The lists in a corpus directory count as inputs too."""
    from spkid.inference.batch.inputs import CORPUS_LIST_NAMES, WAV_SCP_SUFFIX
    from spkid.inference.model_file import resolve_model_path

    corpus_paths = {Path(os.path.abspath(path).removesuffix(WAV_SCP_SUFFIX)).resolve() for path in inputs}
    corpus_lists = [
        path
        for path in output_paths
        if path.name in CORPUS_LIST_NAMES and corpus_paths.intersection(path.resolve().parents)
    ]
    return OverwritePolicy([resolve_model_path(model), *inputs, *corpus_lists], overwrite)


def _check_table_output(path: Path, policy: OverwritePolicy) -> None:
    if path.suffix not in (".csv", ".tsv"):
        raise SpkidError(f"--out must end in .csv or .tsv, got {path}.")
    policy.check_output(path)


def _write_table(path: Path, columns: TableColumns, policy: OverwritePolicy) -> None:
    from spkid.formats.table import write_table

    with policy.record_output(path):
        write_table(path, [columns, *zip(*columns.values())])


def _make_segment_columns(clips: Sequence[Clip]) -> TableColumns:
    """Return the manifest columns `start`, `end` and `channel`, if any of `clips` needs them."""
    columns: TableColumns = {}
    if any(clip.start or clip.end >= 0 for clip in clips):
        columns["start"] = [clip.start for clip in clips]
        columns["end"] = [clip.end for clip in clips]
    if any(clip.channel >= 0 for clip in clips):
        columns["channel"] = [clip.channel if clip.channel >= 0 else "" for clip in clips]
    return columns


def _report_result(result: dict[str, Any], text: str, skipped: list[Skipped], as_json: bool) -> None:
    """Print the result, and then fail if any recording was skipped."""
    print_result(result | {"skipped": skipped}, text, as_json)
    raise_if_errors(
        "This audio was left out:", [recording.error for recording in skipped], max_items=len(skipped)
    )


def _is_embedding_file(path: str) -> bool:
    return path.lower().endswith(EMBEDDING_EXTENSIONS) and Path(path).name != "wav.scp"


@click.command()
@options.model
@audio_inputs
@click.option(
    "--out", type=options.FILE, required=True, help="The embeddings: .npz, .ark (with its .scp) or .h5."
)
@click.option(
    "--preset",
    type=click.Choice(["wespeaker", "nemo"]),
    help="For an ONNX network without metadata: the toolkit that exported it.",
)
@click.option(
    "--whole-utterance", is_flag=True, help="For an ONNX network: embed each utterance in one pass."
)
@batch_options
def embed(
    model: str,
    audio: tuple[str, ...],
    out: Path,
    preset: PresetName | None,
    whole_utterance: bool,
    overwrite: bool,
    channel: str | None,
    jobs: int | None,
    as_json: bool,
) -> None:
    """Save an embedding for each utterance of files, directories or corpora.

    MODEL may also be an ONNX network: an .onnx file, or hf:OWNER/REPOSITORY/FILE.

    \b
    Example:
      spkid embed pretrained recordings/ --out vectors.npz
    """
    from spkid.formats.embeddings import list_embedding_output_files, write_vectors
    from spkid.inference.batch.embedding import BatchEmbeddingExtractor
    from spkid.inference.network_model import load_embedding_model
    from spkid.parallel import use_threads

    output_paths = list_embedding_output_files(out)
    policy = _make_overwrite_policy(model, audio, output_paths, overwrite)
    with ExitStack() as stack:
        for path in output_paths:
            stack.enter_context(policy.record_output(path))
        loaded_model = load_embedding_model(model, preset, whole_utterance)
        extractor = BatchEmbeddingExtractor.from_inputs(loaded_model, audio, channel)
        with use_threads(jobs):
            write_vectors(
                out, ((utterance.name, embedding) for utterance, embedding in extractor.iterate_embeddings())
            )
    count = len(extractor.utterances) - len(extractor.skipped)
    _report_result(
        {"out": str(out), "vectors": count}, f"{out}: {count:,} vectors", extractor.skipped, as_json
    )


@click.command()
@options.model
@audio_inputs
@click.option(
    "--out", type=options.FILE, required=True, help="The manifest: a path and a speaker for each recording."
)
@click.option("--num-speakers", type=click.IntRange(1), metavar="N", help="The number of speakers, if known.")
@click.option("--min-speakers", type=click.IntRange(1), metavar="N", help="The minimum number of speakers.")
@click.option("--max-speakers", type=click.IntRange(1), metavar="N", help="The maximum number of speakers.")
@batch_options
@hyperparameter_option
def group(
    model: Model,
    audio: tuple[str, ...],
    out: Path,
    overwrite: bool,
    channel: str | None,
    as_json: bool,
    **api_options: Any,
) -> None:
    """Cluster unlabelled recordings by speaker.

    Each is taken to have one speaker. AUDIO may also be one file that `embed` wrote with this MODEL.

    \b
    Example:
      spkid group pretrained memos/ --out speakers.csv
    """
    from spkid.formats.embeddings import read_vectors
    from spkid.inference.batch import grouping

    policy = _make_overwrite_policy(str(model.path), audio, [out], overwrite)
    _check_table_output(out, policy)
    if options.STANDARD_STREAM in audio or any(Path(path).is_fifo() for path in audio):
        raise SpkidError("A manifest cannot name a pipe. Save the audio as a file.")
    columns: TableColumns = {}
    if not any(map(_is_embedding_file, audio)):
        result = grouping.group(model, *audio, channel=channel, **api_options)
        columns["path"] = [escape_bytes(clip.path) for clip in result.clips.values()]
    elif len(audio) == 1 and channel is None:
        result = grouping.group_vectors(model, read_vectors(audio[0]), **api_options)
    else:
        raise click.UsageError("A file of embeddings must be the only AUDIO, and takes no --channel.")
    columns["speaker"] = list(result.speakers.values())
    columns["utterance"] = list(result.speakers)
    _write_table(out, columns | _make_segment_columns(list(result.clips.values())), policy)

    counts = Counter(result.speakers.values())
    sizes = {
        name: counts[name] for name in sorted(counts, key=lambda name: int(name.removeprefix("speaker")))
    }
    text = format_error_list(
        f"{out}: {counts.total():,} recordings of {len(sizes):,} speakers",
        [f"{name}: {size:,}" for name, size in sizes.items()],
        max_items=MAX_LISTED_SPEAKERS,
    )
    _report_result(
        {"out": str(out), "recordings": counts.total(), "speakers": sizes}, text, result.skipped, as_json
    )


@click.command()
@options.model
@click.argument("corpus", type=click.Path())
@click.option(
    "--out",
    type=options.FILE,
    required=True,
    help="The files that are probably mislabelled, as path,speaker,likelier.",
)
@batch_options
def audit(model: str, corpus: str, out: Path, overwrite: bool, as_json: bool, **api_options: Any) -> None:
    """Check a corpus's speaker labels against its embeddings.

    \b
    Example:
      spkid audit pretrained recordings/ --out suspects.csv
    """
    from spkid.corpora.rows import abbreviate_names
    from spkid.inference.batch import label_audit

    policy = _make_overwrite_policy(model, [corpus], [out], overwrite)
    _check_table_output(out, policy)
    result = label_audit.audit(model, corpus, **api_options)
    suspects = result.mislabelled
    columns = {
        "path": [escape_bytes(suspect.clip.path) for suspect in suspects],
        "speaker": [suspect.speaker for suspect in suspects],
        "likelier": [suspect.likelier for suspect in suspects],
        **_make_segment_columns([suspect.clip for suspect in suspects]),
    }
    _write_table(out, columns, policy)

    lines = [f"{out}: {len(suspects):,} of {result.recordings:,} recordings are probably mislabelled"]
    lines += [f"One voice has these names: {', '.join(names)}" for names in result.one_voice]
    lines += [
        format_error_list(f"{name} has {len(clusters)} voices:", list(map(abbreviate_names, clusters)))
        for name, clusters in result.two_voices.items()
    ]
    rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
    _report_result(
        {"out": str(out), **vars(result), "mislabelled": rows}, "\n".join(lines), result.skipped, as_json
    )
