"""Rendering the report templates, with all text escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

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


def _figure(value: float | None, style: str = ".3g", factor: float = 1) -> str:
    if value is None:
        return "unknown"
    # Three significant digits would write 1234 with an exponent.
    large = style == ".3g" and 999.5 <= abs(value * factor) < 1e7
    return format(value * factor, ".0f" if large else style)
