"""The rows above the input that are redrawn while work is under way."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prompt_toolkit.utils import get_cwidth

from soba.core.command_text import as_typed
from soba.core.messages import PlanStep
from soba.core.text import apply_carriage_returns
from soba.tui.language import _
from soba.tui.text_fitting import Row, clip, wrap

PLAN_MARKS = {"pending": ("○", "muted"), "active": ("◉", "accent"), "done": ("✓", "good")}

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MAX_TEXT_ROWS = 4
_MAX_PLAN_ROWS = 4
_MAX_CALLS = 4
_MAX_SUBAGENTS = 10
_MAX_SHOWN_CHARACTERS = 1500


@dataclass
class LiveCall:
    """A tool call that is under way, and what it has printed so far."""

    header: str
    output: str = ""
    progress: str = ""
    """For a sub-agent, what it is doing. It shares the header's row."""

    def header_row(self, width: int) -> Row:
        """Render the header. A sub-agent's leaves at least half of the row to its progress."""
        if not self.progress:
            return [("", clip(self.header, width))]
        header = clip(self.header, max(width // 2, width - get_cwidth(self.progress) - 2))
        return [
            ("", header),
            ("class:muted", clip(f"  {self.progress}", width - get_cwidth(header))),
        ]

    def last_rows(self, width: int, count: int) -> list[Row]:
        """Render the end of the output, indented, on at most `count` rows."""
        text = apply_carriage_returns(self.output[-_MAX_SHOWN_CHARACTERS:]).strip("\n")
        rows = wrap(text, max(2, width - 2))[-count:] if text and count else []
        return [[("class:muted", f"  {row}")] for row in rows]


@dataclass
class LiveArea:
    """What is shown above the input: streaming text, a spinner, the plan, queued text, a hint."""

    started_at: float | None = None
    """The monotonic time at which the current work began. None when idle."""
    activity: str = ""
    """What is being done, apart from `calls`."""
    calls: dict[str, LiveCall] = field(default_factory=dict)
    text: Callable[[], str] = str
    """Returns the unfinished line of a stream."""
    muted: bool = False
    plan: Sequence[PlanStep] = ()
    queued: Sequence[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    """The messages that were sent during work that is not a run, such as a compaction."""
    follow_ups: list[str] = field(default_factory=list)
    """What the user has queued for after the run, as typed."""
    hint: str = ""

    def rows(self, width: int, tall: bool) -> list[Row]:
        """Render the rows. Unless the terminal is `tall`, omit the plan and show less text."""
        rows: list[Row] = []
        if self.started_at is not None:
            if text := self.text():
                style = "class:muted" if self.muted else ""
                rows += [
                    [(style, row)] for row in wrap(text, width)[-(_MAX_TEXT_ROWS if tall else 1) :]
                ]
            rows += self._work_rows(time.monotonic() - self.started_at, width, tall)
            remaining = [step for step in self.plan if step.status != "done"] if tall else []
            for step in remaining[:_MAX_PLAN_ROWS]:
                mark, style = PLAN_MARKS[step.status]
                rows.append([(f"class:{style}", clip(f"  {mark} {step.text}", width))])
        for text in [*self.queued, *self.waiting][-2:]:
            rows.append([("class:muted", clip(_("Next: {text}", text=as_typed(text)), width))])
        for text in self.follow_ups[-2:]:
            rows.append([("class:muted", clip(_("After the run: {text}", text=text), width))])
        if self.hint:
            rows.append([("class:warning", clip(self.hint, width))])
        return rows

    def _work_rows(self, seconds: float, width: int, tall: bool) -> list[Row]:
        """A row with a spinner for each call, above its own output, and one for the activity."""
        calls = list(self.calls.values())
        subagents = min(_MAX_SUBAGENTS, sum(bool(call.progress) for call in calls))
        limit = max(_MAX_CALLS, subagents) if tall else 1
        if hidden := max(0, len(calls) - limit):
            # Those with something to show come first.
            calls.sort(key=lambda call: not (call.output or call.progress))
        calls = calls[:limit]
        printing = sum(bool(call.output) for call in calls)
        share = max(1, _MAX_TEXT_ROWS // max(1, printing)) if tall else 1
        if self.activity or not calls:
            calls.append(LiveCall(self.activity))
        spinner = _SPINNER[int(seconds * 10) % len(_SPINNER)]
        tail = _(" {seconds} s · Esc cancels", seconds=int(seconds))
        rows: list[Row] = []
        for call in calls:
            header = call.header_row(width - get_cwidth(tail) - 2)
            rows.append([("class:accent", f"{spinner} "), *header, ("class:muted", tail)])
            rows += call.last_rows(width, share)
            tail = ""
        if hidden:
            rows.append([("class:muted", clip(_("… more calls: {count}", count=hidden), width))])
        return rows
