"""The command `fuse-scores`, which calibrates and fuses score files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spkid.cli import options
from spkid.cli.output import print_result
from spkid.cli.overwrite import OverwritePolicy
from spkid.errors import SpkidError

if TYPE_CHECKING:
    from spkid.experiment.score_fusion import FusionSummary


@click.command("fuse-scores")
@click.argument("evaluation_paths", metavar="SCORES...", nargs=-1, required=True, type=options.FILE)
@click.option(
    "--dev-scores",
    "development_paths",
    type=options.FILE,
    multiple=True,
    required=True,
    help="A system's development scores: once for each of SCORES, in the same order.",
)
@click.option(
    "--dev-trials",
    "development_list",
    type=options.FILE,
    help="The development trial list, unless those scores carry their labels.",
)
@click.option("--trials", "evaluation_list", type=options.FILE, help="Write only the trials of this list.")
@click.option("--out", type=options.FILE, required=True, help="The score file of log-likelihood ratios.")
@options.overwrite
@options.as_json
def fuse_scores(
    evaluation_paths: tuple[Path, ...],
    development_paths: tuple[Path, ...],
    development_list: Path | None,
    evaluation_list: Path | None,
    out: Path,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Calibrate one score file, or fuse several, on a development list.

    \b
    Example:
      spkid fuse-scores a.eval b.eval --dev-scores a.dev --dev-scores b.dev --dev-trials dev.txt --out llr.txt
    """
    from spkid.experiment.score_fusion import fuse_score_files
    from spkid.formats.atomic import remove_stale_partial_files, replace_atomically
    from spkid.formats.trials.scores import write_scores

    if len(development_paths) != len(evaluation_paths):
        raise SpkidError(
            f"Expected one --dev-scores for each evaluation score file ({len(evaluation_paths)}), "
            f"got {len(development_paths)}."
        )
    input_paths = [*evaluation_paths, *development_paths, development_list, evaluation_list]
    policy = OverwritePolicy(input_paths, overwrite)
    policy.check_output(out)
    fused = fuse_score_files(development_paths, development_list, evaluation_paths, evaluation_list)
    out.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_partial_files(out)
    with policy.record_output(out), replace_atomically(out) as partial_path:
        write_scores(partial_path, fused.trials, fused.llrs)
    text = _format_summary(fused.summary, development_paths, evaluation_paths, out)
    print_result({"out": str(out), **fused.summary}, text, as_json)


def _format_summary(
    summary: FusionSummary, development_paths: Sequence[Path], evaluation_paths: Sequence[Path], out: Path
) -> str:
    development = summary["development"]
    return "\n".join(
        [
            *(
                f"Weight {weight:.6g} for {evaluation_path}, fitted on {development_path}"
                for weight, evaluation_path, development_path in zip(
                    summary["weights"], evaluation_paths, development_paths
                )
            ),
            f"Offset {summary['offset']:.6g}",
            f"On {development['targets']:,} target and {development['nontargets']:,} non-target development "
            f"trials: EER {development['eer']:.2f}%, Cllr {development['cllr']:.3f}, "
            f"minCllr {development['min_cllr']:.3f}",
            f"Wrote {summary['trials']:,} log-likelihood ratios to {out}",
        ]
    )
