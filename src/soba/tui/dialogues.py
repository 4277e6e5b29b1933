"""The things that take the keyboard for a moment: a list to pick from, and a question."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from prompt_toolkit.utils import get_cwidth

from soba.tui.answers import letter
from soba.tui.language import _
from soba.tui.live import Row, clip, pad, wrap

_UNSEEN_SECONDS = 0.5


class Choice(Struct, frozen=True):
    value: Any
    label: str
    details: Sequence[str] = ()


class Dialogue:
    """`answer` gets None if the user backs out. It has a line of input, after its `prompt`."""

    prompt = ""

    def __init__(self) -> None:
        self.answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def settle(self, value: Any) -> None:
        if not self.answer.done():
            self.answer.set_result(value)

    def rows(self, width: int, height: int) -> list[Row]:
        return []

    def typed(self, text: str) -> None:
        """The line of input has changed."""

    def move(self, step: int) -> None:
        """An arrow or a page key was pressed."""

    def accept(self, text: str) -> None:
        """Enter was pressed."""


class Line(Dialogue):
    def __init__(self, prompt: str) -> None:
        super().__init__()
        self.prompt = prompt

    def accept(self, text: str) -> None:
        self.settle(text.strip())


class Question(Dialogue):
    """Its answer is a whole line: the letter of the option that it names, or else the line.

    It can appear while the user types, so no single key answers, and nor does an early line.
    """

    def __init__(self, title: str, options: dict[str, str]) -> None:
        super().__init__()
        self.prompt = _("A letter, then Enter: ")
        self._title, self._options = title, options
        self._shown: float | None = None

    def rows(self, width: int, height: int) -> list[Row]:
        self._shown = self._shown or time.monotonic()
        rows: list[Row] = [[("bold", row)] for row in wrap(self._title, width)[:3]]
        for key, text in self._options.items():
            rows.append([("class:accent bold", f"  {key}  "), ("", clip(text, width - 5))])
        return rows

    def accept(self, text: str) -> None:
        seen = self._shown is not None and time.monotonic() - self._shown >= _UNSEEN_SECONDS
        if seen and (text := text.strip()):
            labels = {label.casefold(): key for key, label in self._options.items()}
            self.settle(letter(text) or labels.get(text.casefold(), text))


class Picker(Dialogue):
    """A list that narrows as the user types. It can be refilled while it is open."""

    def __init__(
        self,
        title: str,
        choices: Sequence[Choice],
        heading: Sequence[str] = (),
        current: Any = None,
    ) -> None:
        super().__init__()
        self.prompt = f"{title}: "
        self.note = ""
        self._heading = heading
        self._current = self._selected = current
        self._words: list[str] = []
        self.fill(choices)

    def fill(self, choices: Sequence[Choice]) -> None:
        self._choices = choices
        self._matches = [
            c for c in choices if all(w in f"{c.label} {c.value}".casefold() for w in self._words)
        ]
        columns = zip(self._heading[1:], *(choice.details for choice in choices), strict=False)
        self._widths = [min(24, max(map(get_cwidth, column))) for column in columns]

    def typed(self, text: str) -> None:
        self._words = text.casefold().split()
        self._selected = None if text else self._current
        self.fill(self._choices)

    def move(self, step: int) -> None:
        if self._matches:
            index = max(0, min(len(self._matches) - 1, self._index + step))
            self._selected = self._matches[index].value

    def accept(self, text: str) -> None:
        if self._matches:
            self.settle(self._matches[self._index].value)

    def rows(self, width: int, height: int) -> list[Row]:
        count, index = max(1, min(10, height - 8)), self._index
        first = max(0, min(index - count // 2, len(self._matches) - count))
        rows: list[Row] = []
        if self._heading:
            rows.append([("class:muted", self._line("   ", self._heading, width))])
        for position, choice in enumerate(self._matches[first : first + count], first):
            marks = " ›"[position == index] + " *"[choice.value == self._current] + " "
            line = self._line(marks, [choice.label, *choice.details], width)
            rows.append([("class:accent bold" if position == index else "", line)])
        place = f"{index + 1}/{len(self._matches)}" if self._matches else _("Nothing matches")
        footer = " · ".join(filter(None, [place, _("Enter picks, Esc closes"), self.note]))
        return [*rows, [("class:muted", clip(f"   {footer}", width))]]

    @property
    def _index(self) -> int:
        return next((n for n, c in enumerate(self._matches) if c.value == self._selected), 0)

    def _line(self, marks: str, cells: Sequence[str], width: int) -> str:
        room = max(24, min(60, width - 3 - sum(size + 2 for size in self._widths)))
        sized = zip(cells, [room, *self._widths], strict=False)
        return clip((marks + "  ".join(pad(cell, size) for cell, size in sized)).rstrip(), width)
