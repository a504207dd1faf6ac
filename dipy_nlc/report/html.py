"""Rendering the report templates, with all text escaped."""

import io
import warnings
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from dipy_nlc import __version__


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill one of the package's templates, and write it as UTF-8."""
    environment = Environment(
        loader=PackageLoader("dipy_nlc.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = _figure
    page = environment.get_template(template).render(version=__version__, **content)
    path.write_text(page, encoding="utf-8", errors="replace")


def as_png(figure: Figure) -> bytes:
    """Return a figure as the bytes of a PNG file."""
    stream = io.BytesIO()
    with warnings.catch_warnings():
        # A name in another script shows as boxes here, and rightly in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does")
        figure.savefig(stream, format="png", dpi=100, facecolor="white")
    return stream.getvalue()


def _figure(value: float | None, style: str = ".3g", factor: float = 1) -> str:
    if value is None:
        return "unknown"
    # A few significant digits would write 1234 with an exponent.
    large = style.endswith("g") and "e+" in format(value * factor, style)
    large = large and abs(value * factor) < 1e7
    return format(value * factor, ".0f" if large else style)
