"""One attempt at a completion, on a machine or on the hub's own providers, and its bill."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Literal

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.budget import BudgetSpent
from soba.core.errors import ModelError, SobaError
from soba.core.hub_protocol import CompletionChunk, StartCompletion
from soba.core.offers import RuntimeChoice
from soba.core.request_usage import RequestUsage
from soba.gateway.completion import complete
from soba.gateway.completion_cost import CompletionUsage, reserve_completion
from soba.gateway.error_chunks import budget_chunk, error_chunk
from soba.gateway.inbound_request import InboundRequest
from soba.hub import accounts, billing, completion_relay, machine_leases
from soba.hub.ending_causes import Ending
from soba.hub.ending_classification import ending_of_completion
from soba.hub.hosted_budget import HostedBudget, HostedReservation
from soba.hub.machines import HOSTED
from soba.hub.state import Hub
from soba.hub.usage import UsageKey

Refusal = Literal["busy", "unreachable", "budget"]
"""Why a machine, or the hub, could not start a completion."""

_ABORT_CHECK_SECONDS = 1
_Chunks = AsyncGenerator[CompletionChunk, None]


class CompletionAttempt:
    """A completion on one runtime. Nothing happens until `chunks` is read."""

    def __init__(
        self,
        hub: Hub,
        caller: accounts.ApiCaller,
        user: str,
        choice: RuntimeChoice,
        request: InboundRequest,
    ) -> None:
        self.choice = choice
        self.refusal: Refusal | None = None
        """Set by the time of the first chunk, if that is a refusal."""
        self._id = accounts.new_id("cmp")
        self._hub = hub
        self._caller = caller
        self._user = user
        self._request = request
        self._connection: str | None = None
        self._is_answered = False
        self._is_ending_counted = False

    def count_ending(self, last: CompletionChunk | None) -> None:
        """Count this attempt, once, as how the app's request ended. None is an app that left."""
        if not self._is_ending_counted:
            self._is_ending_counted = True
            ending = self._ending(last) if last else Ending("cancelled")
            self._hub.health.count_ending(self._caller.app_id, ending, self._user)

    def _ending(self, last: CompletionChunk) -> Ending:
        return ending_of_completion(self.choice, last, self.refusal == "budget")

    async def chunks(self) -> _Chunks:
        """Yield the completion's chunks, of which the last always has `ends` set.

        The cost is recorded however the completion ends.
        """
        hub, last_check, is_first = self._hub, time.monotonic(), True
        source = self._from_hub() if self.choice.machine == HOSTED else self._from_machine()
        # A separate task, so that the stream never waits for the database.
        abort_check: asyncio.Task[CompletionChunk | None] | None = None
        hub.active_completions += 1
        try:
            async with contextlib.aclosing(source):
                async for chunk in source:
                    self._note_answer(chunk)
                    if chunk.ends and self.choice.machine == HOSTED:
                        hub.health.note_request(self.choice.runtime, self._ending(chunk).cause)
                    if abort_check and abort_check.done() and not chunk.ends:
                        chunk = abort_check.result() or chunk
                        abort_check, last_check = None, time.monotonic()
                    elif not abort_check and time.monotonic() - last_check > _ABORT_CHECK_SECONDS:
                        abort_check = asyncio.create_task(hub.db.run_with_retry(self._abort_reason))
                    if chunk.data or chunk.ends:
                        if is_first and self.choice.machine != HOSTED:
                            self.refusal = _machine_refusal(chunk)
                        is_first = False
                        yield _as_openai_refusal(chunk) if self.refusal == "budget" else chunk
        finally:
            hub.active_completions -= 1
            if abort_check:
                abort_check.cancel()

    def _note_answer(self, chunk: CompletionChunk) -> None:
        if (chunk.data or chunk.ends) and (chunk.status or 200) < 400:
            self._is_answered = True

    async def _from_hub(self) -> _Chunks:
        hub, choice, usage = self._hub, self.choice, CompletionUsage()
        budget = HostedBudget(hub.budgets, self._caller.app_id, self._user, choice.model)
        async with contextlib.AsyncExitStack() as stack:
            try:
                runtime = await stack.enter_async_context(
                    hub.pool.borrow(hub.config, choice.runtime, choice.model)
                )
            except SobaError:
                yield error_chunk(
                    self._id, f"The hub cannot open {choice.runtime}.", "runtime", 502
                )
                return
            try:
                request, reservation = await reserve_completion(budget, runtime, self._request)
            except BudgetSpent as error:
                self.refusal = "budget"
                yield budget_chunk(self._id, error)
                return
            except ModelError as error:
                yield error_chunk(self._id, str(error), error.code, 400)
                return
            try:
                async with contextlib.aclosing(
                    complete(self._id, runtime, request, usage)
                ) as chunks:
                    async for chunk in chunks:
                        if chunk.ends:
                            self._note_answer(chunk)
                            break
                        yield chunk
            finally:
                used = usage.report(runtime)
                if usage.sent and billing.is_counted(used, answered=self._is_answered):
                    reservation.settle(usage.dollars(runtime), used)
                    hub.usage_metrics.count_usage("hosted", used.usage, used.cost)
                else:
                    assert isinstance(reservation, HostedReservation)
                    reservation.release()
        await budget.wait_for_settlements()  # the app's next request must find its dollars free
        yield hub.address_mask.mask_chunk(chunk)

    async def _from_machine(self) -> _Chunks:
        hub, choice = self._hub, self.choice
        self._connection = await hub.db.run(machine_leases.live_connection, choice.machine)
        if not self._connection:
            yield completion_relay.machine_lost_chunk(self._id)
            return
        request = self._request
        start = StartCompletion(self._id, replace(choice, machine=""), request.body, request.format)
        source = completion_relay.request_completion(hub.bus, self._connection, start)
        last = CompletionChunk(self._id)
        try:
            async with contextlib.aclosing(source):
                async for last in source:
                    yield last
        finally:
            used = last.used or _unreported_usage(last, choice.cost_class)
            if not self.refusal and billing.is_counted(used, answered=self._is_answered):
                owner = self._caller.app_id, self._user
                key = UsageKey(*owner, billing.current_day(), choice.cost_class, choice.model)
                hub.db.run_in_background(billing.record_completion, self._id, key, used)
                hub.usage_metrics.count_usage(choice.cost_class, used.usage, used.cost)

    def _abort_reason(self, db: sa.Connection) -> CompletionChunk | None:
        """Return the error that should end the completion now, or None if it may continue."""
        if not accounts.is_key_active(db, self._caller):
            return error_chunk(self._id, "The key was revoked.", "invalid_api_key", 401)
        connection = self._connection
        if connection and connection != machine_leases.live_connection(db, self.choice.machine):
            return completion_relay.machine_lost_chunk(self._id)
        return None


