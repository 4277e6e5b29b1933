"""A reply while it arrives, and the conversions that all wires share."""

import abc
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from soba.core.accounting import estimate_tokens
from soba.core.errors import ModelError
from soba.core.events import Emit, ReasoningDelta, TextDelta
from soba.core.messages import (
    AssistantMessage,
    Message,
    ProviderState,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from soba.core.protocols import ModelReply
from soba.core.results import Usage
from soba.models.request_settings import RequestSettings


class PartialCall(msgspec.Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []


class StreamParser(abc.ABC):
    """Each wire's `Reader` fills one in. What does not fit the wire raises msgspec.DecodeError."""

    def __init__(self, target: RequestSettings, emit: Emit) -> None:
        self.target = target
        self._emit = emit
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self.calls: list[PartialCall] = []
        self.usage: Usage | None = None
        self.cost: float | None = None
        self.finished = False
        """The provider has said that the reply is over. A closed connection does not say that."""
        self.truncated = False
        self.compacted = False

    @abc.abstractmethod
    def read_piece(self, data: bytes | str) -> None:
        """Take in one document of a stream."""

    @abc.abstractmethod
    def read_whole(self, data: bytes | str) -> None:
        """Take in an answer that was not streamed."""

    @abc.abstractmethod
    def echo(self) -> Any:
        """What must be sent back with this reply, if anything."""

    def add_text(self, text: str | None) -> None:
        if text:
            self._text.append(text)
            self._emit(TextDelta(text=text))

    def add_reasoning(self, text: str | None) -> None:
        if text:
            self._reasoning.append(text)
            self._emit(ReasoningDelta(text=text))

    def usage_so_far(self) -> Usage | None:
        """For a stream that broke off, whose counts can be older than the text that came."""
        if not self.usage:
            return None
        received_bytes = len("".join([*self._text, *self._reasoning]).encode())
        written = max(self.usage.output_tokens, estimate_tokens(received_bytes))
        return msgspec.structs.replace(self.usage, output_tokens=written)

    def reply(self, used_ids: set[str]) -> ModelReply:
        """The whole reply. Its calls get ids that are not among `used_ids`, which gains them."""
        if not self.finished:
            raise ModelError("cut_off", "its answer stopped before the end", retry=True)
        calls = []
        for call in self.calls:
            if not call.id or call.id in used_ids:
                call.id = f"call_{os.urandom(8).hex()}"
            used_ids.add(call.id)
            arguments = "".join(call.arguments).strip() or "{}"
            calls.append(ToolCall(call.id, call.name or "unnamed", arguments))
        echo = self.echo()
        message = AssistantMessage(
            text="".join(self._text),
            reasoning="".join(self._reasoning),
            calls=tuple(calls),
            echo=ProviderState(self.target.source, echo) if echo else None,
            compacts=bool(echo) and self.compacted,
        )
        return ModelReply(message, self.usage, self.cost, self.truncated)


def own_echo(message: AssistantMessage, target: RequestSettings) -> Any:
    """The message's opaque data if `target` produced it, else None."""
    echo = message.echo
    return echo.data if target.echoes and echo and echo.source == target.source else None


def images_as_users(messages: Sequence[Message]) -> Iterator[Message]:
    """For a wire whose tool results are only text: a turn's images follow them, as the user's."""
    for kind, group in itertools.groupby(messages, type):
        yield from (together := list(group))
        if kind is ToolMessage:
            results = (message for message in together if isinstance(message, ToolMessage))
            if shown := tuple(image for result in results for image in result.images):
                yield UserMessage("[The images in the results above.]", "soba", shown)


def portable_id(call_id: str) -> str:
    """An id that every wire accepts, whichever provider made the call."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id):
        return call_id
    return f"call_{hashlib.sha256(call_id.encode()).hexdigest()[:24]}"


def arguments_object(call: ToolCall) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def arguments_text(call: ToolCall) -> str:
    """Servers refuse a history with broken arguments. The call's result tells the model of them."""
    return "{}" if arguments_object(call) is None else call.arguments


def as_text(arguments: Any) -> str:
    """Arguments as JSON text, whether a server sent text or an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return msgspec.json.encode(arguments).decode()
