"""The commands that export an experiment: `export` and `export-kaldi`."""

from pathlib import Path

import click

from spkid.cli import options
from spkid.cli.output import format_threshold, print_result

FALSE_REJECT_WARNING_RATE = 0.25


@click.command()
@options.exp
@click.argument("path", metavar="MODEL", type=options.FILE)
@click.option(
    "--far", metavar="RATE", help="The model's false-accept rate: 1%, or that of the file it replaces."
)
@options.jobs
@options.experiment_device
@options.executor
@options.as_json
def export(
    exp: Path, path: Path, far: str | None, jobs: int | None, executor: str | None, as_json: bool
) -> None:
    """Save a trained system and its thresholds as one file.

    \b
    Example:
      spkid export --exp exp/first model.h5
    """
    from spkid.experiment.export import model_export
    from spkid.inference.model import CLOSED_SET_MESSAGE

    model = model_export.export(exp, path, far, jobs, executor)
    if not model.supports_open_set:
        null_fields = dict.fromkeys(("far", "threshold", "extrapolated", "false_rejects"))
        print_result({"model": str(path), **null_fields}, f"{path} {CLOSED_SET_MESSAGE}", as_json)
        return
    threshold = model.threshold()
    false_reject_rate = model.compute_false_reject_rate()
    if false_reject_rate and false_reject_rate > FALSE_REJECT_WARNING_RATE:
        click.echo(
            "Warning: this model has a high false-reject rate. Train with more background speakers "
            "(--background) or longer recordings, or accept more impostors with --far.",
            err=True,
        )
    text = f"{path}: {format_threshold(threshold.score, model.far, threshold.extrapolated)}"
    if false_reject_rate is not None:
        text += f"; it rejects {false_reject_rate:.1%} of the held-out target trials"
    result = {
        "model": str(path),
        "far": model.far,
        "threshold": threshold.score,
        "extrapolated": threshold.extrapolated,
        "false_rejects": false_reject_rate,
    }
    print_result(result, f"{text}. An enrollment unlike the training audio gets a higher one.", as_json)


@click.command("export-kaldi")
@click.argument("directory", type=options.DIRECTORY)
@options.exp
def export_kaldi(directory: Path, exp: Path) -> None:
    """Write an experiment's data, features, embeddings, trials and scores for Kaldi.

    It writes whatever the experiment has built so far into DIRECTORY, which must be new or empty.

    \b
    Example:
      spkid export-kaldi --exp exp/first kaldi/data
    """
    from spkid.experiment.experiment import Experiment
    from spkid.experiment.export.kaldi_export import export_kaldi_files
    from spkid.experiment.saved_config import load_saved_config

    paths = export_kaldi_files(Experiment(exp, load_saved_config(exp)), directory)
    print_result(None, "\n".join(map(str, paths)), as_json=False)
