"""What a request may cost before it is sent, and what it did cost."""

from msgspec import Struct
from msgspec.structs import replace

from soba.core.budget import MIN_OUTPUT_TOKENS, Budget, RequestSize, Reservation
from soba.core.errors import ModelError
from soba.core.models import FREE, Pricing
from soba.core.request_usage import RequestUsage
from soba.core.results import Usage
from soba.gateway.forced_calls import MAX_TRIES, REMINDER_TOKENS
from soba.gateway.inbound_request import InboundRequest
from soba.models.wires.stream_parser import ModelStreamParser
from soba.runtimes.model_runtime import ModelRuntime

_MIN_DEFAULT_LIMIT = 1024


class EmbeddedTokens(Struct):
    """The tokens of the inputs whose vectors have arrived."""

    reported: int = 0
    estimated: int = 0
    """For the inputs of which the provider reported none."""


class CompletionUsage(Struct):
    """A completion's usage so far, so that it can be billed even if it ends with no report."""

    sent: bool = False
    """Whether the request may have reached the provider."""
    input_tokens: int = 0
    """An estimate, which is 0 for a request that the provider refused."""
    reader: ModelStreamParser | None = None
    """What has been read of the reply. Its settings have the request's output limit."""
    awaiting_whole_reply: bool = False
    """The reply is not streamed and has not come, so the provider may have written all of it."""
    embedded: EmbeddedTokens | None = None
    """Set for embeddings. `input_tokens` then covers only the inputs that await their vectors."""
    earlier: RequestUsage | None = None
    """What the tries before this one used, if the model had to be asked again."""

    def has_begun(self) -> bool:
        """Whether the provider has begun this try's reply, and so may bill it."""
        return bool(self.reader and (self.reader.usage or self.reader.output_bytes()))

    def end_try(self, runtime: ModelRuntime) -> None:
        """Keep the bill for a reply that is thrown away."""
        self.earlier, self.reader = self.report(runtime), None

    def dollars(self, runtime: ModelRuntime) -> float:
        """Return what a budget is charged, which is 0 if the cost is unknown."""
        return self.report(runtime).cost or 0

    def report(self, runtime: ModelRuntime) -> RequestUsage:
        """Return the reported cost, else the price of the reported usage, else an estimate."""
        if self.embedded:
            return self._report_embeddings(self.embedded, runtime.info.pricing)
        latest = self._report_try(runtime)
        return self.earlier + latest if self.earlier else latest

    def _report_try(self, runtime: ModelRuntime) -> RequestUsage:
        if not (reader := self.reader):
            return RequestUsage(cost=0.0)
        pricing = runtime.info.pricing
        usage = reader.usage if reader.finished else reader.partial_usage()
        if reader.cost is not None:
            return RequestUsage(reader.usage or Usage(), reader.cost)
        if not pricing:
            return RequestUsage(usage or Usage(), None if usage or self.input_tokens else 0.0)
        is_reported = bool(usage and reader.finished)
        if not usage:
            whole = self.awaiting_whole_reply
            output = reader.settings.max_output if whole else reader.estimated_output_tokens()
            usage = Usage(self.input_tokens, output)
        cost = pricing.cost(usage)
        if not (cost or is_reported):  # no figure rests on the estimate
            return RequestUsage(cost=0.0)
        return RequestUsage(usage, cost, estimated=not is_reported)

    def _report_embeddings(self, embedded: EmbeddedTokens, pricing: Pricing | None) -> RequestUsage:
        estimate = embedded.estimated + self.input_tokens
        usage = Usage(embedded.reported + estimate, 0)
        if pricing and (cost := pricing.cost(usage)):
            return RequestUsage(usage, cost, estimated=bool(estimate))
        is_free = pricing or not usage.input_tokens
        return RequestUsage(Usage(embedded.reported, 0), 0.0 if is_free else None)


async def reserve_completion(
    budget: Budget, runtime: ModelRuntime, request: InboundRequest
) -> tuple[InboundRequest, Reservation]:
    """Reserve a completion's greatest cost, and return it with an output limit that keeps to it.

    Settle with `CompletionUsage.dollars`. Raises BudgetSpent, or ModelError with the code
    `rejected` if the request's own limit is invalid, or if an embedding model has no known price.
    """
    pricing, body, input_tokens = runtime.info.pricing or FREE, request.body, request.input_tokens
    if request.format == "embeddings":
        if not runtime.info.pricing:
            message = f"The price of {runtime.model} is unknown, so no budget can pay for it."
            raise ModelError("rejected", message)
        return request, await budget.reserve(
            RequestSize(replace(pricing, output=0), input_tokens, 1)
        )
    limits = {key: body[key] for key in request.limit_fields if body.get(key) is not None}
    if pricing == FREE:  # it needs no limit
        return request, await budget.reserve(RequestSize(pricing, input_tokens, 1))
    if not all(map(_is_limit, limits.values())):
        message = "An output limit must be a whole number from 1 to 2,147,483,647."
        raise ModelError("rejected", message)
    if not limits:
        # Some servers refuse a request whose input and limit together exceed the window.
        room = max(runtime.context_window - input_tokens, _MIN_DEFAULT_LIMIT)
        limits = {request.limit_fields[0]: min(runtime.request_settings.max_output, room)}
    # Given both fields, a provider may obey either.
    size = RequestSize(pricing, input_tokens, max(limits.values()))
    if runtime.request_settings.wire == "openai-responses":  # a translation raises a lower limit
        size = replace(size, max_output=max(size.max_output, MIN_OUTPUT_TOKENS))
    if request.forces_tool_call:
        size = replace(size, input_tokens=input_tokens + REMINDER_TOKENS, tries=MAX_TRIES)
    reservation = await budget.reserve(size)
    lowered = {key: min(limit, reservation.max_output) for key, limit in limits.items()}
    return replace(request, body=body | lowered), reservation


def output_limit(request: InboundRequest) -> int | None:
    """Return the higher of a request's valid output limits, if it has any."""
    limits = (request.body.get(key, 0) for key in request.limit_fields)
    return max(filter(_is_limit, limits), default=None)


def _is_limit(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31
