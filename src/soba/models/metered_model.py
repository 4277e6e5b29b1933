"""Accounting for every attempt at a model request, and keeping each within a budget."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from soba.core.accounting import estimate_tokens
from soba.core.budget import (
    FAILURES_AFTER_WORK,
    IMAGE_TOKENS,
    MIN_OUTPUT_TOKENS,
    Budget,
    RequestSize,
)
from soba.core.errors import ModelError
from soba.core.events import Emit, Notice, UsageReported
from soba.core.models import FREE
from soba.core.protocols import ModelReply, ModelRequest
from soba.core.request_usage import RequestUsage
from soba.core.results import Usage
from soba.models.client import ModelClient
from soba.models.reasoning import least_output_limit, with_output_limit
from soba.models.request_settings import RequestSettings
from soba.models.wires import load_wire
from soba.models.wires.stream_parser import ModelStreamParser


class MeteredModel:
    """A client as one run uses it. An attempt that ends with no report of its cost is estimated.

    With a budget, each attempt first reserves its greatest cost, and settles exactly what it
    reports: in its reply, or in a `usage` event if there is no reply.
    """

    def __init__(
        self,
        client: ModelClient,
        budget: Budget | None,
        before_attempt: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self._before_attempt = before_attempt
        self._client = client
        self._budget = budget

    @property
    def context_window(self) -> int:
        """The client's window, in tokens."""
        return self._client.context_window

    @property
    def max_output(self) -> int:
        """The client's limit on one reply, in tokens, which a budget can lower for a request."""
        return self._client.max_output

    async def complete(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Get a reply, with the client's retries. Raises ModelError or BudgetSpent."""
        return await self._client.complete(request, emit, self._attempt)

    async def _attempt(
        self, settings: RequestSettings, request: ModelRequest, emit: Emit
    ) -> ModelReply:
        if self._before_attempt:
            await self._before_attempt()
        reservation, sent = None, settings
        used: RequestUsage | None = None
        if self._budget:
            size = RequestSize(
                self._client.pricing or FREE,
                _input_tokens(settings, request),
                settings.max_output,
                max(MIN_OUTPUT_TOKENS, least_output_limit(settings.reasoning)),
            )
            reservation = await self._budget.reserve(size)
            sent = with_output_limit(settings, reservation.max_output)
        try:
            if sent.reasoning != settings.reasoning:
                message = f"Reasoning is lowered to `{sent.reasoning}`, to fit what the budget has."
                emit(Notice(code="reasoning", message=message, level="warning"))
            if reservation and self._before_attempt:  # reserving may have taken a long time
                await self._before_attempt()
            await asyncio.sleep(0)  # a run that is being cancelled sends nothing, and owes nothing
            reader = load_wire(sent.wire).Reader(sent, emit)
            try:
                reply = await self._client.send(sent, request, reader)
            except BaseException as error:
                if report := self._report_failure(error, request, reader):
                    used = RequestUsage(report.usage, report.cost, report.estimated)
                    emit(report)
                raise
            cost = self._client.cost(reply.usage, reply.cost)
            # A budget needs a figure. Otherwise, a whole reply with no usage has an unknown cost.
            if cost is None and self._client.pricing and reservation:
                estimate = _estimate_usage(request, reader)
                cost = self._client.cost(estimate, None)
                reply = replace(reply, estimated_usage=estimate)
            report = reply.usage_event()
            used = RequestUsage(report.usage, cost, report.estimated)
            is_lowered = sent.max_output < settings.max_output
            return replace(reply, cost=cost, budget_limit=sent.max_output if is_lowered else None)
        finally:
            if reservation:
                reservation.settle((used.cost or 0) if used else 0, used)

    def _report_failure(
        self, error: BaseException, request: ModelRequest, reader: ModelStreamParser
    ) -> UsageReported | None:
        """What an attempt with no reply has used, or None if it was free."""
        client = self._client
        code = error.code if isinstance(error, ModelError) else None
        is_whole = code == "refused" or (reader.too_large and reader.finished)
        if reader.usage and (is_whole or reader.cost is not None):
            return UsageReported(usage=reader.usage, cost=client.cost(reader.usage, reader.cost))
        if usage := reader.partial_usage():
            cost = client.cost(usage, None)
            return UsageReported(usage=usage, cost=cost, estimated=bool(cost))
        has_worked = isinstance(error, asyncio.CancelledError) or code in FAILURES_AFTER_WORK
        if client.pricing == FREE or not (has_worked or reader.output_bytes()):
            return None
        if not client.pricing:
            return UsageReported(usage=Usage(), cost=None)
        usage = _estimate_usage(request, reader)
        return UsageReported(usage=usage, cost=client.cost(usage, None), estimated=True)


def _input_tokens(settings: RequestSettings, request: ModelRequest) -> int:
    """A token for every three bytes of the request's body, and a fixed number for each image."""
    images = [image for message in request.messages for image in getattr(message, "images", ())]
    messages = [replace(m, images=()) if getattr(m, "images", ()) else m for m in request.messages]
    body = load_wire(settings.wire).request_body(replace(request, messages=messages), settings)
    image_tokens = IMAGE_TOKENS * len(images) if settings.vision else 0
    return estimate_tokens(len(msgspec.json.encode(body))) + image_tokens


def _estimate_usage(request: ModelRequest, reader: ModelStreamParser) -> Usage:
    """Estimate the tokens of what was sent and received, which stay within the reservation."""
    return Usage(_input_tokens(reader.settings, request), reader.estimated_output_tokens())
