"""What the live area shows above the input, and how text is fitted into it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.utils import get_cwidth

from soba.core.messages import PlanStep
from soba.core.text import strip_control_characters
from soba.tui.language import _

MARKS = {"pending": ("○", "muted"), "active": ("◉", "accent"), "done": ("✓", "good")}

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TEXT_ROWS = 4
_PLAN_ROWS = 4

Row = StyleAndTextTuples


def clip(text: str, width: int) -> str:
    """One row of at most `width` cells."""
    rows = wrap(" ".join(text[: 4 * width].split("\n")), max(2, width))
    return rows[0] if len(rows) == 1 else wrap(rows[0], max(1, width - 1))[0] + "…"


def wrap(text: str, width: int) -> list[str]:
    rows = []
    for line in strip_control_characters(text).expandtabs(4).split("\n"):
        start = used = 0
        for index, character in enumerate(line):
            if (used := used + get_cwidth(character)) > width:
                rows.append(line[start:index])
                start, used = index, get_cwidth(character)
        rows.append(line[start:])
    return rows


def pad(text: str, width: int) -> str:
    text = clip(text, width)
    return text + " " * (width - get_cwidth(text))


@dataclass
class Live:
    began: float | None = None
    """When the work that is under way began."""
    activity: str = ""
    text: Callable[[], str] = str
    """The unfinished line of a stream, or the end of a tool's output."""
    muted: bool = False
    plan: Sequence[PlanStep] = ()
    queued: Sequence[str] = field(default_factory=list)
    hint: str = ""

    def rows(self, width: int, roomy: bool) -> list[Row]:
        rows: list[Row] = []
        if self.began is not None:
            if text := self.text():
                style = "class:muted" * self.muted
                rows += [
                    [(style, row)] for row in wrap(text, width)[-(_TEXT_ROWS if roomy else 1) :]
                ]
            seconds = time.monotonic() - self.began
            tail = _(" {seconds} s · Esc cancels", seconds=int(seconds))
            spinner = _SPINNER[int(seconds * 10) % len(_SPINNER)]
            activity = clip(self.activity, width - get_cwidth(tail) - 2)
            rows.append([("class:accent", f"{spinner} "), ("", activity), ("class:muted", tail)])
            for step in [step for step in self.plan if step.status != "done"][: _PLAN_ROWS * roomy]:
                mark, style = MARKS[step.status]
                rows.append([(f"class:{style}", clip(f"  {mark} {step.text}", width))])
        for text in list(self.queued)[-2:]:
            rows.append([("class:muted", clip(_("Next: {text}", text=text), width))])
        if self.hint:
            rows.append([("class:warning", clip(self.hint, width))])
        return rows
