"""The buffer that holds a run's events until the hub acknowledges them."""

import asyncio
from collections.abc import Callable

import msgspec

from soba.core.clock import event_time
from soba.core.errors import ToolError
from soba.core.events import Event, ReasoningDelta, TextDelta, ToolOutput

_PREVIEW_MERGE_SECONDS = 0.04
_BATCH_BYTES = 1 << 20
_MAX_EVENT_BYTES = 16 << 20


class EventBuffer:
    """Numbers a run's events, and holds them until they are acknowledged.

    Consecutive previews (deltas and tool output) that come close together are merged
    before they are numbered.
    """

    def __init__(
        self, persist: Callable[[bytes], None] = lambda line: None, first: int = 0
    ) -> None:
        """`persist` gets each encoded event once it has its number, before the run continues."""
        self.acknowledged = first
        """How many events the hub has stored."""
        self.unacknowledged: list[bytes] = []
        """The encoded events that follow those."""
        self.has_events = asyncio.Event()
        """Set whenever an event is added to `unacknowledged`."""
        self._persist = persist
        self._previews: list[TextDelta | ReasoningDelta | ToolOutput] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, event: Event) -> None:
        """Queue an event. One that no run has emitted gets its time here."""
        event.time = event.time or event_time()
        held = self._previews[0] if self._previews else event
        if (type(held), getattr(held, "call_id", "")) != (
            type(event),
            getattr(event, "call_id", ""),
        ):
            self._flush_previews()
        if isinstance(event, TextDelta | ReasoningDelta | ToolOutput):
            self._previews.append(event)
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _PREVIEW_MERGE_SECONDS, self._flush_previews
            )
        else:
            self._enqueue(event)

    def batch(self) -> list[msgspec.Raw]:
        """Return the next events to send, about 1 MiB of them, starting at `acknowledged`."""
        size, batch = 0, []
        for line in self.unacknowledged:
            batch.append(msgspec.Raw(line))
            if (size := size + len(line)) > _BATCH_BYTES:
                break
        return batch

    def acknowledge(self, count: int) -> None:
        """Drop the events that the hub has stored, which are the first `count` of the run."""
        if (newly_acknowledged := min(count - self.acknowledged, len(self.unacknowledged))) > 0:
            del self.unacknowledged[:newly_acknowledged]
            self.acknowledged += newly_acknowledged

    def _flush_previews(self) -> None:
        """Merge the held previews into one event, and queue it."""
        if self._timer:
            self._timer.cancel()
        held, self._previews, self._timer = self._previews, [], None
        if held:
            self._enqueue(
                msgspec.structs.replace(held[0], text="".join(part.text for part in held))
            )

    def _enqueue(self, event: Event) -> None:
        line = msgspec.json.encode(event)
        if len(line) > _MAX_EVENT_BYTES:  # it could never be sent, and would hold up all the rest
            raise ToolError(f"A `{event.type}` event is over {_MAX_EVENT_BYTES >> 20} MiB.")
        self._persist(line)
        self.unacknowledged.append(line)
        self.has_events.set()
