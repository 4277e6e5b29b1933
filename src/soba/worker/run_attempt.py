"""The record of one attempt at a run, which is kept until the hub has all of its events."""

import asyncio
import contextlib
import os
from pathlib import Path

import msgspec

from soba.core import events
from soba.core.errors import StorageError
from soba.core.hub_protocol import EventBatch, EventsAck
from soba.core.offers import METERED
from soba.core.results import Result, RunError, RunStatus
from soba.engine.remote.event_buffer import EventBuffer
from soba.engine.remote.tools import PendingAppReplies
from soba.session.local import LocalSession
from soba.store.journal import AppendOnlyJournal

VERSION = 1

_RUN_FINISHED_PREFIX = b'{"type":"run_finished"'
_BUDGET_SPENT = "The monthly budget that this machine's owner granted is spent."


class RunAttempt:
    """One attempt at a routed run: its session, its buffered events and its journal on disk.

    The journal keeps the attempt from being started twice, even after the worker restarts.
    """

    def __init__(self, folder: Path, run_id: str, number: int, first: int = 0) -> None:
        """`first` is the number of this attempt's events that the hub already has."""
        self.run_id, self.number = run_id, number
        self.replies = PendingAppReplies()
        self.events = EventBuffer(self._write_to_journal, first)
        self.task: asyncio.Task[None] | None = None
        self.awaiting_ack = False
        """Whether a batch has been sent on this connection and is not yet acknowledged."""
        self._journal = AppendOnlyJournal(folder / f"{run_id}.{number}.jsonl")
        self.session: LocalSession | None = None
        self.ended = False
        """Whether the run has emitted its final event."""

    @classmethod
    def recover(cls, path: Path) -> "RunAttempt":
        """Rebuild an attempt from an earlier process's journal, so that its events can be sent.

        A run that had not finished is reported as failed, and is never resumed.
        """
        run_id, _, number = path.stem.rpartition(".")
        header, *lines = path.read_bytes().split(b"\n")[:-1] or [b"{}"]
        first = 0
        with contextlib.suppress(ValueError):
            first = msgspec.json.decode(header, type=dict[str, int]).get("first", 0)
        # Drop an incomplete last line, which was never sent.
        os.truncate(path, sum(len(line) + 1 for line in (header, *lines)) if header != b"{}" else 0)
        attempt = cls(path.parent, run_id, int(number), first)
        attempt.events.unacknowledged += lines
        if header == b"{}":
            attempt._journal.append({"version": VERSION, "first": 0})
        if not (lines and lines[-1].startswith(_RUN_FINISHED_PREFIX)):
            attempt.fail("machine_lost", "The worker stopped in mid-run.")
        return attempt

    def create_journal(self) -> None:
        """Write the journal's header and sync it to disk.

        Raises StorageError if that fails, because a run with no journal could be started again.
        """
        self._journal.append({"version": VERSION, "first": self.events.acknowledged})
        self._journal.flush(sync=True)
        if failure := self._journal.failure:
            raise StorageError(f"The machine cannot write its journal: {failure.strerror}.")

    def fail(self, code: str, message: str, status: RunStatus = "failed") -> None:
        """End the run with an error, unless it has ended already."""
        if not self.ended:
            self.ended = True
            result = Result(status=status, error=RunError(code, message))
            self.events.add(events.RunFinished(result=result))

    def discard(self) -> None:
        """Close and delete the journal, once the hub needs no more of this attempt."""
        self._journal.close()
        self._journal.path.unlink(missing_ok=True)

    def stop_if_metered(self) -> None:
        """Stop the run as over budget, if it is in progress on a metered runtime."""
        session = self.session
        if session and session.cost_class in METERED:
            session.stop_at_limit("budget", _BUDGET_SPENT)

    async def confirm(self) -> None:
        """Return once the run may take its next step, which may need the hub's word."""

    def next_batch(self) -> EventBatch | None:
        """Return the batch to send now, if there is one, and note that it awaits its answer."""
        if self.awaiting_ack or not self.events.unacknowledged:
            return None
        self.awaiting_ack = True
        return EventBatch(self.run_id, self.number, self.events.acknowledged, self.events.batch())

    def on_ack(self, ack: EventsAck) -> None:
        """Take the hub's answer to the last batch."""
        self.events.acknowledge(ack.received)
        self.awaiting_ack = False

    def on_disconnect(self) -> None:
        """Have the unacknowledged events sent again on the next connection."""
        self.awaiting_ack = False

    def _write_to_journal(self, line: bytes) -> None:
        """Append an encoded event, and cancel the run if the journal cannot be written."""
        self._journal.append(msgspec.Raw(line))
        if self._journal.failure and self.session:
            self.session.cancel()
