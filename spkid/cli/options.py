"""The arguments and options that several commands share."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from spkid.cli.output import JSON_PENDING_KEY
from spkid.errors import SpkidError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

STANDARD_STREAM = "-"
DEFAULT_CONFIG = "gmm-svm"
CONFIG_KEY_BY_OPTION = {
    "corpus": "data.corpus",
    "background": "data.background",
    "trials": "data.trials",
    "channel": "data.channel",
    "pattern": "data.pattern",
    "skip_bad": "data.skip_bad",
    "allow_commands": "data.allow_commands",
    "executor": "cluster.executor",
    "cache": "storage.cache",
}
"""The options that are short for `--set`."""


class NamedPath(click.Path):
    """A path for which `-` is an error, so that no file or directory gets that name by accident."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == STANDARD_STREAM:
            self.fail("it takes a path, not `-` for a standard stream. For that name, write ./-", param, ctx)
        return super().convert(value, param, ctx)


FILE = NamedPath(dir_okay=False, path_type=Path)
DIRECTORY = NamedPath(file_okay=False, path_type=Path)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies `decorators` as if they were written from top to bottom."""

    def apply_decorators(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def complete_config_name(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[Any]:
    """Return the shell completions of `prefix`: the names of shipped configs, or else files."""
    from click.shell_completion import CompletionItem

    names = sorted(path.stem for path in (Path(__file__).parents[1] / "conf").glob("*.yaml"))
    return [name for name in names if name.startswith(prefix)] or [CompletionItem(prefix, type="file")]


def collect_overrides(
    overrides: Sequence[str], shorthands: Mapping[str, Any], grid: Sequence[str] = ()
) -> list[str]:
    """Return the `KEY=VALUE` texts of `--set`, and of the `shorthands` in `CONFIG_KEY_BY_OPTION`.

    Warn of each that a later one, or an entry of a sweep's `grid`, replaces.
    """
    import json

    def parse_key(text: str) -> str:
        return text.partition("=")[0].strip()

    texts = list(overrides)
    for option, key in CONFIG_KEY_BY_OPTION.items():
        if value := shorthands.get(option):
            texts.append(f"{key}={json.dumps(value, ensure_ascii=False)}")
    last_text_by_key = {parse_key(text): text for text in (*texts, *grid)}
    for text in texts:
        last_text = last_text_by_key[parse_key(text)]
        if last_text != text:
            click.echo(f"Warning: {text} changes nothing, as {last_text} takes its place.", err=True)
    return texts


def _set_json_pending(ctx: click.Context, parameter: click.Parameter, is_given: bool) -> bool:
    ctx.meta[JSON_PENDING_KEY] = is_given
    return is_given


def _expand_directories(ctx: click.Context, parameter: click.Parameter, paths: tuple[str, ...]) -> list[str]:
    from spkid.audio.directories import list_audio_files

    files = []
    for path in paths:
        try:
            files += list_audio_files(path)
        except SpkidError:  # The path gets its error when it is read, and the others their results.
            files.append(path)
    return files


def _apply_device_option(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
    """Override the config key of the same name until the command ends."""
    if value is not None and not ctx.resilient_parsing:
        from spkid.device import use_device

        ctx.find_root().with_resource(use_device(**{str(parameter.name): value}))


def _make_device_options(default: str | None = None) -> Decorator:
    shared_settings: dict[str, Any] = {"expose_value": False, "callback": _apply_device_option}
    return combine_options(
        click.option(
            "--device",
            type=click.Choice(["auto", "cpu", "cuda", "torch-cpu"]),
            metavar="auto|cpu|cuda",
            default=default,
            show_default=True,
            envvar="SPKID_DEVICE",
            help="Where to compute; auto uses a GPU if one is usable.",
            **shared_settings,
        ),
        click.option(
            "--batch-size",
            type=click.IntRange(1, 4096),
            metavar="N",
            help="Windows per batch on a GPU.",
            **shared_settings,
        ),
    )


def _check_device(command: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `command` to refuse an unusable device first. Only --verbose shows that it is the CPU."""

    @wraps(command)
    def run_command(*args: Any, **kwargs: Any) -> Any:
        import logging

        from spkid.device import CPU, resolve_device

        if resolve_device() is CPU:
            logging.getLogger(__name__).debug("Device: cpu")
        return command(*args, **kwargs)

    return run_command


def _make_exp_option(required: bool) -> Decorator:
    return click.option(
        "--exp", type=DIRECTORY, required=required, metavar="DIR", help="The experiment's directory."
    )


# For any command.
as_json = click.option("--json", "as_json", is_flag=True, callback=_set_json_pending, help="Print JSON.")
jobs = click.option(
    "--jobs", "-j", type=click.IntRange(1, 1024), metavar="N", help="Threads; all the CPUs by default."
)
channel = click.option(
    "--channel",
    help="The one channel to use: left, right or a number from 0, counted across all audio tracks.",
)
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace existing output files, whoever wrote them. Never an input."
)

# For experiments.
exp = _make_exp_option(required=True)
optional_exp = _make_exp_option(required=False)
corpus = click.option("--corpus", type=click.Path(), help="A manifest or a directory of recordings.")
config = click.option(
    "--config",
    metavar="CONFIG",
    shell_complete=complete_config_name,
    help="Use this, not the config saved in DIR.",
)
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a config key."
)
executor = click.option("--executor", type=click.Choice(["local", "slurm"]), help="Where the jobs run.")
experiment_device = _make_device_options()
execution = combine_options(
    overrides,
    jobs,
    experiment_device,
    executor,
    click.option(
        "--cache", type=click.Path(file_okay=False), metavar="DIR", help="A directory of shared archives."
    ),
)
data = combine_options(
    channel,
    click.option(
        "--background", multiple=True, type=click.Path(), help="Another corpus, used as background."
    ),
    click.option(
        "--trials", multiple=True, type=click.Path(dir_okay=False), help="A trial list; can repeat."
    ),
    click.option("--pattern", help="How files are named, such as '{text}_{speaker}_{take}.wav'."),
    click.option("--skip-bad", is_flag=True, help="Leave bad audio out, and list it in the results."),
    click.option("--allow-commands", is_flag=True, help="Run the commands in a Kaldi wav.scp."),
)

# For inference with a model.
model = click.argument("model", type=click.Path())
device = combine_options(_make_device_options(), _check_device)
# For a few recordings, the CPU is done before PyTorch has loaded.
cpu_default_device = combine_options(_make_device_options("cpu"), _check_device)


def _reject_memory_store(ctx: click.Context, parameter: click.Parameter, path: Path) -> Path:
    if str(path) == ":memory:":
        raise click.BadParameter("a :memory: store would be lost when the command ends. Name a file.")
    return path


store = click.option(
    "--speakers",
    "store",
    type=FILE,
    required=True,
    callback=_reject_memory_store,
    metavar="STORE",
    help="The store of enrolled speakers.",
)
audio_files = click.argument(
    "audio", nargs=-1, required=True, type=click.Path(), callback=_expand_directories
)
far = click.option(
    "--far", metavar="RATE", help="The false-accept rate, as 0.001 or 0.1%; the model's by default."
)
threshold = click.option(
    "--threshold", type=float, metavar="SCORE", help="Accept at this score, in place of a false-accept rate."
)
texts = click.option(
    "--text", multiple=True, help="The words, for a text-dependent model: once, or once for each file."
)
