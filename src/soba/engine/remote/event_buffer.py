"""A run's events on their way to the hub."""

import asyncio
from collections.abc import Callable

import msgspec

from soba.core.clock import event_time
from soba.core.errors import ToolError
from soba.core.events import Event, ReasoningDelta, TextDelta, ToolOutput

_PREVIEW_SECONDS = 0.04
_BATCH_BYTES = 1 << 20
_LONGEST_EVENT = 16 << 20


class EventBuffer:
    """Numbers a run's events, and holds them until they are acknowledged.

    Previews that follow one another closely are merged before they are numbered.
    """

    def __init__(self, keep: Callable[[bytes], None] = lambda line: None, first: int = 0) -> None:
        """`keep` gets each event once it has its number, before the run goes on."""
        self.acknowledged = first
        self.waiting: list[bytes] = []
        self.news = asyncio.Event()
        self._keep = keep
        self._preview: list[TextDelta | ReasoningDelta | ToolOutput] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, event: Event) -> None:
        """Queue an event. One that no run has emitted gets its time here."""
        event.time = event.time or event_time()
        held = self._preview[0] if self._preview else event
        if (type(held), getattr(held, "call_id", "")) != (
            type(event),
            getattr(event, "call_id", ""),
        ):
            self._seal()
        if isinstance(event, TextDelta | ReasoningDelta | ToolOutput):
            self._preview.append(event)
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _PREVIEW_SECONDS, self._seal
            )
        else:
            self._put(event)

    def batch(self) -> list[msgspec.Raw]:
        """The next events to send. They start at `acknowledged`."""
        size, batch = 0, []
        for line in self.waiting:
            batch.append(msgspec.Raw(line))
            if (size := size + len(line)) > _BATCH_BYTES:
                break
        return batch

    def acknowledge(self, count: int) -> None:
        if (newly := min(count - self.acknowledged, len(self.waiting))) > 0:
            del self.waiting[:newly]
            self.acknowledged += newly

    def _seal(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._preview, self._timer = self._preview, [], None
        if held:
            self._put(msgspec.structs.replace(held[0], text="".join(part.text for part in held)))

    def _put(self, event: Event) -> None:
        line = msgspec.json.encode(event)
        if len(line) > _LONGEST_EVENT:  # it could never be sent, and would hold up all the rest
            raise ToolError(f"A `{event.type}` event is over {_LONGEST_EVENT >> 20} MiB.")
        self._keep(line)
        self.waiting.append(line)
        self.news.set()
