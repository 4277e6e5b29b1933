"""One run: its numbered events, its clock, and the single way in which it ends."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from soba.core.errors import SobaError
from soba.core.events import (
    Emit,
    Event,
    MessageFinished,
    Notice,
    TextDelta,
    ToolStarted,
    UsageReported,
)
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.engine.run_context import RunOutcome, UsageTotals, stopped

CANCELLED = stopped("cancelled", "cancelled", "The run was cancelled.")


class Run:
    def __init__(self, listener: Emit | None, secrets: Secrets, run_id: str = "") -> None:
        self.id = run_id
        self.secrets = secrets
        self.meter = UsageTotals()
        self.text = ""
        """The last thing that the model said."""
        self.has_acted = False
        self.stopping: RunOutcome | None = None
        self.listener_error: BaseException | None = None
        self.over = asyncio.Event()
        self.record: Emit = lambda event: None
        self._listener = listener
        self._seq = 0
        self._work: asyncio.Task[RunOutcome] | None = None
        self._loop = asyncio.get_running_loop()

    def emit(self, event: Event) -> None:
        """Never raises. A listener that does is dropped, and the run is cancelled."""
        if self.over.is_set():
            return
        self._seq += 1
        event.run_id, event.seq = self.id, self._seq
        if not isinstance(event, TextDelta):  # of which there may be thousands a second
            self._take_note(event)
        try:
            if self._listener:
                self._listener(event)
        except Exception as error:
            self._listener, self.listener_error = None, error
            self.stop()

    def stop(self, ending: RunOutcome = CANCELLED) -> None:
        """Safe from any thread. The work is cancelled once, so that it can tidy up undisturbed."""
        if self.stopping or self.over.is_set():
            return
        self.stopping = ending
        if self._work and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._work.cancel)

    async def carry_out(self, work: Coroutine[Any, Any, RunOutcome], minutes: float) -> RunOutcome:
        """Do `work` within the time limit. However that goes, the answer is an Ending."""
        if self.stopping:
            work.close()
            return self.stopping
        self._work = task = asyncio.create_task(work)
        message = f"Stopped at the limit of {minutes:g} minutes (--max-run-minutes)."
        late = stopped("limit", "max_run_minutes", message)
        timer = self._loop.call_later(minutes * 60, self.stop, late) if minutes else None
        await self.outlast(task)
        if timer:
            timer.cancel()
        if task.cancelled():
            return self.stopping or CANCELLED
        if not (error := task.exception()):
            return task.result()
        logging.getLogger("soba").debug("The run failed", exc_info=error)
        if isinstance(error, SobaError):
            return stopped("failed", error.code, self._clean(str(error)))
        message = f"Soba has a fault: {error!r}. Run with --debug to see where."
        return stopped("failed", "internal", self._clean(message))

    async def outlast(self, task: asyncio.Task[Any]) -> None:
        """Wait for `task`. Cancelling the waiter stops the run, but does not cut the wait short."""
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                self.stop()

    def _take_note(self, event: Event) -> None:
        self.has_acted |= isinstance(event, MessageFinished | ToolStarted)
        if isinstance(event, UsageReported):
            self.meter.add(event)
        elif isinstance(event, MessageFinished) and event.text.strip():
            self.text = event.text
        elif isinstance(event, Notice):
            event.message = self._clean(event.message)
        self.record(event)

    def _clean(self, message: str) -> str:
        return replace_surrogates(self.secrets.scrub(message))
