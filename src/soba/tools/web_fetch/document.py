"""Turning a download into the text that the model reads."""

import asyncio

import httpx2
from msgspec import Struct
from w3lib.encoding import html_to_unicode

from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.system.parser_process import input_file
from soba.system.pdf_text import pdf_text
from soba.tools.files.pages import MAX_LINE_CHARACTERS, break_long_lines
from soba.tools.web_fetch.download import Download
from soba.tools.web_fetch.markdown import html_to_markdown

_MAX_ERROR_CHARACTERS = 2000


class Document(Struct, frozen=True):
    """The text at a URL, ready to be cut into pages."""

    heading: str
    """The line above each page, which says where the text is from."""
    text: bytes
    """In UTF-8."""


async def to_document(download: Download, permissions: Permissions, secrets: Secrets) -> Document:
    """Convert a download. Raises ToolError if that fails, or if its status is not a success."""
    if not httpx2.codes.is_success(download.status):
        raise ToolError(await _describe_failure(download, permissions, secrets))
    text = await _text(download, permissions)
    return await asyncio.to_thread(_prepare, download, text, secrets)


async def _text(download: Download, permissions: Permissions) -> str:
    if download.format == "pdf":
        async with input_file(download.body) as file:
            start = permissions.command_view.start_reader
            return break_long_lines(await pdf_text(file, download.url.shown, start, "web_fetch"))
    # This decodes as browsers do: by a byte order mark, the header, or a `<meta>` tag.
    content_type = download.headers.get("content-type")
    _, text = await asyncio.to_thread(html_to_unicode, content_type, download.body)
    if download.format == "text":
        return text
    return await html_to_markdown(text, download.url, permissions)


def _prepare(download: Download, text: str, secrets: Secrets) -> Document:
    # Keys are masked first, as one that a line break has split would not be recognized.
    text = secrets.scrub(text)
    broken = break_long_lines(text)
    heading = f"From {download.url.shown}"
    if len(broken) > len(text):
        heading += f", with lines of over {MAX_LINE_CHARACTERS} characters broken"
    if not text.strip():
        is_html = download.format == "html" and download.body.strip()
        broken = "[It has no text. It may need JavaScript.]" if is_html else "[It is empty.]"
    return Document(f"[{heading}]", broken.encode(errors="replace"))


async def _describe_failure(download: Download, permissions: Permissions, secrets: Secrets) -> str:
    """Name an error status, and add the start of the body, which often has the reason."""
    status = f"{download.status} {httpx2.codes.get_reason_phrase(download.status)}".strip()
    message = f"{download.url.shown} answered HTTP {status}."
    if delay := download.headers.get("retry-after"):
        message += f" Retry-After: {one_line(delay, 40)}."
    try:
        text = secrets.scrub(await _text(download, permissions)).strip()
    except ToolError:
        return message
    if len(text) > _MAX_ERROR_CHARACTERS:
        text = f"{text[:_MAX_ERROR_CHARACTERS]}…"
    # The status comes last, as front ends show the end of an error.
    return f"[From {download.url.shown}]\n{text}\n\n{message}" if text else message
