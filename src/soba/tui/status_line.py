"""The status line: the model, reasoning, context use, cost, running jobs and permission mode."""

from msgspec import Struct
from prompt_toolkit.utils import get_cwidth

from soba.core import formatting
from soba.engine.runtime import RuntimeStatus
from soba.tui.language import _
from soba.tui.text_fitting import Row, clip

_MODE_STYLES = {"read-only": "accent", "ask": "good", "auto": "muted", "full": "bad"}
_MIN_NAME_CELLS = 12


class StatusLine(Struct, frozen=True):
    """The values in the status line. They are computed when they change, never on a keypress."""

    name: str
    runtime: RuntimeStatus
    cost: float | None
    mode: str
    planning: bool = False
    jobs: int = 0
    """How many are running."""
    cost_estimated: bool = False

    def row(self, width: int) -> Row:
        """Render the line, shortening and then dropping parts until it fits in `width`."""
        for verbose in (True, False):
            parts = self._parts(verbose)
            room = width - sum(get_cwidth(text) + 3 for _style, text in parts)
            if room >= get_cwidth(self.name):
                break
        # To make room, drop the cost, the reasoning, the context and the jobs, but never the mode.
        for index in (2, 0, 0, 0):
            if len(parts) > 1 and room < min(_MIN_NAME_CELLS, get_cwidth(self.name)):
                room += get_cwidth(parts.pop(index)[1]) + 3
        row: Row = [("class:accent", clip(self.name, room))]
        for style, text in parts:
            row += [("class:muted", " · "), (f"class:{style}", text)]
        return row

    def _parts(self, verbose: bool) -> list[tuple[str, str]]:
        runtime, limits = self.runtime, self.runtime.limits
        reasoning = str(runtime.effective)
        differs = runtime.requested != runtime.effective
        if differs:
            reasoning = _("{level} (asked: {asked})", level=reasoning, asked=runtime.requested)
        context = formatting.tokens(runtime.tokens)
        if limits:
            limit = limits.window if limits.violations else limits.hard
            mark = "~" if runtime.assumed else ""
            context += f"/{mark}{formatting.tokens(limit)}"
            if verbose and limits.settings.auto and not limits.violations:
                context += _(", compacts at {size}", size=formatting.tokens(limits.soft))
        full = limits is not None and not limits.violations and runtime.tokens >= limits.soft
        cost = _("cost unknown") if self.cost is None else formatting.dollars(self.cost)
        if self.cost and self.cost_estimated:
            cost = f"~{cost}"
        return [
            (
                "warning" if differs else "muted",
                _("reasoning {level}", level=reasoning) if verbose else reasoning,
            ),
            ("warning" if full else "muted", context),
            ("muted", cost if verbose or self.cost is not None else "$?"),
            *([("accent", _("jobs: {count}", count=self.jobs))] if self.jobs else []),
            self._mode_part(),
        ]

    def _mode_part(self) -> tuple[str, str]:
        style = _MODE_STYLES[self.mode]
        if not self.planning:
            return style, self.mode
        return "bad" if style == "bad" else "accent", _("planning, then {mode}", mode=self.mode)
