"""The `--set` option of the commands that cluster speakers."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def _parse_assignments(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"expected NAME=VALUE, such as merge_threshold=2, got {text!r}.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in texts)}


def hyperparameter_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--set` to `command`, whose argument `model` becomes a `Model` with those hyperparameters."""

    @click.option(
        "--set",
        "hyperparameters",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_parse_assignments,
        help="Override a hyperparameter of the model, such as merge_threshold=2.",
    )
    @wraps(command)
    def run_command(model: str, hyperparameters: dict[str, str], **arguments: Any) -> None:
        from spkid.inference.model import Model

        command(model=Model(model).with_hyperparameters(hyperparameters), **arguments)

    return run_command
