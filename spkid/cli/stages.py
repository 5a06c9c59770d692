"""The commands that run one stage. They differ only in the archives that they read and write."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli import options

if TYPE_CHECKING:
    from spkid.experiment.experiment import Experiment


def open_experiment(
    exp: Path, config: str | None, overrides: Sequence[str], jobs: int | None, outputs: Sequence[str] = ()
) -> Experiment:
    """Open the experiment in `exp`, without any `storage.archives` override for the archives in `outputs`."""
    from spkid.config.sections import StorageSettings
    from spkid.experiment.experiment import Experiment
    from spkid.experiment.saved_config import resolve_config

    settings = resolve_config(exp, config, overrides)
    archives = {
        name: path for name, path in settings[StorageSettings].archives.items() if name not in outputs
    }
    return Experiment(exp, settings.with_values(StorageSettings, archives=archives), jobs)


def _parse_shard(ctx: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"expected I/N, with I from 1 to N, such as 3/10, got {text!r}.")
    return int(match[1]), int(match[2])


def _list_role_archives(kind: str) -> list[str]:
    return [f"{kind}-{role}" for role in ("background", "enrol", "test")]


def _get_archive_paths(archives: Sequence[str], option_values: dict[str, Any]) -> dict[str, Path]:
    """Return the path of each of `archives` whose option was given."""
    paths = {name: option_values[name.replace("-", "_")] for name in archives}
    return {name: path for name, path in paths.items() if path}


def _make_stage_command(
    stage: str,
    summary: str,
    *,
    example: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    has_shards: bool = True,
) -> click.Command:
    """Return the command of `stage`, with an option for each archive in `inputs` and `outputs`."""

    def run_stage(
        exp: Path,
        config: str | None,
        overrides: tuple[str, ...],
        jobs: int | None,
        shard: tuple[int, int] | None = None,
        **option_values: Any,
    ) -> None:
        all_overrides = options.collect_overrides(overrides, option_values)
        for name, path in _get_archive_paths(inputs, option_values).items():
            all_overrides.append(f"storage.archives.{name}={path}")
        experiment = open_experiment(exp, config, all_overrides, jobs, outputs)
        output_paths = _get_archive_paths(outputs, option_values)
        if not shard:
            experiment.run_stage(stage, output_paths)
        elif output_paths:
            raise click.UsageError("A shard is only a part of an archive, so it cannot be written elsewhere.")
        else:
            experiment.run_shard(stage, *shard)

    shard_option = click.option(
        "--shard", metavar="I/N", callback=_parse_shard, help="Run only the Ith of N shards."
    )
    add_options = options.combine_options(
        options.exp,
        options.config,
        options.execution,
        *([shard_option] if has_shards else []),
        *(click.option(f"--{name}", type=options.FILE, help=f"Read this, not {name}.h5.") for name in inputs),
        *(
            click.option(f"--{name}", type=options.FILE, help=f"Write {name}.h5 here too.")
            for name in outputs
        ),
    )
    help_text = f"{summary}\n\n\b\nExample:\n  spkid {stage} --exp exp/first {example}"
    return click.command(stage, help=help_text)(add_options(run_stage))


@click.command("prepare-data")
@click.argument("corpus", type=click.Path(), required=False)
@options.exp
@options.config
@options.execution
@options.data
def prepare_data(
    exp: Path, config: str | None, overrides: tuple[str, ...], jobs: int | None, **shorthands: Any
) -> None:
    """Check a corpus, give its files their roles, and print a summary.

    \b
    Example:
      spkid prepare-data recordings/ --config gmm-svm --exp exp/first
    """
    if not config and not (exp / "config.yaml").exists():
        config = options.DEFAULT_CONFIG
    experiment = open_experiment(exp, config or None, options.collect_overrides(overrides, shorthands), jobs)
    experiment.run_stage("prepare-data")
    click.echo(experiment.format_corpus_summary())


extract_feats = _make_stage_command(
    "extract-feats",
    "Extract frame-level features, such as MFCCs, from the audio.",
    example="--shard 3/10",
    inputs=[],
    outputs=_list_role_archives("feats"),
)
train_ubm = _make_stage_command(
    "train-ubm",
    "Train the universal background model.",
    example="--set ubm.gaussians=512",
    inputs=["feats-background"],
    outputs=["ubm"],
    has_shards=False,
)
adapt = _make_stage_command(
    "adapt",
    "Accumulate Baum-Welch statistics, and adapt the UBM.",
    example="--ubm other/ubm.h5",
    inputs=[*_list_role_archives("feats"), "ubm"],
    outputs=[*_list_role_archives("stats"), "adapted-enrol", "models"],
)
train_subspace = _make_stage_command(
    "train-subspace",
    "Train the eigenvoices or the i-vector extractor.",
    example="--set ivector.rank=200",
    inputs=["ubm", "stats-background"],
    outputs=["subspace"],
    has_shards=False,
)
make_supervectors = _make_stage_command(
    "make-supervectors",
    "Extract an embedding for each utterance (also: make-vectors).",
    example="--set projection.nap=32",
    inputs=["ubm", *_list_role_archives("stats"), "adapted-enrol", "subspace"],
    outputs=["projection", *_list_role_archives("vectors")],
)
train_svm = _make_stage_command(
    "train-svm",
    "Train the back end and enrol the speakers (also: train-backend).",
    example="--set svm.kernel=rbf",
    inputs=["ubm", "subspace", "projection", "vectors-background", "vectors-enrol"],
    outputs=["backend", "models"],
)
calibrate = _make_stage_command(
    "calibrate",
    "Train the calibration and fusion of scores into log-likelihood ratios.",
    example="--set calibration.folds=2",
    inputs=[],
    outputs=["calibration"],
    has_shards=False,
)
score = _make_stage_command(
    "score",
    "Score the trials, and write scores.txt.",
    example="--set norm.method=s",
    inputs=[
        "ubm",
        "subspace",
        "projection",
        "backend",
        "models",
        "cohort",
        "calibration",
        "feats-test",
        "vectors-test",
    ],
    outputs=["scores"],
)
