"""Printing Markdown as it streams: each line once, as soon as it is complete."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import box
from rich.table import Table
from rich.text import Text

from soba.core.text import strip_control_characters
from soba.tui.highlighting import SyntaxHighlighter
from soba.tui.scrollback import hanging_indent, plain_text
from soba.tui.terminal import Terminal
from soba.tui.themes import THEMES

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+#.-]*)[^`]*")
_HEADING = re.compile(r" {0,3}#{1,6}\s+(.*)")
_CLOSING_MARKS = re.compile(r"\s#+\s*$")
_ITEM = re.compile(r"(\s{0,24})([-*+]|\d{1,4}[.)])\s+(.*)")
_QUOTE = re.compile(r" *>(?![>=]) ?")
_RULE = re.compile(r"\s*([-*_])(\s*\1){2,}\s*")
_TABLE_RULE = re.compile(r"[\s|:-]*-[\s|:-]*")
_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}

_MAX_STYLED_CHARACTERS = 5000
_MAX_TABLE_ROWS = 200

_parser = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")


def render_inline(source: str) -> Text:
    """Style one line's inline Markdown: emphasis, code spans, links and images."""
    if len(source) > _MAX_STYLED_CHARACTERS:
        return plain_text(source)
    text, styles, address = Text(tab_size=4), list[str](), ""
    tokens = _parser.parseInline(source)[0].children or []
    _undo_emphasis_in_code(tokens)
    for token in tokens:
        kind, _, edge = token.type.rpartition("_")
        if edge == "open":
            styles.append(_INLINE_STYLES.get(kind, ""))
            address = str(token.attrs.get("href", address))
        elif edge == "close":
            styles.pop()
            # A link's address is never hidden.
            if kind == "link" and not text.plain.endswith(address):
                text.append(f" ({strip_control_characters(address)})", "muted")
        elif token.type == "image":
            text.append(strip_control_characters(token.content), " ".join(styles))
            text.append(f" ({strip_control_characters(str(token.attrs['src']))})", "muted")
        else:
            # An entity such as &#27; is a control character only once it is parsed.
            style = "code" if token.type == "code_inline" else " ".join(styles)
            text.append(strip_control_characters(token.content), style)
    return text


def _undo_emphasis_in_code(tokens: list[Token]) -> None:
    """Turn back into text the emphasis that is really code: `a*b*c`, `__init__`, `src/**/*.py`."""
    opened = []
    for index, token in enumerate(tokens):
        if token.type in ("em_open", "strong_open"):
            opened.append(index)
        elif token.type in ("em_close", "strong_close"):
            first = opened.pop()
            before = "".join(t.content for t in tokens[max(0, first - 3) : first])
            after = "".join(t.content for t in tokens[index + 1 : index + 4])
            within = "".join(t.content for t in tokens[first:index])
            if (
                re.fullmatch(r"[\w/)\]]", before[-1:], re.ASCII)
                or re.match(r"[./]?\w", after, re.ASCII)
                or (token.markup == "__" and within.isidentifier())
            ):
                for edge in (tokens[first], token):
                    edge.type, edge.content = "text", edge.markup


def _strip_quote_marks(line: str, max_depth: int = 8) -> tuple[int, str]:
    """Return how many `>` start `line`, up to `max_depth`, and the text after them."""
    depth = 0
    while depth < max_depth and (quote := _QUOTE.match(line)):
        depth, line = depth + 1, line[quote.end() :]
    return depth, line


def _indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))


def _may_be_table_row(line: str) -> bool:
    others = (_FENCE, _HEADING, _ITEM, _QUOTE)
    return "|" in line and not any(other.match(line[:200]) for other in others)


