"""The record of one attempt at a run, which is kept until the hub has all of its events."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from soba.core import events
from soba.core.errors import StorageError
from soba.core.hub_protocol import EventBatch, EventsAck
from soba.core.offers import METERED
from soba.core.results import Result, RunError, RunStatus, file_reader
from soba.engine.remote.event_buffer import EventBuffer
from soba.engine.remote.partial_receipt import PartialReceipt
from soba.engine.remote.tools import PendingAppReplies
from soba.session.local import LocalSession
from soba.store.journal import AppendOnlyJournal
from soba.store.kept_files import KeptFolder
from soba.worker.grants import Grant
from soba.worker.run_confirmation import MAX_UNCONFIRMED_SECONDS, RunConfirmation

if TYPE_CHECKING:
    from soba.worker.file_delivery import FileDelivery

VERSION = 1

_RUN_FINISHED_PREFIX = b'{"type":"run_finished"'
_BUDGET_SPENT = "The monthly budget that this machine's owner granted is spent."
_RUN_STARTED_PREFIX = b'{"type":"run_started"'
_UNCONFIRMED = f"The hub did not confirm the run for {MAX_UNCONFIRMED_SECONDS // 60} minutes."
_WATCH_SECONDS = 0.5


class RunAttempt:
    """One attempt at a routed run: its session, its buffered events and its journal on disk.

    The journal keeps the attempt from being started twice, even after the worker restarts.
    The files that the run has kept wait beside it, and reach the hub before the final event.
    """

    grant: Grant
    """The grant that it runs under, which its worker sets."""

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
        self.confirmation = RunConfirmation()
        self._may_have_started = first > 0
        self._stopping = False
        self._answered = asyncio.Event()
        self._asked_last = False
        self._watcher: asyncio.Task[None] | None = None
        """Keeps the confirmation fresh, from the first call of `confirm`."""
        self._recovery: asyncio.Task[None] | None = None
        self._recovered_end: bytes | None = None
        """The final event of an attempt that was recovered from its journal."""
        self._files_folder = self._journal.path.with_suffix(".files")
        self._has_files = self._files_folder.is_dir()
        self._delivery: FileDelivery | None = None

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
        if lines and lines[-1].startswith(_RUN_FINISHED_PREFIX):
            attempt.ended, attempt._recovered_end = True, lines[-1]
        else:
            # Not `task`: a cancel from the hub must not cut the receipt short.
            attempt._recovery = asyncio.create_task(attempt._fail_recovered(lines))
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
        if self.ended:
            return
        result = Result(status=status, error=RunError(code, message), cost=0.0)
        if self._may_have_started:
            result = _receipt_of(self._journal.lines()).fill(result)
        self.ended = True
        self.events.add(events.RunFinished(result=result))

    def take_files(self, result: Result) -> None:
        """Take over the files that the run has kept. Call it before adding the final event."""
        if isinstance(kept := file_reader(result), KeptFolder):
            with contextlib.suppress(OSError):  # there is no folder if nothing was changed
                shutil.move(kept.folder, self._files_folder)
                self._has_files = True

    def discard(self) -> None:
        """Delete the journal and the kept files, once the hub needs no more of this attempt."""
        delivering = self._delivery.task if self._delivery else None
        for task in filter(None, (self._watcher, self._recovery, delivering)):
            task.cancel()
        shutil.rmtree(self._files_folder, ignore_errors=True)
        self._journal.close()
        self._journal.path.unlink(missing_ok=True)

    def stop_if_metered(self) -> None:
        """Stop the run as over budget, if it is in progress on a metered runtime."""
        session = self.session
        if session and session.cost_class in METERED:
            session.stop_at_limit("budget", _BUDGET_SPENT)

    async def confirm(self) -> None:
        """Return once the run may take its next step, which may need the hub's word.

        If the run must stop instead, this waits until it is cancelled, which is at the latest
        after `MAX_UNCONFIRMED_SECONDS`. Calls may be concurrent.
        """
        self._watcher = self._watcher or asyncio.create_task(self._watch_confirmation())
        while self._is_stopping() or not self.confirmation.holds():
            self._answered.clear()
            self.events.has_events.set()
            await self._answered.wait()

    def next_batch(self) -> EventBatch | None:
        """Return the batch to send now, if there is one, and note that it awaits its answer."""
        if self.awaiting_ack:
            return None
        sendable = len(self.events.unacknowledged)
        if self.ended and sendable and self._deliver_files():
            sendable -= 1  # the final event
        has_events = sendable > 0
        # Questions take turns with events, so that a slow hub still gets those.
        ask = self._should_ask() and not (has_events and self._asked_last)
        if not (ask or has_events):
            return None
        self.awaiting_ack, self._asked_last = True, ask
        self.confirmation.on_send(empty=ask)
        batch = [] if ask else self.events.batch()[:sendable]
        return EventBatch(self.run_id, self.number, self.events.acknowledged, batch)

    def on_ack(self, ack: EventsAck) -> None:
        """Take the hub's answer to the last batch."""
        self.events.acknowledge(ack.received)
        self.awaiting_ack = False
        if ack.over or ack.stop:
            self._cancel()
        else:
            self.confirmation.on_answer()
            self._answered.set()
        if self._recovered_end and not (ack.over or self.events.unacknowledged):
            # A power cut has left the journal shorter than the hub's log, so the hub took the
            # final event for one that it already had.
            self.events.acknowledged = ack.received
            self.events.unacknowledged.append(self._recovered_end)
            self._recovered_end = None

    def on_disconnect(self) -> None:
        """Have the unacknowledged events sent again on the next connection."""
        self.awaiting_ack = self._asked_last = False
        self.confirmation.on_disconnect()
        if self._delivery:
            self._delivery.on_disconnect()

    def _deliver_files(self) -> bool:
        """Start or resume uploading the kept files, and return whether that is still under way."""
        if not self._has_files:
            return False
        from soba.worker.file_delivery import FileDelivery

        self._delivery = self._delivery or FileDelivery(
            self.grant, self.run_id, self.number, self._files_folder, self.events.has_events.set
        )
        self._delivery.on_connect()
        return not self._delivery.task.done()

    def _is_stopping(self) -> bool:
        # A cancellation takes a few turns of the event loop to reach the run's own tasks.
        return self._stopping or bool(self.task and self.task.cancelling())

    def _should_ask(self) -> bool:
        if not self._watcher or self.ended or self._is_stopping():
            return False
        return self.confirmation.should_ask()

    def _cancel(self) -> None:
        if self.task and not (self.ended or self._is_stopping()):
            self.task.cancel()
        self._stopping = True

    async def _watch_confirmation(self) -> None:
        """Ask the hub, and give up on it, even while a long command or a job is all that runs."""
        while not (self.ended or self._is_stopping()):
            if self.confirmation.is_overdue():
                if self.session:
                    self._stopping = True
                    self.session.stop_at_limit("unconfirmed", _UNCONFIRMED)
                else:
                    self._cancel()
                    self.fail("unconfirmed", _UNCONFIRMED, "limit")
            elif not self.awaiting_ack and self._should_ask():
                self.events.has_events.set()
            await asyncio.sleep(_WATCH_SECONDS)

    async def _fail_recovered(self, lines: Sequence[bytes]) -> None:
        """End a recovered attempt, with what its journal and its snapshots show."""
        from soba.worker.recovered_changes import find_changes

        receipt = _receipt_of(lines)
        if started := next((one for one in lines if one.startswith(_RUN_STARTED_PREFIX)), None):
            receipt.add_changes(await find_changes(started))
        error = RunError("machine_lost", "The worker stopped in mid-run.")
        final = events.RunFinished(result=receipt.fill(Result(status="failed", error=error)))
        self.ended = True
        self.events.add(final)
        self._recovered_end = self.events.unacknowledged[-1]

    def _write_to_journal(self, line: bytes) -> None:
        """Append an encoded event, and cancel the run if the journal cannot be written."""
        self._may_have_started |= line.startswith(_RUN_STARTED_PREFIX)
        self._journal.append(msgspec.Raw(line))
        if self._journal.failure and self.session:
            self.session.cancel()


def _receipt_of(lines: Iterable[bytes]) -> PartialReceipt:
    receipt = PartialReceipt()
    for line in lines:
        receipt.add_encoded(line)
    return receipt
