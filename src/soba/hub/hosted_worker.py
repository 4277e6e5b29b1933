"""The hub as its own worker: claiming the runs that are matched to its providers."""

import asyncio
import logging
import time

import sqlalchemy as sa

from soba.core.hub_protocol import CancelRun, HubMessage, StartRun, ToolOrApprovalReply
from soba.hub import bus, dispatch, run_endings, runs, tables
from soba.hub.hosted_run import ABANDONED, HostedRun
from soba.hub.machines import HOSTED
from soba.hub.state import Hub
from soba.models.reply_limits import limited_replies
from soba.system import tracing

_RETRY_SECONDS = 1
_log = logging.getLogger("soba.hub")


class HostedWorker:
    """Executes hosted runs on this replica. The first replica to claim a run has it.

    A fault in one run, or in claiming runs, never ends another.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._active: set[HostedRun] = set()

    @property
    def busy(self) -> bool:
        """Whether any hosted run is under way here."""
        return bool(self._active)

    def abandon(self) -> None:
        """Fail the runs that are under way, because this replica is stopping."""
        for run in self._active:
            run.stop(ABANDONED)

    async def serve(self) -> None:
        """Claim and execute runs, and pass their messages on, until cancelled."""
        hub, sent = self._hub, dispatch.SentMessages()
        with hub.bus.subscribe(bus.machine_subject(HOSTED)) as subscription:
            async with asyncio.TaskGroup() as group:
                while True:
                    held = [(run.start.run, run.start.attempt) for run in self._active]
                    try:
                        messages, sent = await hub.db.run_with_retry(self._claim, sent, held)
                    except Exception:  # leaving the group would cancel every run in it
                        _log.exception("Claiming hosted runs failed, and is tried again.")
                        await asyncio.sleep(_RETRY_SECONDS)
                        continue
                    for message in messages:
                        if isinstance(message, StartRun):
                            self._active.add(run := HostedRun(hub, message))
                            with tracing.continuing(message.traceparent):
                                group.create_task(self._execute(run))
                        elif isinstance(message, CancelRun | ToolOrApprovalReply):
                            for run in self._active:
                                run.handle_message(message)
                    await subscription.receive(1)

    async def _execute(self, run: HostedRun) -> None:
        try:
            with limited_replies():
                await run.execute()
        except Exception:
            _log.exception("The hosted run %s met a fault.", run.start.run)
            await self._end_after_fault(run.start)
        finally:
            self._active.remove(run)

    async def _end_after_fault(self, start: StartRun) -> None:
        hub = self._hub
        try:
            ended = await hub.db.run_with_retry(_fail, start.run, start.attempt)
        except Exception:
            _log.exception("The hosted run %s is left to end when its lease expires.", start.run)
        else:
            hub.notify_changed(ended, to_machine=False)
            hub.count_finished(ended)

    def _claim(
        self, db: sa.Connection, sent: dispatch.SentMessages, held: list[tuple[str, int]]
    ) -> tuple[list[HubMessage], dispatch.SentMessages]:
        """Renew the leases of the `held` attempts, lease new runs, and return their messages.

        An attempt that some replica has begun is never begun again. Its number is the fence: once
        the run has ended or moved on, that replica can neither renew its lease nor store an event.
        """
        table = tables.runs
        ids: list[str] = []
        until = time.time() + self._hub.options.lease_seconds
        renew = table.update().filter_by(finished=None).values(lease=until).returning(table.c.id)
        if held:
            ids += db.scalars(renew.where(sa.tuple_(table.c.id, table.c.attempt).in_(held)))
        if not self._hub.draining.is_set():
            waiting = sa.select(table.c.id).filter_by(
                machine_id=HOSTED, finished=None, dispatched=False
            )
            if fresh := db.scalars(waiting.with_for_update(skip_locked=True)).all():
                ids += db.scalars(renew.where(table.c.id.in_(fresh)))
        try:
            return dispatch.pending_messages(db, HOSTED, sent, set(ids))
        except (ValueError, RecursionError):
            # Otherwise one request that cannot be decoded would stop every claim and renewal.
            _fail_unreadable(db, ids)
            return dispatch.pending_messages(db, HOSTED, sent, set(ids))


def _fail_unreadable(db: sa.Connection, run_ids: list[str]) -> None:
    for run_id in run_ids:
        run = runs.find(db, run_id)
        try:
            runs.load_request(db, run)
        except (ValueError, RecursionError) as error:
            _log.warning("The request of the hosted run %s cannot be read: %s", run_id, error)
            # Ending a run reads its request too, so that is put aside meanwhile.
            stored = db.scalar(sa.select(tables.runs.c.request).filter_by(id=run_id))
            change = tables.runs.update().filter_by(id=run_id)
            db.execute(change.values(request=None))
            _fail(db, run_id, run.attempt)
            db.execute(change.values(request=stored))


def _fail(db: sa.Connection, run_id: str, attempt: int) -> list[runs.RunRow]:
    """End an attempt that the hub could not carry out, unless the run has ended or moved."""
    run = runs.find_and_lock(db, run_id)
    if not run or (run.attempt, run.finished) != (attempt, None):
        return []
    run_endings.abort(db, run, "failed", "internal", "The hub has a fault. Its log says where.")
    return [runs.find(db, run_id)]
