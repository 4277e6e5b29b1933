"""The model client of `soba doctor --live`, which keeps to a budget and hardly waits."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from soba.cli.doctor_live_report import Spending
from soba.core.accounting import estimate_tokens
from soba.core.errors import ModelError
from soba.core.events import Emit, Event, ReasoningDelta, TextDelta, UsageReported
from soba.core.messages import AssistantMessage
from soba.core.models import FREE, Pricing
from soba.core.protocols import ModelReply, ModelRequest
from soba.core.results import Usage
from soba.models.client import ModelClient
from soba.models.errors import ProviderError
from soba.models.request_settings import RequestSettings
from soba.runtimes.model_runtime import ModelRuntime

# What a provider adds to a request: its chat template, and its prompt on how to call tools.
_TEMPLATE_TOKENS = 200
_TOOL_TOKENS = 800
_IMAGE_TOKENS = 1000
# No text averages this, so a longer reply shows that the server ignores the output limit.
_MAX_CHARACTERS_PER_TOKEN = 8

_MAX_RETRIES = 2
_MAX_WAIT_SECONDS = 5
_HOSTED_IDLE_SECONDS = 45


class OverBudget(Exception):
    """A request was not sent, or was stopped, so as to keep to the stated limit."""


def most_usage(request: ModelRequest, max_output: int) -> Usage:
    """The most that a request should use. A reply in its history may be `max_output` long."""
    total = _TEMPLATE_TOKENS + estimate_tokens(len(request.system))
    total += _TOOL_TOKENS * len(request.tools)
    for message in request.messages:
        if isinstance(message, AssistantMessage):
            total += max_output
        else:
            total += estimate_tokens(len(message.text)) + _IMAGE_TOKENS * len(message.images)
    return Usage(total, max_output)


def most_cost(pricing: Pricing | None, usage: Usage) -> float | None:
    """The most that `usage` can cost. Writing to the cache may be dearer than plain input."""
    written = replace(usage, cache_write_tokens=usage.input_tokens)
    return max(pricing.cost(usage), pricing.cost(written)) if pricing else None


class BudgetedClient(ModelClient):
    """A run's client, with its fallbacks, that records each attempt and keeps within `budget`."""

    def __init__(self, runtime: ModelRuntime, budget: Usage, idle_seconds: float | None) -> None:
        if runtime.cost_class != "local":
            idle_seconds = idle_seconds or _HOSTED_IDLE_SECONDS
        super().__init__(
            runtime.connection, runtime.request_settings, runtime.pricing, idle_seconds
        )
        self.spent = Spending()
        self.errors: list[ModelError] = []
        """Why each attempt failed, including those that a fallback or a retry made up for."""
        self.was_streamed = False
        """Whether the latest response came as a stream."""
        self._budget = budget
        self._prices = runtime.pricing
        self._counted = Usage()
        """What counts against the budget: the most usage, where none was reported."""
        self._retries = 0

    async def complete_once(
        self, settings: RequestSettings, request: ModelRequest, emit: Emit
    ) -> ModelReply:
        """Make one attempt, if the budget has room for it. Raises ModelError or OverBudget."""
        most = most_usage(request, settings.max_output)
        self._require_room(most)
        self.spent.requests += 1
        reported: list[UsageReported] = []
        received = 0

        def watch(event: Event) -> None:
            nonlocal received
            if isinstance(event, UsageReported):
                reported.append(event)
            elif isinstance(event, TextDelta | ReasoningDelta):
                received += len(event.text)
                if received > _MAX_CHARACTERS_PER_TOKEN * settings.max_output:
                    raise OverBudget("The reply ran past its output limit, so it was stopped.")
            emit(event)

        try:
            reply = await super().complete_once(settings, request, watch)
        except ModelError as error:
            self.errors.append(error)
            if reported:
                self._charge(reported[0].usage, reported[0].cost, most)
            elif not _is_unbilled(error):
                self._charge(None, None, most)
            error.retry = error.retry and self._may_retry(error)
            raise
        except BaseException:
            self._charge(None, None, most)
            raise
        self._charge(reply.usage, reply.cost, most)
        return reply

    async def documents(
        self, route: str, body: Any, headers: dict[str, str] | None = None
    ) -> AsyncGenerator[tuple[bytes | str, bool], None]:
        """Post a request, and note whether its response is a stream."""
        async with aclosing(super().documents(route, body, headers)) as documents:
            async for data, is_whole in documents:
                self.was_streamed = not is_whole
                yield data, is_whole

    def _require_room(self, most: Usage) -> None:
        after, budget = self._counted + most, self._budget
        fits = (
            after.input_tokens <= budget.input_tokens
            and after.output_tokens <= budget.output_tokens
        )
        # A provider that reports its own charge may exceed the known prices.
        if fits and self.spent.cost and (limit := most_cost(self._prices, budget)):
            fits = round(self.spent.cost + (most_cost(self._prices, most) or 0) - limit, 9) <= 0
        if not fits:
            raise OverBudget("Not tried, so as to keep within the stated limit.")

    def _charge(self, usage: Usage | None, cost: float | None, most: Usage) -> None:
        spent = self.spent
        if usage and usage.input_tokens:
            spent.usage += usage
            self._counted += usage
        else:
            spent.unreported_requests += 1
            self._counted += most
            cost = cost or (0.0 if self._prices == FREE else None)
        spent.cost = None if cost is None or spent.cost is None else spent.cost + cost

    def _may_retry(self, error: ModelError) -> bool:
        """Allow a short wait, as for a key that is limited to one request a second."""
        if error.code in ("connection", "timeout") or (error.wait or 0) > _MAX_WAIT_SECONDS:
            return False
        self._retries += 1
        return self._retries <= _MAX_RETRIES


def _is_unbilled(error: ModelError) -> bool:
    """Whether the request was refused, or went astray, before any model read it."""
    is_refusal = isinstance(error, ProviderError) and error.status >= 400
    return is_refusal or error.code in ("connection", "auth", "not_found", "rejected")
