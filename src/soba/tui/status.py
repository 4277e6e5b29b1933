"""The status line."""

from msgspec import Struct
from prompt_toolkit.utils import get_cwidth

from soba.core import formatting
from soba.engine.runtime import RuntimeStatus
from soba.tui.language import _
from soba.tui.live import Row, clip

_MODE_STYLES = {"read-only": "accent", "ask": "good", "auto": "muted", "full": "bad"}
_NAME_CELLS = 12


class Status(Struct, frozen=True):
    """Worked out when something changes, and never on a keypress."""

    name: str
    standing: RuntimeStatus
    cost: float | None
    mode: str

    def row(self, width: int) -> Row:
        for wordy in (True, False):
            parts = self._parts(wordy)
            room = width - sum(get_cwidth(text) + 3 for _style, text in parts)
            if room >= get_cwidth(self.name):
                break
        # The cost goes first, then the reasoning, then the context. The mode always stays.
        for index in (2, 0, 0):
            if room < min(_NAME_CELLS, get_cwidth(self.name)):
                room += get_cwidth(parts.pop(index)[1]) + 3
        row: Row = [("class:accent", clip(self.name, room))]
        for style, text in parts:
            row += [("class:muted", " · "), (f"class:{style}", text)]
        return row

    def _parts(self, wordy: bool) -> list[tuple[str, str]]:
        standing, limits = self.standing, self.standing.limits
        reasoning = str(standing.effective)
        differs = standing.requested != standing.effective
        if differs:
            reasoning = _("{level} (asked: {asked})", level=reasoning, asked=standing.requested)
        context = formatting.tokens(standing.tokens)
        if limits:
            most = limits.window if limits.broken else limits.hard
            context += f"/{'~' * standing.assumed}{formatting.tokens(most)}"
            if wordy and limits.settings.auto and not limits.broken:
                context += _(", compacts at {size}", size=formatting.tokens(limits.soft))
        full = limits is not None and not limits.broken and standing.tokens >= limits.soft
        cost = _("cost unknown") if self.cost is None else formatting.dollars(self.cost)
        return [
            (
                "warning" if differs else "muted",
                _("reasoning {level}", level=reasoning) if wordy else reasoning,
            ),
            ("warning" if full else "muted", context),
            ("muted", cost if wordy or self.cost is not None else "$?"),
            (_MODE_STYLES[self.mode], self.mode),
        ]
