"""The Jinja environment of the HTML and SVG templates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"


def render_template(template_name: str, context: Mapping[str, Any]) -> str:
    """Render a file of `TEMPLATE_DIRECTORY`, escaping every value.

    Raises:
        jinja2.UndefinedError: The template reads a name that `context` does not provide.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_duration"] = _format_duration
    return environment.get_template(template_name).render(context)


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
