"""Tracks whether the hub is known to still want a run."""

import math
import time

from msgspec import Struct

from soba.core.hub_protocol import DEFAULT_GRACE_SECONDS
from soba.worker.sleep_detection import sleep_count

MAX_UNCONFIRMED_SECONDS = 600
"""How long a run waits for the hub's confirmation, without a sleep, before it is stopped."""

_MIN_VALID_SECONDS = 1
_MAX_QUIET_SECONDS = 15


class _SentBatch(Struct, frozen=True):
    confirms: bool
    sleeps: int
    time: float


class RunConfirmation:
    """A lease on a run, which the answer to an empty batch grants and any later answer renews.

    It lapses when the machine sleeps, or after the hub's grace period with no answer. An answer
    dates from when its batch was sent, as it may have lain in the socket since.
    """

    def __init__(self) -> None:
        self.grace_seconds: float = DEFAULT_GRACE_SECONDS
        self._sleeps = sleep_count()
        self._renewed = -math.inf
        self._lapsed: float | None = None
        self._sent: _SentBatch | None = None
        self._reconnected = False

    def grant(self) -> None:
        """Begin the lease now, without asking."""
        self._renewed = time.monotonic()

    def holds(self) -> bool:
        """Whether the run may take a step now."""
        if (sleeps := sleep_count()) != self._sleeps:
            self._sleeps, self._renewed, self._lapsed = sleeps, -math.inf, None
        return time.monotonic() - self._renewed < self._valid_seconds

    def should_ask(self) -> bool:
        """Whether to send an empty batch. A quiet run asks early, to outlast a disconnection."""
        if self._reconnected or not self.holds():
            return True
        return time.monotonic() - self._renewed > min(self._valid_seconds / 8, _MAX_QUIET_SECONDS)

    def is_overdue(self) -> bool:
        """Whether it has been lapsed for too long. Call it regularly."""
        if self.holds():
            self._lapsed = None
            return False
        self._lapsed = self._lapsed or time.monotonic()
        return time.monotonic() - self._lapsed > MAX_UNCONFIRMED_SECONDS

    def on_send(self, *, empty: bool) -> None:
        """Note that a batch is about to be sent. Only one awaits its answer at a time."""
        # The hub need not consult its database about a batch of events, so that can only renew.
        self._sent = _SentBatch(self.holds() or empty, self._sleeps, time.monotonic())
        self._reconnected &= not empty

    def on_answer(self) -> None:
        """Take an answer that lets the run continue."""
        sent, self._sent = self._sent, None
        if sent and sent.confirms and sent.sleeps == sleep_count():
            self._renewed = sent.time

    def on_disconnect(self) -> None:
        """Forget the unanswered batch, and ask first thing on the next connection."""
        self._sent, self._reconnected = None, True

    @property
    def _valid_seconds(self) -> float:
        return max(self.grace_seconds, _MIN_VALID_SECONDS)
