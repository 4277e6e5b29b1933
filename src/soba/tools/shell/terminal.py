"""Working out the text that a terminal would end up showing for a stream of output.

Emulators such as pyte keep a grid of cells, so they wrap long lines, expand tabs and take
microseconds for each character. Here a row is a string of any length, and a column is a character.
"""

import re
from collections.abc import Callable

_SCREEN_ROWS = 200
_MAX_SCREEN_CHARACTERS = 1 << 18
_MAX_ROW_CHARACTERS = 1 << 14
_MAX_COLUMN = 500
"""How far the cursor can be moved along a row that is shorter than this."""

_SILENT_CONTROLS = "\a\x0e\x0f"
_STRING_SEQUENCE = r"[\]PX^_][^\a\x1b\n]*"
"""A title, a link or an image. A newline ends it, so that a stray start hides one line at most."""
_CURSOR_SEQUENCE = r"\[[0-9;]{0,16}[A-HJKPX`dfsu]|[78Mc]"
_INVISIBLE_SEQUENCE = re.compile(
    rf"\x1b(?!{_CURSOR_SEQUENCE})"
    rf"(?:\[[0-?]{{0,256}}[ -/]{{0,4}}[@-~]|{_STRING_SEQUENCE}|[ -/]{{0,4}}[0-~])?"
)
_UNFINISHED_SEQUENCE = re.compile(
    rf"\x1b(?:({_STRING_SEQUENCE})|(?:\[[0-?]{{0,256}})?[ -/]{{0,4}})"
)
_CURSOR_CONTROL = re.compile(rf"(\r(?!\n)|\x08|\x1b(?:{_CURSOR_SEQUENCE}))")


