"""Asks a user's machines to detect their offers again, before stale ones decide a request."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import DetectOffers, RouteRequest, WorkerStatus
from soba.core.offers import METERED, MachineOffers, RuntimeMatchResult, RuntimeRequirements
from soba.hub import accounts, machines, matching
from soba.hub.bus import MessageBus
from soba.hub.completion_relay import connection_subject
from soba.hub.database import Database, DatabaseUnavailable
from soba.hub.errors import ApiError
from soba.hub.model_ranking import ModelRanking
from soba.hub.tables import machines as machine_table

T = TypeVar("T")
M = TypeVar("M", RuntimeMatchResult, ModelRanking)

_ANSWER_SECONDS = 4
_SILENT_SECONDS = 30
"""How long a machine that did not answer is not asked again."""
_SAME_QUESTION = (4, 3.0)
_ANY_QUESTION = (20, 1.0)
"""How many times a replica may ask a machine at once, and the seconds to regain each."""
_PRUNE_AT = 10_000
_decode_status = msgspec.json.Decoder(WorkerStatus).decode


class OfferRefresher:
    """Matches requests against stored offers, and against fresh ones if that could change much.

    That is when nothing matches, or when a named model would go to a metered class although the
    request prefers another. A machine answers by naming the question in its next status.
    """

    def __init__(self, db: Database, bus: MessageBus) -> None:
        self._db, self._bus = db, bus
        self._asking: dict[tuple[object, ...], asyncio.Task[None]] = {}
        self._rested_at: dict[object, float] = {}
        """For each rate limit, when it will be as if nothing had been asked."""

    async def match(
        self, app_id: str, user: str, requirements: RuntimeRequirements, hosted: MachineOffers
    ) -> RuntimeMatchResult:
        """As `matching.match_runtimes`, after any wait for fresh offers."""

        async def look() -> RuntimeMatchResult:
            return await self._db.run(matching.match_runtimes, app_id, user, requirements, hosted)

        return await self.settle(app_id, user, requirements, await look(), look)

    async def settle(
        self,
        app_id: str,
        user: str,
        requirements: RuntimeRequirements,
        route: M,
        look: Callable[[], Awaitable[M]],
    ) -> M:
        """Return `route`, or what `look` finds with fresh offers if those are worth a wait."""
        if _is_settled(route, requirements):
            return route
        if isinstance(route, ModelRanking):
            connections = route.offers.connections_to_ask
        else:
            connections = await self._db.run(_connections_to_ask, app_id, user)
        waiting = {task for one in connections if (task := self._ask(*one, requirements))}
        while waiting and not _is_settled(route, requirements):
            _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            route = await look()
        return route

    async def place(
        self,
        app_id: str,
        request: RouteRequest,
        hosted: MachineOffers,
        create: Callable[[], Awaitable[T]],
    ) -> T:
        """Return `create()`, which stores a run or raises `no_runtime`, with fresh offers."""
        arguments = app_id, request.user, request.requirements, hosted
        if request.model and any(one in METERED for one in request.accept):
            await self.match(*arguments)
            return await create()
        try:
            return await create()
        except ApiError as error:
            if error.code != "no_runtime":
                raise
        await self.match(*arguments)
        return await create()

    def _ask(
        self, machine_id: str, connection: str, requirements: RuntimeRequirements
    ) -> "asyncio.Task[None] | None":
        """Return the task that awaits a machine's answer, or None if it may not be asked now."""
        key = connection, requirements.runtimes, requirements.family, requirements.model
        if key not in self._asking:
            if not self._bus.can_reach(connection_subject(connection)):
                return None
            if not self._take_turn({key: _SAME_QUESTION, connection: _ANY_QUESTION}):
                return None
            question = DetectOffers(
                accounts.new_id("det"), requirements.runtimes, requirements.family
            )
            self._bus.send(connection_subject(connection), msgspec.json.encode(question))
            task = asyncio.create_task(self._await_answer(machine_id, connection, question.id))
            task.add_done_callback(lambda _: self._asking.pop(key))
            self._asking[key] = task
        return self._asking[key]

    def _take_turn(self, limits: dict[object, tuple[int, float]]) -> bool:
        """Count one question against each of these token buckets, unless one is empty."""
        now = time.monotonic()
        if len(self._rested_at) > _PRUNE_AT:
            self._rested_at = {key: at for key, at in self._rested_at.items() if at > now}
        after = {}
        for key, (burst, seconds) in limits.items():
            debt = max(0, self._rested_at.get(key, now) - now) + seconds
            if debt > burst * seconds:
                return False
            after[key] = now + debt
        self._rested_at |= after
        return True

    async def _await_answer(self, machine_id: str, connection: str, question_id: str) -> None:
        deadline, pause = time.monotonic() + _ANSWER_SECONDS, 0.02
        while time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause = min(0.25, pause * 1.5)
            try:
                if await self._db.run(_is_answered, machine_id, connection, question_id):
                    return
            except DatabaseUnavailable:
                return
        burst, seconds = _ANY_QUESTION
        self._rested_at[connection] = time.monotonic() + burst * seconds + _SILENT_SECONDS


def _is_settled(
    route: RuntimeMatchResult | ModelRanking, requirements: RuntimeRequirements
) -> bool:
    """Whether this match is not worth a wait for fresh offers."""
    if not route.choices:
        return requirements.accept == ("hosted",)
    best = route.choices[0].cost_class
    preferred = requirements.accept[: requirements.accept.index(best)]
    return not (requirements.model and best in METERED and set(preferred) - {"hosted"})


def _connections_to_ask(db: sa.Connection, app_id: str, user: str) -> list[tuple[str, str]]:
    return machines.connections_to_ask(machines.rows_for_user(db, app_id, user))


def _is_answered(db: sa.Connection, machine_id: str, connection: str, question_id: str) -> bool:
    """Whether the machine's status follows the question, or its connection has gone."""
    query = sa.select(machine_table.c.status).filter_by(id=machine_id, connection=connection)
    status = db.scalar(query)
    return not status or question_id in _decode_status(status).detected
