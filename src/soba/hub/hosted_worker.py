"""The hub as its own worker: claiming the runs that are matched to its providers."""

import asyncio
import logging
import time

import sqlalchemy as sa

from soba.core.hub_protocol import CancelRun, HubMessage, StartRun, ToolOrApprovalReply
from soba.hub import bus, dispatch, tables
from soba.hub.hosted_run import ABANDONED, HostedRun
from soba.hub.machines import HOSTED
from soba.hub.state import Hub

_log = logging.getLogger("soba.hub")


class HostedWorker:
    """Executes hosted runs on this replica. The first replica to claim a run has it."""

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
                    messages, sent = await hub.db.run_with_retry(self._claim, sent, held)
                    for message in messages:
                        if isinstance(message, StartRun):
                            self._active.add(run := HostedRun(hub, message))
                            group.create_task(self._execute(run))
                        elif isinstance(message, CancelRun | ToolOrApprovalReply):
                            for run in self._active:
                                run.handle_message(message)
                    await subscription.receive(1)

    async def _execute(self, run: HostedRun) -> None:
        try:
            await run.execute()
        except Exception:  # it must not end the other runs, and ends when its lease expires
            _log.exception("The hosted run %s met a fault.", run.start.run)
        finally:
            self._active.remove(run)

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
        return dispatch.pending_messages(db, HOSTED, sent, set(ids))
