"""Noticing the requests that end with no report of their cost.

A budget must count these by estimate, or an app could spend without limit, by cancelling each
request just before its end.
"""

from collections.abc import Callable

from soba.core.events import Event, Notice, ReasoningDelta, TextDelta, UsageReported

BYTES_PER_TOKEN = 3
"""On the low side, so that an estimate errs towards the budget."""


class UsageEstimator:
    def __init__(self, charge: Callable[[int], None]) -> None:
        """`charge` is called once for each such request, with the bytes of text that it got."""
        self._charge = charge
        self._received = 0

    def observe(self, event: Event) -> None:
        if isinstance(event, TextDelta | ReasoningDelta):
            self._received += len(event.text.encode())
        elif isinstance(event, UsageReported):
            self._settle(event.cost is None)
        elif isinstance(event, Notice) and event.code == "retry":
            self._settle(self._received > 0)

    def end(self, *, cut_short: bool) -> None:
        self._settle(cut_short or self._received > 0)

    def _settle(self, unreported: bool) -> None:
        received, self._received = self._received, 0
        if unreported:
            self._charge(received)
