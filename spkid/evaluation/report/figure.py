"""The style that all plots share, and their export as PDF, PNG and SVG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spkid.errors import SpkidError
from spkid.formats.atomic import open_atomic

# matplotlib is imported only when it is needed.
Axes = Any
Figure = Any

COLORS = ("#0b62a4", "#d1541c", "#12805c", "#8e4fa8", "#b8860b", "#4aa3d8", "#c2377b", "#555555")
RC_PARAMS: dict[Any, Any] = {
    "font.size": 9.5,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e3e6ea",
    "legend.fontsize": 8.5,
    "legend.framealpha": 0.9,
    "legend.edgecolor": "none",
    "svg.fonttype": "none",
    "svg.hashsalt": "spkid",
    "pdf.fonttype": 42,
}
PDF_FONT = "STIXGeneral"
"""It suits a paper, and is embedded in a fraction of the default font's time."""
CJK_FONTS = {"Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Hiragino Sans", "Arial Unicode MS"}
"""matplotlib includes no CJK font, so one of these is the fallback if it is installed."""
IMAGE_EXTENSIONS = (".png", ".pdf", ".svg")
WIDTH_INCHES = 4.4
HEIGHT_INCHES = 3.9
PNG_DPI = 180


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply spkid's style, whatever the user's matplotlibrc sets. Create and save plots in this context."""
    import matplotlib
    from matplotlib.font_manager import get_font_names

    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcParams.update({**matplotlib.rcParamsDefault, **RC_PARAMS, "backend": "agg"})
        installed_cjk_fonts = sorted(CJK_FONTS.intersection(get_font_names()))
        matplotlib.rcParams["font.family"] = ["sans-serif", *installed_cjk_fonts[:1]]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def create_axes(x_label: str, y_label: str, legend_width_inches: float = 0.0) -> Axes:
    """Create a figure with one pair of axes, and `legend_width_inches` of free space at its right.

    The margins are fixed, because a layout engine would draw the figure a second time.
    """
    import matplotlib.figure

    width_inches = WIDTH_INCHES + legend_width_inches
    figure = matplotlib.figure.Figure((width_inches, HEIGHT_INCHES))
    axes = figure.add_axes((0.72 / width_inches, 0.13, (WIDTH_INCHES - 0.9) / width_inches, 0.84))
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label)
    axes.xaxis.set_label_coords(0.5, -0.095)
    axes.yaxis.set_label_coords(-0.15, 0.5)
    return axes


def render_svg(figure: Figure) -> str:
    """Return `figure` as an SVG element for an HTML page."""
    stream = io.StringIO()
    figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = stream.getvalue()
    return document[document.index("<svg") :]


def save_pdf(figure: Figure, path: Path) -> None:
    """Save `figure` as a reproducible PDF. This sets its font to `PDF_FONT`, so save other formats first."""
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_fontfamily([PDF_FONT, *text.get_fontfamily()])
    figure.savefig(path, format="pdf", metadata={"CreationDate": None})


def check_image_extension(path: Path) -> None:
    """Raise `SpkidError` unless `path` has one of the `IMAGE_EXTENSIONS`."""
    if path.suffix.lower() not in IMAGE_EXTENSIONS:
        raise SpkidError(f"The name of the image {path} must end in {' or '.join(IMAGE_EXTENSIONS)}.")


def save_image(figure: Figure, path: Path, dpi: int = PNG_DPI) -> None:
    """Save `figure` atomically, in the format that the extension of `path` names."""
    check_image_extension(path)
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=dpi)


def truncate_label(label: str, max_length: int) -> str:
    """Shorten `label` to `max_length` characters, including an ellipsis, if it is longer."""
    return label if len(label) <= max_length else label[: max_length - 1] + "…"
