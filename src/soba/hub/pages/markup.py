"""Turns a model's Markdown, and diffs, into HTML that can run nothing and fetch nothing."""

import re
from itertools import groupby

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markupsafe import Markup, escape

from soba.core.text import escape_control_characters, strip_control_characters

_LINK_SCHEMES = ("https://", "http://", "mailto:")
_DIFF_LINE_CLASSES = {"+": "added", "-": "removed", "@": "location"}
_MAX_TABLE_CELLS = 20_000


def render_markdown(text: str) -> Markup:
    """Render Markdown. HTML in it stays text, and an image becomes a link."""
    text = strip_control_characters(text)
    parser = _markdown if _most_table_cells(text) <= _MAX_TABLE_CELLS else _without_tables
    # Stripped again, as an entity such as `&#x202E;` has become its character.
    return Markup(strip_control_characters(parser.render(text)))


def render_inline_code(text: str) -> Markup:
    """Render a sentence in which only backticks have a meaning."""
    escaped = str(escape(strip_control_characters(text)))
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escaped))


def render_diff(diff: str) -> Markup:
    """Colour the lines of a unified diff, and spell out its invisible characters."""
    lines = escape_control_characters(diff.replace("\r\n", "\n")).splitlines(keepends=True)
    return Markup().join(
        Markup('<span class="{}">{}</span>').format(name, "".join(alike))
        for name, alike in groupby(lines, lambda line: _DIFF_LINE_CLASSES.get(line[0], "context"))
    )


def _most_table_cells(text: str) -> int:
    """Bound the cells of a text's tables. Short rows are padded, so a text can ask for millions."""
    blocks = (block.split("\n") for block in text.split("\n\n"))
    return sum(len(lines) * max(line.count("|") for line in lines) for lines in blocks)


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Refuse a relative link too, which names a file on the machine and not a page here."""
        return url.lower().startswith(_LINK_SCHEMES)


def _fit_to_page(state: StateCore) -> None:
    for token in state.tokens:
        if token.type in ("heading_open", "heading_close"):  # below the page's own headings
            token.tag = "h3"
        elif token.type == "table_open":  # it may scroll, which a keyboard must be able to do
            token.attrSet("tabindex", "0")
        elif style := token.attrs.pop("style", None):  # the pages allow no inline style
            token.attrSet("class", str(style).replace("text-align:", "align-"))
        for link in (child for child in token.children or () if child.type == "link_open"):
            link.attrs |= {"title": link.attrs["href"], "rel": "nofollow", "target": "_blank"}


def _highlight(code: str, language: str, attributes: str) -> str:
    # A plain string, or the tags that the renderer joins to it would be escaped.
    return str(render_diff(code)) if language == "diff" else ""


def _build_parser(*extensions: str) -> MarkdownIt:
    parser = _Markdown("commonmark", {"html": False, "breaks": True, "highlight": _highlight})
    parser.enable(extensions)
    # A link's definition can be used any number of times, so a short text could become a huge page.
    parser.disable(["image", "reference"])
    parser.core.ruler.push("fit_to_page", _fit_to_page)
    return parser


_markdown = _build_parser("strikethrough", "table")
_without_tables = _build_parser("strikethrough")