class Terminal:
    """A screen that takes output in pieces, and passes on the text that can no longer change."""

    def __init__(self, sink: Callable[[str], None], mask: Callable[[str], str]) -> None:
        """`mask` is applied before an edit cuts a key, whose parts may not be recognised."""
        self._sink = sink
        self._mask = mask
        self._rows = [""]
        """A row that was ended by CRLF keeps its CR."""
        self._row = self._column = 0
        self._saved_cursor = (0, 0)
        self._starts_at_home = False
        """Whether the first row is the one that the program takes for the top of the screen."""
        self._first_row_is_cut = False
        self._unfinished = ""
        self._scrolled: list[str] = []
        self.has_overwritten = False
        """Whether part of a row has been replaced or erased."""

    def write(self, text: str) -> None:
        """Show more output, which may start or end in the middle of an escape sequence."""
        text, self._unfinished = self._unfinished + text, ""
        if "\x1b" in text:
            text = _INVISIBLE_SEQUENCE.sub("", self._hold_unfinished_sequence(text))
        for control in _SILENT_CONTROLS:
            if control in text:
                text = text.replace(control, "")
        if text.endswith("\r"):  # it may be half of a CRLF
            text, self._unfinished = text[:-1], "\r" + self._unfinished

        if "\x1b" in text or "\b" in text or ("\r" in text and _has_lone_return(text)):
            for index, part in enumerate(_CURSOR_CONTROL.split(text)):
                if index % 2:
                    self._apply_control(part)
                elif part:
                    self._print(part)
        else:
            self._print(text)

        while self._row and sum(map(len, self._rows)) > _MAX_SCREEN_CHARACTERS:
            self._scroll((self._row + 1) // 2)
        if self._scrolled:
            scrolled, self._scrolled = "".join(self._scrolled), []
            self._sink(scrolled)

    def screen(self) -> str:
        """The text that follows what the sink has had. Later output can still change it."""
        end = len(self._rows)
        while end > self._row + 1 and not self._rows[end - 1]:
            end -= 1
        text = "\n".join(self._rows[:end])
        return f"{text}\n" if self._row + 1 < end < len(self._rows) else text.removesuffix("\r")

    def _hold_unfinished_sequence(self, text: str) -> str:
        start = text.rfind("\x1b")
        if not (found := _UNFINISHED_SEQUENCE.fullmatch(text, start)):
            return text
        # A string's content is never shown, and can be megabytes long.
        self._unfinished = text[start : start + 2] if found[1] else text[start:]
        return text[:start]

    def _print(self, text: str) -> None:
        """Print text that has no control characters to act on, other than line ends."""
        rows, start = self._rows, 0
        while (end := text.find("\n", start)) >= 0:
            line, start = text[start:end], end + 1
            self._put(line.removesuffix("\r"))
            if line.endswith("\r") and not rows[self._row].endswith("\r"):
                rows[self._row] += "\r"
            self._row, self._column = self._row + 1, 0
            if self._row == len(rows):
                self._append_rows(text[start:])
                break
        else:
            self._put(text[start:])
        if self._column > _MAX_ROW_CHARACTERS:
            self._cut_row()

    def _append_rows(self, text: str) -> None:
        """Add text below the last row, splitting only the lines that stay on the screen."""
        lines = text.rsplit("\n", _SCREEN_ROWS)
        self._rows += lines
        self._row, self._column = len(self._rows) - 1, len(lines[-1])
        self._scroll(len(self._rows) - _SCREEN_ROWS)

    def _put(self, text: str) -> None:
        if not text:
            return
        row, column = self._rows[self._row].removesuffix("\r"), self._column
        if column >= len(row):
            self._rows[self._row] = row.ljust(column) + text
        else:
            self._replace(column, column + len(text), text)
        self._column += len(text)

    def _replace(self, start: int, end: int | None, text: str) -> None:
        """Replace part of the cursor's row. An `end` of None is the row's end."""
        row = self._rows[self._row].removesuffix("\r")
        if start >= len(row):
            return
        self.has_overwritten = True
        end = len(row) if end is None else end
        if (masked := self._mask(row)) != row:
            parts = (row[:start], row[start:end], row[end:])
            if "".join(map(self._mask, parts)) != masked:
                row, end = masked, len(masked) if end >= len(row) else end
        self._rows[self._row] = row[:start] + text + row[end:]

    def _scroll(self, count: int) -> None:
        """Move the top rows out of the cursor's reach."""
        if count > 0:
            self._scrolled += ("\n".join(self._rows[:count]), "\n")
            del self._rows[:count]
            self._row -= count
            self._saved_cursor = (self._saved_cursor[0] - count, self._saved_cursor[1])
            self._starts_at_home = self._first_row_is_cut = False

    def _cut_row(self) -> None:
        """Move all but the end of a very long row out of the cursor's reach."""
        self._scroll(self._row)
        row, cut = self._rows[0], self._column - _MAX_COLUMN
        self._scrolled.append(row[:cut])
        self._rows[0], self._column = row[cut:], _MAX_COLUMN
        self._starts_at_home, self._first_row_is_cut = False, True

    def _move(self, row: int, column: int) -> None:
        self._row = max(0, min(row, _SCREEN_ROWS - 1))
        self._rows += [""] * (self._row + 1 - len(self._rows))
        self._column = max(0, min(column, max(len(self._rows[self._row]), _MAX_COLUMN)))

    def _apply_control(self, control: str) -> None:
        if control == "\r":
            if self._first_row_is_cut and not self._row:  # its start is gone, so spare its middle
                self._print("\n")
            self._column = 0
        elif control == "\b":
            self._column = max(0, self._column - 1)
        elif control == "\x1bM":
            self._move(self._row - 1, self._column)
        elif control == "\x1bc":
            self._erase_screen(2)
            self._move(0, 0)
        else:
            first, second, *_ = (*control[2:-1].split(";"), "")
            self._apply_sequence(control[-1], int(first or 0), int(second or 0))

    def _apply_sequence(self, final: str, first: int, second: int) -> None:
        """Act on a sequence, given its last character and its two parameters."""
        row, column, count = self._row, self._column, first or 1
        match final:
            case "K":
                self._erase_line(first)
            case "A" | "B":
                self._move(row + (count if final == "B" else -count), column)
            case "C" | "D":
                self._move(row, column + (count if final == "C" else -count))
            case "E" | "F":
                self._move(row + (count if final == "E" else -count), 0)
            case "G" | "`":
                self._move(row, count - 1)
            case "H" | "f" | "d":
                self._start_screen()
                self._move(count - 1, column if final == "d" else second - 1)
            case "J":
                self._erase_screen(first)
            case "P" | "X":
                blanks = min(count, len(self._rows[row]) - column) if final == "X" else 0
                self._replace(column, column + count, " " * blanks)
            case "s" | "7":
                self._saved_cursor = (row, column)
            case "u" | "8":
                self._move(*self._saved_cursor)

    def _erase_line(self, mode: int) -> None:
        if mode == 0:
            self._replace(self._column, None, "")
        elif mode == 1 and self._column + 1 < len(self._rows[self._row]):
            self._replace(0, self._column + 1, " " * (self._column + 1))
        elif mode in (1, 2):
            self._rows[self._row] = ""

    def _erase_screen(self, mode: int) -> None:
        if mode == 0:
            self._erase_line(0)
            del self._rows[self._row + 1 :]
        elif mode == 1 and self._starts_at_home:
            self._rows[: self._row] = [""] * self._row
            self._erase_line(1)
        elif mode == 2:
            self._start_screen()
            self._rows[:] = [""] * (self._row + 1)

    def _start_screen(self) -> None:
        """Give a full-screen program a screen of its own, keeping earlier output as scrollback."""
        if not self._starts_at_home:
            while self._rows and not self._rows[-1]:
                self._rows.pop()
            self._scroll(len(self._rows))
            self._rows.append("")
            self._row = self._column = 0
            self._starts_at_home = True


def _has_lone_return(text: str) -> bool:
    return text.count("\r") != text.count("\r\n")
