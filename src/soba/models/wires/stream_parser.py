"""The base class for assembling a model's reply from its response, streamed or not."""

import abc
import os
from typing import Any

import msgspec

from soba.core.accounting import TYPICAL_BYTES_PER_TOKEN, estimate_tokens
from soba.core.errors import ModelError
from soba.core.events import Emit, ReasoningDelta, TextDelta
from soba.core.messages import (
    AssistantMessage,
    OpaqueProviderState,
    ToolCall,
)
from soba.core.protocols import ModelReply
from soba.core.results import Usage
from soba.models.request_settings import RequestSettings


class PartialToolCall(msgspec.Struct):
    """A tool call that is still arriving, with its JSON arguments in fragments."""

    id: str = ""
    name: str = ""
    arguments: list[str] = []


class ModelStreamParser(abc.ABC):
    """Assembles one reply from a response, and emits its text and reasoning as they arrive.

    Each wire subclasses it as `Reader`. Data that does not fit the wire raises msgspec.DecodeError.
    """

    def __init__(self, settings: RequestSettings, emit: Emit) -> None:
        self.settings = settings
        self._emit = emit
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self.calls: list[PartialToolCall] = []
        self.usage: Usage | None = None
        self.cost: float | None = None
        self.finished = False
        """The provider has marked the end of the reply. A closed connection does not count."""
        self.truncated = False
        self.compacted = False

    @abc.abstractmethod
    def read_chunk(self, data: bytes | str) -> None:
        """Parse one JSON document of a streamed response."""

    @abc.abstractmethod
    def read_whole(self, data: bytes | str) -> None:
        """Parse a response that was not streamed."""

    @abc.abstractmethod
    def provider_state(self) -> Any:
        """Return the opaque data that later requests must send back with this reply, if any."""

    def add_text(self, text: str | None) -> None:
        """Append to the reply's text and emit the delta, unless it is empty."""
        if text:
            self._text.append(text)
            self._emit(TextDelta(text=text))

    def add_reasoning(self, text: str | None) -> None:
        """Append to the reply's reasoning and emit the delta, unless it is empty."""
        if text:
            self._reasoning.append(text)
            self._emit(ReasoningDelta(text=text))

    def partial_usage(self) -> Usage | None:
        """Return the usage of a stream that broke off, or None if none was reported.

        The reported counts can be older than the text received, so the output is at least an
        estimate from that text.
        """
        if not self.usage:
            return None
        received_bytes = len("".join([*self._text, *self._reasoning]).encode())
        estimate = estimate_tokens(received_bytes, TYPICAL_BYTES_PER_TOKEN)
        output_tokens = max(self.usage.output_tokens, estimate)
        return msgspec.structs.replace(self.usage, output_tokens=output_tokens)

    def reply(self, used_ids: set[str]) -> ModelReply:
        """Build the finished reply, or raise ModelError if the response stopped early.

        Its calls get ids that are not in `used_ids`, and those ids are added to the set.
        """
        if not self.finished:
            raise ModelError("cut_off", "its answer stopped before the end", retry=True)
        calls = []
        for call in self.calls:
            if not call.id or call.id in used_ids:
                call.id = f"call_{os.urandom(8).hex()}"
            used_ids.add(call.id)
            arguments = "".join(call.arguments).strip() or "{}"
            calls.append(ToolCall(call.id, call.name or "unnamed", arguments))
        state = self.provider_state()
        message = AssistantMessage(
            text="".join(self._text),
            reasoning="".join(self._reasoning),
            calls=tuple(calls),
            echo=OpaqueProviderState(self.settings.state_source, state) if state else None,
            compacts=bool(state) and self.compacted,
        )
        return ModelReply(message, self.usage, self.cost, self.truncated)
