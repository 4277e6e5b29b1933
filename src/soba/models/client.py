"""The client that sends requests to a model, with retries and fallbacks."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable

import msgspec
from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.events import Emit, Notice, RetryNotice, UsageReported
from soba.core.messages import AssistantMessage, Message
from soba.core.models import Pricing
from soba.core.protocols import ModelReply, ModelRequest
from soba.core.results import Usage
from soba.models.connection import ProviderHttpClient
from soba.models.errors import ProviderError
from soba.models.failure_messages import describe_failure, final_error
from soba.models.fallbacks import drop_for_lowest_reasoning, drop_rejected_option
from soba.models.history.outgoing import HistoryMemory, OutgoingRequest
from soba.models.reasoning import with_lowest_reasoning
from soba.models.rejected_tools import drop_rejected_tools
from soba.models.reply_limits import ReplyLimit
from soba.models.request_repair import repair_request, with_unused_ids
from soba.models.request_settings import RequestSettings
from soba.models.retry_delay import MAX_WAIT_SECONDS
from soba.models.wires import load_wire
from soba.models.wires.stream_parser import ModelStreamParser
from soba.system.http import is_loopback

# For each kind of failure: how many times to try again, and the first delay, which then doubles.
# Those for a rate limit add up to over a minute, which is the period of most limits.
_RETRIES = {"rate_limit": (6, 1.5), "connection": (2, 0.5), "timeout": (2, 0.5)}
_DEFAULT_RETRIES = (4, 0.5)
_JITTER = (0.75, 1.0)

_IDLE_SECONDS = 300
# Nothing arrives while a local model reads a long prompt, or before an unstreamed answer is done.
_LONG_IDLE_SECONDS = 1200

Attempt = Callable[[RequestSettings, ModelRequest, Emit], Awaitable[ModelReply]]
"""Makes one attempt at a request, as `ModelClient.complete_once` does."""


class ModelClient:
    """Sends requests to one model at one endpoint, and returns whole replies.

    `request_settings` may be replaced between requests. The client also
    replaces it when the endpoint rejects an option or reports a smaller window.
    """

    def __init__(
        self,
        connection: ProviderHttpClient,
        settings: RequestSettings,
        pricing: Pricing | None,
        idle_seconds: float | None = None,
    ) -> None:
        self.request_settings = settings
        self._connection = connection
        self.pricing = pricing
        self._history = HistoryMemory()
        slow = not settings.stream or is_loopback(connection.address)
        self._idle_seconds = idle_seconds or (_LONG_IDLE_SECONDS if slow else _IDLE_SECONDS)

    @property
    def context_window(self) -> int:
        """The current context window in tokens, which a provider's error can lower."""
        return self.request_settings.context_window

    @property
    def max_output(self) -> int:
        """The limit on output tokens that the next request will carry."""
        return self.request_settings.max_output

    async def complete(
        self, request: ModelRequest, emit: Emit, attempt: Attempt | None = None
    ) -> ModelReply:
        """Get one reply, retrying transient failures and dropping rejected options.

        Deltas and notices go to `emit`. A final failure raises ModelError, with advice for the
        user. `attempt` takes the place of `complete_once`.
        """
        before = self.request_settings
        try:
            return await self._complete_with_retries(request, emit, attempt or self.complete_once)
        except ModelError as error:
            if error.code == "rejected":  # whatever was just left out was not the cause
                self.request_settings = replace(
                    self.request_settings,
                    rejected_tools=before.rejected_tools,
                    rejected_output_schema=before.rejected_output_schema,
                )
            raise final_error(error, self._connection, self.request_settings) from error

    async def _complete_with_retries(
        self, request: ModelRequest, emit: Emit, attempt: Attempt
    ) -> ModelReply:
        retries: Counter[tuple[int, float]] = Counter()
        has_images = any(getattr(message, "images", ()) for message in request.messages)
        if not self.request_settings.tools:
            request = replace(request, tools=())
        outgoing = OutgoingRequest(self._history, emit)
        while True:
            settings, drop_option = self.request_settings, drop_rejected_option
            if request.lowest_reasoning:
                settings, drop_option = with_lowest_reasoning(settings), drop_for_lowest_reasoning
            usable = request
            if request.output_schema:
                from soba.models import output_format

                usable = output_format.with_usable_output_schema(request, settings)
            try:
                settings, sent = await outgoing.prepare(repair_request(usable, settings), settings)
                reply = outgoing.accept(await attempt(settings, sent, emit))
                return with_unused_ids(reply, request)
            except ModelError as error:
                # Tools come first, or one whose name has "image" would pass for a refused image.
                fallback, schema = None, usable.output_schema
                if isinstance(error, ProviderError):
                    fallback = drop_rejected_tools(self.request_settings, error, request.tools)
                    if schema and output_format.blames_output_schema(error):
                        fallback = output_format.drop_output_schema(
                            self.request_settings, error, schema
                        )
                if not fallback and outgoing.repair(error):
                    continue
                if not fallback and isinstance(error, ProviderError):
                    fallback = drop_option(self.request_settings, error, has_images)
                    if schema and not fallback and error.code == "rejected":  # with no reason given
                        fallback = output_format.drop_output_schema(
                            self.request_settings, error, schema
                        )
                if fallback:
                    self.request_settings, code, message = fallback
                    emit(Notice(code=code, message=message, level="warning"))
                    continue
                if isinstance(error, ProviderError) and error.window:
                    self._shrink_window(error.window, emit)
                max_retries, first_delay = kind = _RETRIES.get(error.code, _DEFAULT_RETRIES)
                delay = error.wait
                if delay is None:
                    delay = first_delay * 2 ** retries[kind] * random.uniform(*_JITTER)
                if not error.retry or retries[kind] >= max_retries or delay > MAX_WAIT_SECONDS:
                    raise
                retries[kind] += 1
                count = f"{retries[kind]} of {max_retries}"
                failure = describe_failure(error, self._connection, settings)
                emit(RetryNotice(message=f"{failure} Retry {count} in {delay:.1f} s."))
            await asyncio.sleep(delay)

    async def complete_once(
        self, settings: RequestSettings, request: ModelRequest, emit: Emit
    ) -> ModelReply:
        """Make a single attempt with the given `settings`, with no repair, retry or fallback.

        A failed attempt is still billed, so any usage that the provider reported is emitted.
        """
        reader = load_wire(settings.wire).Reader(settings, emit)
        try:
            reply = await self.send(settings, request, reader)
        except ModelError as error:
            if usage := reader.partial_usage() if error.retry else reader.usage:
                emit(UsageReported(usage=usage, cost=self.cost(usage, reader.cost)))
            raise
        return replace(reply, cost=self.cost(reply.usage, reply.cost))

    def documents(
        self, route: str, body: object, headers: dict[str, str] | None = None
    ) -> AsyncGenerator[tuple[bytes | str, bool], None]:
        """Post a raw body, as `ProviderHttpClient.documents` does, with this idle timeout."""
        return self._connection.documents(
            route, body, idle_seconds=self._idle_seconds, headers=headers
        )

    async def send(
        self, settings: RequestSettings, request: ModelRequest, reader: ModelStreamParser
    ) -> ModelReply:
        """Post one request, and have `reader` parse the response. Nothing is priced or reported."""
        if not settings.vision:
            request = replace(request, messages=[_without_images(m) for m in request.messages])
        wire = load_wire(settings.wire)
        documents = self.documents(wire.ROUTE, wire.request_body(request, settings))
        limit = ReplyLimit(reader)
        try:
            async with contextlib.aclosing(documents):
                async for data, is_whole in documents:
                    limit.before_reading(data)
                    reader.read(data, is_whole)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            # A web page means that the address is wrong, so a retry cannot help.
            if isinstance(data, bytes) and data.lstrip().startswith(b"<"):
                raise ModelError("not_found", "it answered with a web page") from error
            message = f"its answer cannot be read ({error})"
            raise ModelError("bad_response", message, retry=True) from error
        except ModelError as error:
            # A finished reply can lack only its usage, which is not worth a second paid request.
            if not (reader.finished and error.code in ("cut_off", "timeout")):
                raise
        limit.after_reading()
        replies = (m for m in request.messages if isinstance(m, AssistantMessage))
        return reader.reply({call.id for message in replies for call in message.calls})

    def _shrink_window(self, window: int, emit: Emit) -> None:
        """Adopt a smaller window that the server reported, for the rest of the session."""
        if window < self.request_settings.context_window:
            output = min(self.request_settings.max_output, window // 4)
            self.request_settings = replace(
                self.request_settings, context_window=window, max_output=output
            )
            message = f"The provider says that the window is {window} tokens, so that is used."
            emit(Notice(code="window", message=message, level="warning"))

    def cost(self, usage: Usage | None, reported: float | None) -> float | None:
        """The cost that the provider reported, else the price of `usage`, or None if unknown."""
        if reported is not None or not self.pricing:
            return reported
        if usage:
            return self.pricing.cost(usage)
        return None if self.pricing.input or self.pricing.output else 0.0


def _without_images(message: Message) -> Message:
    if isinstance(message, AssistantMessage) or not message.images:
        return message
    note = "[The image is left out, as this model cannot see images. Tell the user so.]"
    return replace(message, text=f"{message.text}\n{note}", images=())
