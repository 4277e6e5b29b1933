"""A model behind an endpoint: one whole reply for each request, however many tries that takes."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import AsyncGenerator

import msgspec
from msgspec.structs import replace

from soba.config.providers import EMBEDDED
from soba.core.errors import ModelError
from soba.core.events import Emit, Notice, UsageReported
from soba.core.messages import AssistantMessage, Message
from soba.core.models import Pricing
from soba.core.protocols import ModelReply, ModelRequest
from soba.core.results import Usage
from soba.models.connection import ProviderConnection
from soba.models.errors import ProviderError
from soba.models.fallbacks import drop_rejected_option
from soba.models.request_settings import RequestSettings
from soba.models.wires import wire
from soba.models.wires.stream_parser import StreamParser
from soba.system.http import is_loopback

# For each kind of failure: how many times to try again, and the first pause, which then doubles.
_RETRIES = {"rate_limit": (6, 1.0), "connection": (2, 0.5), "timeout": (2, 0.5)}
_OTHER_RETRIES = (4, 0.5)
_JITTER = (0.75, 1.0)
_LONGEST_WAIT = 120

_IDLE_SECONDS = 300
# A local model reads a long prompt in silence, and an answer that is not streamed is all silence.
_PATIENT_IDLE_SECONDS = 1200


class ModelClient:
    """`target` may be replaced between requests. It also changes when a concession is made."""

    def __init__(
        self,
        connection: ProviderConnection,
        target: RequestSettings,
        pricing: Pricing | None,
        idle_seconds: float | None = None,
    ) -> None:
        self.target = target
        self._connection = connection
        self._pricing = pricing
        patient = not target.stream or is_loopback(connection.address)
        self._idle_seconds = idle_seconds or (_PATIENT_IDLE_SECONDS if patient else _IDLE_SECONDS)

    @property
    def context_window(self) -> int:
        return self.target.context_window

    @property
    def max_output(self) -> int:
        return self.target.max_output

    async def complete(self, request: ModelRequest, emit: Emit) -> ModelReply:
        retries: Counter[tuple[int, float]] = Counter()
        has_images = any(getattr(message, "images", ()) for message in request.messages)
        if not self.target.tools:
            request = replace(request, tools=())
        while True:
            try:
                return await self.once(self.target, request, emit)
            except ModelError as error:
                if isinstance(error, ProviderError) and (
                    concession := drop_rejected_option(self.target, error, has_images)
                ):
                    self.target, code, message = concession
                    emit(Notice(code=code, message=message, level="warning"))
                    continue
                if isinstance(error, ProviderError) and error.window:
                    self._shrink(error.window, emit)
                most, first_pause = kind = _RETRIES.get(error.code, _OTHER_RETRIES)
                pause = error.wait
                if pause is None:
                    pause = first_pause * 2 ** retries[kind] * random.uniform(*_JITTER)
                if not error.retry or retries[kind] >= most or pause > _LONGEST_WAIT:
                    raise ModelError(error.code, self._final(error)) from error
                retries[kind] += 1
                count = f"{retries[kind]} of {most}"
                message = f"{self._describe(error)} Retry {count} in {pause:.1f} s."
                emit(Notice(code="retry", message=message, level="warning"))
            await asyncio.sleep(pause)

    async def once(self, target: RequestSettings, request: ModelRequest, emit: Emit) -> ModelReply:
        """One try for another `target`, with no retry and no concession.

        A try that fails is still paid for, so what the provider has counted of it is emitted.
        """
        reader = wire(target.wire).Reader(target, emit)
        try:
            reply = await self._attempt(target, request, reader)
        except ModelError as error:
            if usage := reader.usage_so_far() if error.retry else reader.usage:
                emit(UsageReported(usage=usage, cost=self._cost(usage, reader.cost)))
            raise
        return replace(reply, cost=self._cost(reply.usage, reply.cost))

    def documents(self, route: str, body: object) -> AsyncGenerator[tuple[bytes | str, bool], None]:
        return self._connection.documents(route, body, idle_seconds=self._idle_seconds)

    async def _attempt(
        self, target: RequestSettings, request: ModelRequest, reader: StreamParser
    ) -> ModelReply:
        if not target.vision:
            request = replace(request, messages=[_without_images(m) for m in request.messages])
        spoken = wire(target.wire)
        documents = self.documents(spoken.ROUTE, spoken.body(request, target))
        try:
            async with contextlib.aclosing(documents):
                async for data, whole in documents:
                    (reader.read_whole if whole else reader.read_piece)(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            # A web page is the wrong address, which asking again will not change.
            if isinstance(data, bytes) and data.lstrip().startswith(b"<"):
                raise ModelError("not_found", "it answered with a web page") from error
            message = f"its answer cannot be read ({error})"
            raise ModelError("bad_response", message, retry=True) from error
        except ModelError as error:
            # Only the usage can follow the end of a reply, and that is not worth paying twice for.
            if not (reader.finished and error.code in ("cut_off", "timeout")):
                raise
        replies = (m for m in request.messages if isinstance(m, AssistantMessage))
        return reader.reply({call.id for message in replies for call in message.calls})

    def _shrink(self, window: int, emit: Emit) -> None:
        """Take the server's word for a smaller window, for the rest of the session."""
        if window < self.target.context_window:
            output = min(self.target.max_output, window // 4)
            self.target = replace(self.target, context_window=window, max_output=output)
            message = f"The provider says that the window is {window} tokens, so that is used."
            emit(Notice(code="window", message=message, level="warning"))

    def _cost(self, usage: Usage | None, reported: float | None) -> float | None:
        if reported is not None or not self._pricing:
            return reported
        if usage:
            return self._pricing.cost(usage)
        return None if self._pricing.input or self._pricing.output else 0.0

    def _describe(self, error: ModelError) -> str:
        embedded = self.target.provider == EMBEDDED
        who = "The embedded model" if embedded else self._connection.address
        verb = {
            "connection": "cannot be reached",
            "auth": "refused the request's credentials",
            "quota": "says that the account's credit or quota is spent",
            "rate_limit": "is limiting the rate of requests",
            "overflow": "says that the request is too long for the model",
            "rejected": "rejected the request",
        }
        return f"{who} {verb.get(error.code, 'failed')}: {error}."

    def _final(self, error: ModelError) -> str:
        endpoint = self._connection.endpoint
        advice = {
            "connection": "Check the address, and that the server is running.",
            "not_found": f"Check the address, and that it serves the model `{self.target.model}`.",
            "timeout": "For a slow model, raise `idleTimeoutSeconds`.",
            "auth": f"Check the key from {endpoint.key_source}."
            if endpoint.key
            else "No key was sent: set SOBA_API_KEY, or run: soba login PROVIDER",
        }.get(error.code, "")
        if self.target.wire == "ollama" and error.code == "not_found":
            advice = f"Get the model with: ollama pull {self.target.model}"
        if error.wait and error.wait > _LONGEST_WAIT:
            advice = f"It asks for a wait of {error.wait:.0f} s."
        return f"{self._describe(error)} {advice}".strip()


def _without_images(message: Message) -> Message:
    if isinstance(message, AssistantMessage) or not message.images:
        return message
    note = "[The image is left out, as this model cannot see images. Tell the user so.]"
    return replace(message, text=f"{message.text}\n{note}", images=())