def _cells(row: str) -> list[Text]:
    cells = re.split(r"(?<!\\)\|", row.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [render_inline(cell.strip().replace("\\|", "|")) for cell in cells]


class MarkdownStream:
    """Prints one Markdown text to the terminal as its pieces arrive.

    A `style`, such as the one for reasoning, applies to all the text and turns off highlighting.
    """

    def __init__(self, terminal: Terminal, style: str = "") -> None:
        self._terminal = terminal
        self._style = style
        self._partial: list[str] = []
        self._fence = ""
        self._highlighter: SyntaxHighlighter | None = None
        self._quote_depth = 0
        """How many block quotes the current line is inside."""
        self._margins: list[int] = []
        """The column at which the text of each open list item starts."""
        self._table: list[str] = []
        self._has_output = False

    @property
    def unfinished(self) -> str:
        """The end of the text that is not printed yet: a partial line, or an open table."""
        return "\n".join([*self._table[-3:], "".join(self._partial[-400:])[-1500:]]).strip("\n")

    def feed(self, text: str) -> None:
        """Take the next piece of text, and print the lines that it completes."""
        *whole, rest = text.split("\n")
        for line in whole:
            self._handle_line(strip_control_characters("".join([*self._partial, line])))
            self._partial = []
        self._partial.append(rest)

    def close(self) -> None:
        """Print whatever is still held back, and end with a blank line."""
        if any(self._partial):
            self.feed("\n")
        self._end_table()
        if self._has_output:
            self._terminal.blank_line()

    def _handle_line(self, line: str) -> None:
        if not self._has_output and line.strip():
            self._has_output = True
            self._terminal.blank_line()
        if not (self._fence and self._handle_fenced_line(line)):
            self._handle_block_line(line)

    def _handle_fenced_line(self, line: str) -> bool:
        """Handle a line inside a code fence. Returns False if the quote around the fence ended."""
        depth, line = _strip_quote_marks(line, self._quote_depth)
        mark = line.strip()
        closes = mark.startswith(self._fence) and not mark.strip(self._fence[0])
        if depth < self._quote_depth or (closes and not self._is_indented(line)):
            self._fence, self._highlighter = "", None
        else:
            self._print_code_line(line)
        return depth == self._quote_depth

    def _is_indented(self, line: str) -> bool:
        indent = _indent(line)
        return indent >= 4 + max((m for m in self._margins if m <= indent), default=0)

    def _handle_block_line(self, line: str) -> None:
        indented = self._is_indented(line)
        if len(self._table) == 1 and not _TABLE_RULE.fullmatch(line[:2000]):
            self._end_table()
        if not indented and _may_be_table_row(line) and len(self._table) < _MAX_TABLE_ROWS:
            self._table.append(line)
            self._quote_depth = 0
            return
        self._end_table()
        self._quote_depth, line = (0, line) if indented else _strip_quote_marks(line)
        if not line.strip():
            if self._has_output:
                self._terminal.blank_line()
            return
        if self._is_indented(line):
            self._print_code_line(line)
            return
        self._margins = [margin for margin in self._margins if margin <= _indent(line)]
        if item := _ITEM.fullmatch(line):
            self._margins.append(len(line[: item.start(3)].expandtabs(4)))
        if fence := _FENCE.fullmatch((item[3] if item else line)[:200]):
            if item:
                self._print_prose(line[: item.start(3)])
            self._fence = fence[1]
            if not self._style:
                self._highlighter = SyntaxHighlighter(fence[2], THEMES[self._terminal.theme].syntax)
        else:
            self._print_prose(line)

    def _print_prose(self, line: str) -> None:
        marker, style = "", self._style
        if _RULE.fullmatch(line[:200]):
            line, style = "─" * min(40, self._terminal.width - 1), "muted"
        elif heading := _HEADING.fullmatch(line):
            title = _CLOSING_MARKS.sub("", heading[1]).strip("* ")
            line, style = f"**{title}**", style or "accent"
        elif item := _ITEM.fullmatch(line):
            marker, line = f"{item[1]}{'•' if item[2] in '-*+' else item[2]} ", item[3]
        else:
            marker = " " * min(8, len(line) - len(line.lstrip()))
        if self._quote_depth:
            marker, style = "│ " * self._quote_depth + marker, "muted"
        text = render_inline(line.strip())
        if style:
            text.stylize(style)
        self._terminal.print(hanging_indent(plain_text(marker, "muted"), text) if marker else text)

    def _print_code_line(self, line: str) -> None:
        text = (
            self._highlighter.highlight_line(line)
            if self._highlighter
            else plain_text(line, self._style)
        )
        margin = Text("│ " * self._quote_depth + "  ", tab_size=4)
        margin.stylize("muted", 0, 2 * self._quote_depth)
        self._terminal.print(margin + text, wrap=False)

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        if len(lines) < 2:
            for line in lines:
                self._print_prose(line)
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="muted")
        heading, *rows = map(_cells, (lines[0], *lines[2:]))
        for cell in heading:
            table.add_column(cell, overflow="fold")
        for row in rows:
            table.add_row(*row, style=self._style)
        self._terminal.print(table)
