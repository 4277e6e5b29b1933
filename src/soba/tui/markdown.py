"""Markdown that is printed as it streams: each line once, as soon as it is whole."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import box
from rich.table import Table
from rich.text import Text

from soba.core.text import strip_control_characters
from soba.tui.highlighting import Highlighter
from soba.tui.terminal import Terminal
from soba.tui.themes import THEMES
from soba.tui.writing import hanging, plain

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+#.-]*)[^`]*")
_HEADING = re.compile(r" {0,3}#{1,6}\s+(.*)")
_CLOSING_MARKS = re.compile(r"\s#+\s*$")
_ITEM = re.compile(r"(\s{0,24})([-*+]|\d{1,4}[.)])\s+(.*)")
_QUOTE = re.compile(r" *>(?![>=]) ?")
_RULE = re.compile(r"\s*([-*_])(\s*\1){2,}\s*")
_TABLE_RULE = re.compile(r"[\s|:-]*-[\s|:-]*")
_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}

_LONGEST_STYLED = 5000
_MOST_TABLE_ROWS = 200

_parser = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")


def inline(source: str) -> Text:
    if len(source) > _LONGEST_STYLED:
        return plain(source)
    text, styles, address = Text(tab_size=4), list[str](), ""
    tokens = _parser.parseInline(source)[0].children or []
    _keep_code(tokens)
    for token in tokens:
        kind, _, edge = token.type.rpartition("_")
        if edge == "open":
            styles.append(_INLINE_STYLES.get(kind, ""))
            address = str(token.attrs.get("href", address))
        elif edge == "close":
            styles.pop()
            if kind == "link" and not text.plain.endswith(
                address
            ):  # where it leads is never hidden
                text.append(f" ({strip_control_characters(address)})", "muted")
        elif token.type == "image":
            text.append(strip_control_characters(token.content), " ".join(styles))
            text.append(f" ({strip_control_characters(str(token.attrs['src']))})", "muted")
        else:
            # An entity such as &#27; is a control character only once it is parsed.
            style = "code" if token.type == "code_inline" else " ".join(styles)
            text.append(strip_control_characters(token.content), style)
    return text


def _keep_code(tokens: list[Token]) -> None:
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


def _unquoted(line: str, most: int = 8) -> tuple[int, str]:
    """How many `>` start `line`, up to `most`, and what follows them."""
    depth = 0
    while depth < most and (quote := _QUOTE.match(line)):
        depth, line = depth + 1, line[quote.end() :]
    return depth, line


def _indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))


def _may_be_row(line: str) -> bool:
    others = (_FENCE, _HEADING, _ITEM, _QUOTE)
    return "|" in line and not any(other.match(line[:200]) for other in others)


def _cells(row: str) -> list[Text]:
    cells = re.split(r"(?<!\\)\|", row.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [inline(cell.strip().replace("\\|", "|")) for cell in cells]


class Stream:
    """With a `style`, as for reasoning, all of the text is in it."""

    def __init__(self, terminal: Terminal, style: str = "") -> None:
        self._terminal = terminal
        self._style = style
        self._partial: list[str] = []
        self._fence = ""
        self._highlighter: Highlighter | None = None
        self._quotes = 0
        """How deep in quotations the line is."""
        self._margins: list[int] = []
        """The column at which the text of each open list item starts."""
        self._table: list[str] = []
        self._begun = False

    @property
    def unfinished(self) -> str:
        """The end of what is not printed yet."""
        return "\n".join([*self._table[-3:], "".join(self._partial[-400:])[-1500:]]).strip("\n")

    def feed(self, text: str) -> None:
        *whole, rest = text.split("\n")
        for line in whole:
            self._line(strip_control_characters("".join([*self._partial, line])))
            self._partial = []
        self._partial.append(rest)

    def close(self) -> None:
        if any(self._partial):
            self.feed("\n")
        self._end_table()
        if self._begun:
            self._terminal.gap()

    def _line(self, line: str) -> None:
        if not self._begun and line.strip():
            self._begun = True
            self._terminal.gap()
        if not (self._fence and self._fenced(line)):
            self._block(line)

    def _fenced(self, line: str) -> bool:
        """Take a line of the open fence, unless the quotation that holds the fence has ended."""
        depth, line = _unquoted(line, self._quotes)
        mark = line.strip()
        closes = mark.startswith(self._fence) and not mark.strip(self._fence[0])
        if depth < self._quotes or (closes and not self._is_indented(line)):
            self._fence, self._highlighter = "", None
        else:
            self._code_line(line)
        return depth == self._quotes

    def _is_indented(self, line: str) -> bool:
        indent = _indent(line)
        return indent >= 4 + max((m for m in self._margins if m <= indent), default=0)

    def _block(self, line: str) -> None:
        indented = self._is_indented(line)
        if len(self._table) == 1 and not _TABLE_RULE.fullmatch(line[:2000]):
            self._end_table()
        if not indented and _may_be_row(line) and len(self._table) < _MOST_TABLE_ROWS:
            self._table.append(line)
            self._quotes = 0
            return
        self._end_table()
        self._quotes, line = (0, line) if indented else _unquoted(line)
        if not line.strip():
            if self._begun:
                self._terminal.gap()
            return
        if self._is_indented(line):
            self._code_line(line)
            return
        self._margins = [margin for margin in self._margins if margin <= _indent(line)]
        if item := _ITEM.fullmatch(line):
            self._margins.append(len(line[: item.start(3)].expandtabs(4)))
        if fence := _FENCE.fullmatch((item[3] if item else line)[:200]):
            if item:
                self._prose(line[: item.start(3)])
            self._fence = fence[1]
            if not self._style:
                self._highlighter = Highlighter(fence[2], THEMES[self._terminal.theme].syntax)
        else:
            self._prose(line)

    def _prose(self, line: str) -> None:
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
        if self._quotes:
            marker, style = "│ " * self._quotes + marker, "muted"
        text = inline(line.strip())
        if style:
            text.stylize(style)
        self._terminal.print(hanging(plain(marker, "muted"), text) if marker else text)

    def _code_line(self, line: str) -> None:
        text = self._highlighter.line(line) if self._highlighter else plain(line, self._style)
        margin = Text("│ " * self._quotes + "  ", tab_size=4)
        margin.stylize("muted", 0, 2 * self._quotes)
        self._terminal.print(margin + text, wrap=False)

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        if len(lines) < 2:
            for line in lines:
                self._prose(line)
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="muted")
        heading, *rows = map(_cells, (lines[0], *lines[2:]))
        for cell in heading:
            table.add_column(cell, overflow="fold")
        for row in rows:
            table.add_row(*row, style=self._style)
        self._terminal.print(table)
