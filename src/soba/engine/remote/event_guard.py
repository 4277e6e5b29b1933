"""Fails a run whose events are too large to send to a hub, and lets it end all the same."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.core.events import (
    PREVIEW_EVENTS,
    ChildEvent,
    Emit,
    Event,
    ReasoningDelta,
    RunFinished,
    TextDelta,
)
from soba.core.results import RunError
from soba.core.text import head_and_tail
from soba.engine.run import RunOutcome

_MAX_PREVIEW_BYTES = (16 << 20) - 4096
"""Of one reply's deltas. However they are merged, they then fit in an event."""
_ENDLESS_REPLY_BYTES = 64 << 20
"""Soba's own requests fail before this, but it cannot limit an agent's."""
_MAX_COMMAND_BYTES = 4000


class EventSizeGuard:
    """Stands between a run and its `EventBuffer`, so that no event's size raises in the run."""

    def __init__(self, add: Emit, stop: Callable[[RunOutcome], None]) -> None:
        """`add` raises ToolError for an event that is too large. `stop` ends the run."""
        self._add, self._stop = add, stop
        self._preview_bytes = 0
        self._error: RunError | None = None

    def add(self, event: Event) -> None:
        """Pass an event on. If it must be left out, the run fails as `bad_events`."""
        if isinstance(event, ChildEvent) and isinstance(event.event, PREVIEW_EVENTS):
            return  # a hub would store each in a row of its own, and a later event has the text
        if isinstance(event, TextDelta | ReasoningDelta):
            self._preview_bytes += len(msgspec.json.encode(event.text))
            if self._preview_bytes > _ENDLESS_REPLY_BYTES:
                self._fail(f"The model's reply is over {_ENDLESS_REPLY_BYTES >> 20} MiB.")
            if self._preview_bytes > _MAX_PREVIEW_BYTES:
                return  # the message that follows has the text
        else:
            self._preview_bytes = 0
        if not (self._error and isinstance(event, RunFinished)):
            try:
                self._add(event)
                return
            except ToolError as error:
                self._fail(str(error))
        if isinstance(event, RunFinished):
            self._add_failure(event)

    def _fail(self, message: str) -> None:
        if not self._error:
            self._error = RunError("bad_events", message)
            self._stop(RunOutcome("failed", self._error))

    def _add_failure(self, event: RunFinished) -> None:
        """End as failed, even if the run completed before it could be stopped."""
        assert self._error
        result = replace(event.result, status="failed", error=self._error, text="", output=None)
        if result.verified:
            result = replace(result, verified=False)
        try:
            self._add(replace(event, result=result))
        except ToolError:
            checks = tuple(
                replace(check, command=head_and_tail(check.command, _MAX_COMMAND_BYTES))
                for check in result.checks
            )
            self._add(replace(event, result=replace(result, checks=checks)))
