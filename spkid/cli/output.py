"""What commands print."""

import re
from typing import Any

import click

from spkid.formats.names import escape_bytes

JSON_PENDING_KEY = "json_pending"
"""A flag in the context's `meta`: a command with `--json` prints one JSON value, also if it fails."""
SURROGATE_PATTERN = "[\ud800-\udfff]"


def print_result(result: Any, text: str, as_json: bool) -> None:
    """Print `result` as JSON, or else `text`."""
    import json

    import msgspec

    click.get_current_context().meta[JSON_PENDING_KEY] = False
    if not as_json:
        click.echo(escape_bytes(text))
        return
    encoded = json.dumps(msgspec.to_builtins(result), indent=2, ensure_ascii=False)
    # Strict parsers reject a lone surrogate, so a non-UTF-8 byte is the literal text of its escape.
    click.echo(re.sub(SURROGATE_PATTERN, lambda match: "\\" + escape_bytes(match[0]), encoded))


def print_metrics(metrics: Any, as_json: bool) -> None:
    """Print an experiment's metrics in full as JSON, or else their summary."""
    from spkid.evaluation.report.summary import format_metrics_summary

    print_result(metrics, format_metrics_summary(metrics), as_json)


def format_threshold(threshold: float | None, far: float | None, extrapolated: bool) -> str:
    """Describe a threshold, which is None in a closed set, and its false-accept rate if it has one."""
    if threshold is None:
        return "the best match, with no threshold to reject an impostor"
    if far is None:
        return f"threshold {threshold:.3f}"
    caveat = ", extrapolated past the held-out trials" if extrapolated else ""
    return f"threshold {threshold:.3f} for {100 * far:g}% false accepts{caveat}"
