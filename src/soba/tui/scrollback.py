"""Printing messages, diffs and tables to the scrollback. Text is never treated as markup."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from soba.core.command_text import as_typed
from soba.core.text import strip_control_characters
from soba.tui.terminal import Terminal

_DIFF_STYLES = {"+": "good", "-": "bad", "@": "muted"}


def plain_text(text: str, style: str = "") -> Text:
    """Make rich text in one style, without control characters."""
    return Text(strip_control_characters(text), style, tab_size=4)


def hanging_indent(marker: Text, body: Text) -> Table:
    """Lay out `body` beside `marker`, with its later rows indented to match."""
    grid = Table.grid()
    grid.add_column(width=marker.cell_len, no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(marker, body)
    return grid


class ScrollbackWriter:
    """Prints the interface's kinds of finished line to the terminal's scrollback."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal

    def print_text(self, text: str, style: str = "muted", marker: str = "") -> None:
        """Print wrapped text in one style, after `marker` if there is one."""
        body = plain_text(text, style)
        self.terminal.print(hanging_indent(plain_text(marker, style), body) if marker else body)

    def print_warning(self, text: str) -> None:
        """Print `text` in the warning colour, after a `!`."""
        self.print_text(text, "warning", "! ")

    def print_error(self, text: str) -> None:
        """Print `text` in the error colour, after a cross."""
        self.print_text(text, "bad", "✗ ")

    def print_user_text(self, text: str, max_lines: int = 20) -> None:
        """Echo what the user entered, without its middle if it has over `max_lines` lines."""
        lines = as_typed(text).strip("\n").split("\n")
        if len(lines) > max_lines:
            lines[max_lines - 4 : -3] = [f"… (+{len(lines) - max_lines + 1})"]
        self.terminal.blank_line()
        body = plain_text("\n".join(line[:4000] for line in lines), "bold")
        self.terminal.print(hanging_indent(plain_text("› ", "accent"), body))
        self.terminal.blank_line()

    def print_clipped(self, lines: Iterable[tuple[str, str]], indent: int = 2) -> None:
        """Print each pair of a line and its style on exactly one row."""
        for text, style in lines:
            row = plain_text(" " * indent + text[:1000], style)
            row.expand_tabs()
            row.truncate(self.terminal.width - 1, overflow="ellipsis")
            self.terminal.print(row, wrap=False)

    def print_diff(self, lines: Iterable[str], indent: int = 2) -> None:
        """Print the lines of a unified diff in colour, and uncut however long they are."""
        styled = [plain_text(" " * indent + line, diff_style(line)) for line in lines]
        if styled:
            self.terminal.print(Text("\n", tab_size=4).join(styled), wrap=False)

    def print_pairs(self, rows: Sequence[tuple[str, str]]) -> None:
        """Print names and their values in two columns."""
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="accent", overflow="fold")
        grid.add_column(overflow="fold")
        for row in rows:
            grid.add_row(*map(plain_text, row))
        self.terminal.print(grid)


def diff_style(line: str) -> str:
    """Return the style for one line of a unified diff."""
    heading = line.startswith(("--- ", "+++ ", "diff "))
    return "bold" if heading else _DIFF_STYLES.get(line[:1], "")
