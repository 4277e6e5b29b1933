"""Renders the pages' templates, with their filters and the headers that keep the pages safe."""

import asyncio
import time
from typing import Any

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from soba.core import formatting
from soba.core.text import (
    apply_carriage_returns,
    escape_control_characters,
    strip_control_characters,
)
from soba.hub.pages import markup, pairing

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


async def render(template: str, status: int = 200, **values: Any) -> Response:
    """Render a page. This is done in a thread, as long Markdown would hold up every stream."""
    found = _templates.get_template(f"{template}.html")
    return HTMLResponse(await asyncio.to_thread(found.render, values), status, HEADERS)


def plain_text(text: str, status: int = 200) -> Response:
    """Answer with text that no browser takes for a page."""
    return PlainTextResponse(text, status, HEADERS)


def redirect(path: str) -> Response:
    """Send the browser to another page, which it fetches with GET."""
    return RedirectResponse(path, 303, HEADERS)


def _time_ago(timestamp: float) -> str:
    minutes = int(time.time() - timestamp) // 60
    for size, unit in ((1440, "d"), (60, "h"), (1, "min")):
        if minutes >= size:
            return f"{minutes // size} {unit} ago"
    return "just now"


def _counted(count: int, noun: str) -> str:
    return formatting.plural(count, noun).replace(str(count), f"{count:,}", 1)


def _without_controls(value: object) -> object:
    """Keep any text that a template prints from reordering what is around it, as U+202E would."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return strip_control_characters(str(value)) if is_text else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("soba.hub.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_without_controls,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    as_on_terminal=apply_carriage_returns,
    counted=_counted,
    diff=markup.render_diff,
    diff_body=formatting.diff_body,
    dollars=formatting.dollars,
    escape_controls=escape_control_characters,
    inline_code=markup.render_inline_code,
    markdown=markup.render_markdown,
    runtime_lines=formatting.runtime_lines,
    thousands="{:,}".format,
    time_ago=_time_ago,
    tokens=formatting.tokens,
    verdict=formatting.verdict,
)
_templates.tests["needs_code"] = pairing.needs_code
