"""Jinja templates of the HTML reports. Each report extends `templates/base.html`."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path

import jinja2

from seedline.edge.reports.formatting import format_percent

TemplateFilters = Mapping[str, Callable[..., object]]

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"


def load_template(name: str, filters: TemplateFilters | None = None) -> jinja2.Template:
    """Load the template `name` from `templates/`, with HTML escaping on and undefined variables as errors.

    `filters` are added to those that every template has:

    - `percent` formats a fraction with `format_percent`.
    - `integer` formats a number with thousands separators and no decimals.
    - `data_url(media_type)` embeds bytes, such as an image.
    - `coordinate` formats a chart coordinate as an SVG percentage.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": format_percent,
        "integer": "{:,.0f}".format,
        "data_url": encode_data_url,
        "coordinate": "{:.4f}%".format,
        **(filters or {}),
    }
    return environment.get_template(name)


def encode_data_url(data: bytes, media_type: str) -> str:
    """Return a `data:` URL that embeds `data`, so that a report needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