def _unreported_usage(last: CompletionChunk, cost_class: str) -> RequestUsage:
    """What a completion used that was cut short, or refused, or served by an older worker.

    That worker reports no tokens, and gives an unknown cost as 0.
    """
    was_refused = last.status in (400, 401, 403, 404, 429, 503)
    is_known = last.cost or cost_class == "local" or was_refused
    return RequestUsage(cost=last.cost if is_known else None)


def _as_openai_refusal(chunk: CompletionChunk) -> CompletionChunk:
    """Word a budget's refusal as OpenAI does: a spent quota is final, and a rate limit is not."""
    message = msgspec.json.decode(chunk.data[0])["error"]["message"]
    code = "insufficient_quota" if chunk.retry_after is None else "rate_limit_exceeded"
    return replace(chunk, data=error_chunk(chunk.id, message, code, 429).data, status=429)


def _machine_refusal(chunk: CompletionChunk) -> Refusal | None:
    """Tell from a machine's first chunk whether it never started the completion, and why."""
    if chunk.status not in (429, 502, 503) or not chunk.data:
        return None
    try:
        body = msgspec.json.decode(chunk.data[0])
    except (ValueError, RecursionError):
        return None
    match chunk.status, body:
        case 429, {"error": {"code": "busy"}}:
            return "busy"
        case 503, {"error": {"code": "budget", "message": str()}}:
            return "budget"
        # The first release's worker has no code for this.
        case 503, {"error": {"message": str(message)}} if "too many completions" in message:
            return "busy"
        case _, {"error": {"code": "machine_lost" | "draining"}}:
            return "unreachable"
    return None
