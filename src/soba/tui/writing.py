"""The kinds of line that go into the scrollback. Whatever text they are given stays text."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from soba.core.text import strip_control_characters
from soba.tui.terminal import Terminal

_DIFF_STYLES = {"+": "good", "-": "bad", "@": "muted"}


def plain(text: str, style: str = "") -> Text:
    return Text(strip_control_characters(text), style, tab_size=4)


def hanging(marker: Text, body: Text) -> Table:
    """`body` beside `marker`, with its later rows indented to match."""
    grid = Table.grid()
    grid.add_column(width=marker.cell_len, no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(marker, body)
    return grid


class Writer:
    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal

    def say(self, text: str, style: str = "muted", marker: str = "") -> None:
        body = plain(text, style)
        self.terminal.print(hanging(plain(marker, style), body) if marker else body)

    def warn(self, text: str) -> None:
        self.say(text, "warning", "! ")

    def fail(self, text: str) -> None:
        self.say(text, "bad", "✗ ")

    def user(self, text: str, most_lines: int = 20) -> None:
        lines = text.strip("\n").split("\n")
        if len(lines) > most_lines:
            lines[most_lines - 4 : -3] = [f"… (+{len(lines) - most_lines + 1})"]
        self.terminal.gap()
        body = plain("\n".join(line[:4000] for line in lines), "bold")
        self.terminal.print(hanging(plain("› ", "accent"), body))
        self.terminal.gap()

    def clipped(self, lines: Iterable[tuple[str, str]], indent: int = 2) -> None:
        """Each line, given with its style, on exactly one row."""
        for text, style in lines:
            row = plain(" " * indent + text[:1000], style)
            row.expand_tabs()
            row.truncate(self.terminal.width - 1, overflow="ellipsis")
            self.terminal.print(row, wrap=False)

    def diff(self, lines: Iterable[str], indent: int = 2) -> None:
        """Whole lines, however long."""
        styled = [plain(" " * indent + line, diff_style(line)) for line in lines]
        if styled:
            self.terminal.print(Text("\n", tab_size=4).join(styled), wrap=False)

    def pairs(self, rows: Sequence[tuple[str, str]]) -> None:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="accent", overflow="fold")
        grid.add_column(overflow="fold")
        for row in rows:
            grid.add_row(*map(plain, row))
        self.terminal.print(grid)


def diff_style(line: str) -> str:
    heading = line.startswith(("--- ", "+++ ", "diff "))
    return "bold" if heading else _DIFF_STYLES.get(line[:1], "")
