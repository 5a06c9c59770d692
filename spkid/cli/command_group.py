"""The table of commands, their lazy loading, and the conversion of errors to exit statuses."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from spkid.cli.output import JSON_PENDING_KEY, print_result
from spkid.errors import SpkidError
from spkid.formats.names import unescape_bytes
from spkid.stage_names import STAGE_ALIASES

EXIT_ERROR = 2
EXIT_INTERNAL_ERROR = 3
EXIT_INTERRUPTED = 130

HELP_SECTIONS = {
    "Experiments": {
        "run": "run",
        "status": "status",
        "inspect": "status",
        "clean": "status",
        "config": "config",
        "sweep": "compare",
        "compare": "compare",
        "fuse-scores": "fuse_scores",
        "adapt-phones": "adapt_phones",
        "export-kaldi": "export",
        "download-librispeech": "download",
    },
    "Stages": {
        "prepare-data": "stages",
        "extract-feats": "stages",
        "train-ubm": "stages",
        "adapt": "stages",
        "train-subspace": "stages",
        "make-supervectors": "stages",
        "train-svm": "stages",
        "calibrate": "stages",
        "score": "stages",
        "evaluate": "evaluate",
    },
    "Using a trained system": {
        "export": "export",
        "match": "recognition",
        "enrol": "speakers",
        "verify": "recognition",
        "identify": "recognition",
        "tune": "tune",
        "speakers": "speakers",
        "diarize": "diarization",
        "track": "diarization",
    },
    "Many recordings": {
        "embed": "batch",
        "group": "batch",
        "audit": "batch",
        "index": "search",
        "search": "search",
    },
}
"""Each command's module in this package, under its heading in the help."""
COMMAND_MODULES = {name: module for section in HELP_SECTIONS.values() for name, module in section.items()}
COMMAND_ALIASES = STAGE_ALIASES | {"enroll": "enrol"}

LOG_LEVEL_KEY = "log_level"
"""The key of the chosen level in the context's `meta`."""
LOG_LEVELS = {"quiet": "WARNING", "verbose": "DEBUG"}


def _set_log_level(ctx: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if not is_given:
        return
    ctx.meta[LOG_LEVEL_KEY] = LOG_LEVELS[str(parameter.name)]
    if ctx.parent:  # `main` has already configured the logger.
        import logging

        logging.getLogger("spkid").setLevel(ctx.meta[LOG_LEVEL_KEY])


LOG_LEVEL_OPTIONS: list[click.Parameter] = [
    click.Option(flags, is_flag=True, expose_value=False, callback=_set_log_level, help=help_text)
    for flags, help_text in (
        (["--quiet", "-q"], "Show only warnings and errors."),
        (["--verbose", "-v"], "Show every archive and training iteration."),
    )
]
"""They are valid before a command's name, and after it."""


def _check_repeated_options(ctx: click.Context, command: click.Command, args: list[str]) -> None:
    """Fail if a single-valued option has different values, of which click would keep only the last."""
    if isinstance(command, click.Group):
        if name := next((arg for arg in args if arg in command.commands), None):
            _check_repeated_options(ctx, command.commands[name], args[args.index(name) + 1 :])
        return
    options = [option for option in command.params if isinstance(option, click.Option) and not option.is_flag]
    collector = click.Command(
        None, params=[click.Option([*option.opts, str(option.name)], multiple=True) for option in options]
    )
    values_by_name = collector.make_context(
        None,
        list(args),
        help_option_names=[],
        ignore_unknown_options=True,
        allow_extra_args=True,
        resilient_parsing=True,
    ).params
    for option in options:
        distinct_values = dict.fromkeys(values_by_name[str(option.name)] or ())
        if len(distinct_values) > 1 and not option.multiple:
            ctx.fail(f"{option.opts[0]} takes one value, and was given {' and '.join(distinct_values)}.")


def _describe_error(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit status for `error`."""
    import traceback

    match error:
        case SpkidError():
            return str(error), EXIT_ERROR
        case OSError():
            return f"{error.filename}: {error.strerror}." if error.filename else str(error), EXIT_ERROR
        case MemoryError():
            return f"Out of memory. {error}", EXIT_ERROR
        case KeyboardInterrupt() | click.Abort():
            return "Interrupted. What was already saved is kept.", EXIT_INTERRUPTED
    details = "".join(traceback.format_exception(error))
    return f"This is a fault in spkid or in a plug-in; please report it.\n{details}", EXIT_INTERNAL_ERROR


class LazyCommandGroup(click.Group):
    """A group that imports a command's module only when the command is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        name = COMMAND_ALIASES.get(name, name)
        if name not in COMMAND_MODULES:
            return None
        command = getattr(import_module(f"spkid.cli.{COMMAND_MODULES[name]}"), name.replace("-", "_"))
        for subcommand in (command, *getattr(command, "commands", {}).values()):
            subcommand.params += [option for option in LOG_LEVEL_OPTIONS if option not in subcommand.params]
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        from difflib import get_close_matches

        if not (ctx.resilient_parsing or args[0].startswith("-") or self.get_command(ctx, args[0])):
            matches = get_close_matches(args[0], COMMAND_MODULES, n=1)
            ctx.fail(f"No such command {args[0]!r}." + (f" Did you mean {matches[0]}?" if matches else ""))
        # A path that spkid printed with byte escapes is valid as an argument.
        name, command, command_args = super().resolve_command(ctx, list(map(unescape_bytes, args)))
        if command and not ctx.resilient_parsing:
            _check_repeated_options(ctx, command, command_args)
        return name, command, command_args

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in HELP_SECTIONS.items():
            with formatter.section(heading):
                commands = filter(None, (self.get_command(ctx, name) for name in names))
                formatter.write_dl(
                    [(str(command.name), command.get_short_help_str(80)) for command in commands]
                )

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. A failure prints one message and exits with 2 or more; 1 is for a rejection."""
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit) as error:
            if isinstance(error, click.UsageError) and "extra argument" in error.message:
                advice = "If a name has spaces, put it in quotes."
                raise click.UsageError(f"{error.message}. {advice}", error.ctx) from None
            raise
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(EXIT_ERROR)
        except (Exception, KeyboardInterrupt) as error:
            message, exit_status = _describe_error(error)
            code = error.code if isinstance(error, SpkidError) else SpkidError.code
        if ctx.meta.get(JSON_PENDING_KEY):
            print_result({"error": message, "code": code}, "", as_json=True)
        click.echo(f"Error: {message}", err=True)
        sys.exit(exit_status)
