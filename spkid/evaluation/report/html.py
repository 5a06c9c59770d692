"""Rendering of the HTML templates."""

from pathlib import Path
from typing import Any

from spkid.evaluation.report.summary import format_interval, format_number


def write_html_report(output_directory: Path, template_name: str, **context: Any) -> None:
    """Render a template with `context` to report.html. All values but the SVG plots are escaped."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=format_number, interval=format_interval, thousands="{:,}".format, score="{:.6g}".format
    )
    page = environment.get_template(template_name).render(context)
    (output_directory / "report.html").write_text(page, "utf-8", "replace")
