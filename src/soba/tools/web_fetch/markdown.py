"""Converting a web page to Markdown."""

from soba.core.errors import ToolError
from soba.policy.permissions import Permissions
from soba.system.parser_process import Parser, input_file, run_parser
from soba.tools.web_fetch.urls import WebUrl

# Its input is the page's URL on one line, and then the HTML.
_CONVERTER = """
import html_to_markdown as library, sys

url, _, html = sys.stdin.buffer.read().decode().partition("\\n")
CLUTTER = ["svg", "a.headerlink", "button[class*=copy]"]
NAVIGATION = ["nav", "[role=navigation]", "[role=search]"]

def convert(excluded):
    # The library's own idea of navigation includes a <header> that holds the page's heading.
    options = library.ConversionOptions(
        base_url=url,
        compact_tables=True,
        exclude_selectors=excluded,
        extract_metadata=False,
        hidden_content="reachable",
        inline_data_media="alt_text_only",
        preprocessing=library.PreprocessingOptions(remove_navigation=False, remove_forms=False),
    )
    return library.convert(html, options)

result = convert(CLUTTER + NAVIGATION)
if not result.content.strip():
    result = convert(CLUTTER)
text = result.content.strip()
if any(warning.kind == library.WarningKind.DEPTH_LIMIT_EXCEEDED for warning in result.warnings):
    text += "\\n\\n[Parts of the page are left out: they are nested too deeply.]"
title = " ".join((library.convert(html[:1 << 16]).metadata.document.title or "").split())
if text and title not in text[:500]:
    text = f"Title: {title}\\n\\n{text}"
sys.stdout.buffer.write(text.strip().encode() + b"\\n")
"""
_PARSER = Parser("HTML", "html_to_markdown", _CONVERTER)


async def html_to_markdown(html: str, url: WebUrl, permissions: Permissions) -> str:
    """Return the page at `url` with absolute links, and without scripts, styles or navigation.

    Raises ToolError if it yields nothing within the parser's limits.
    """
    async with input_file(f"{url}\n{html}".encode(errors="replace")) as file:
        output, cause = await run_parser(_PARSER, file, permissions.command_view.start_reader)
    text = output.decode(errors="ignore")
    if cause and not text:
        raise ToolError(f"Cannot convert {url.shown} to Markdown: {cause}. Use bash (curl).")
    return f"{text}\n[The rest of the page is left out: {cause}.]\n" if cause else text
