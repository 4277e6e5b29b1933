"""The base class for assembling a model's reply from its response, streamed or not."""

import abc
import os
from typing import Any

import msgspec

from soba.core.accounting import BYTES_PER_TOKEN, TYPICAL_BYTES_PER_TOKEN, estimate_tokens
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
from soba.models.wires.finish_reasons import classify_finish
from soba.models.wires.surrogates import SurrogateJoiner
from soba.models.wires.think_tags import ThinkTagSplitter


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
        self._tagged_reasoning: list[str] = []
        self._think_tags = ThinkTagSplitter()
        self._surrogates = SurrogateJoiner()
        self.calls: list[PartialToolCall] = []
        self.usage: Usage | None = None
        self.cost: float | None = None
        self.finished = False
        """The provider has marked the end of the reply. A closed connection does not count."""
        self.truncated = False
        self.compacted = False
        self.too_large = False
        """The reply was refused for its size, so some or all of it has not been read."""

    def read(self, data: bytes | str, is_whole: bool) -> None:
        """Parse the response's next JSON document, which `is_whole` if it is not streamed."""
        (self.read_whole if is_whole else self.read_chunk)(self._surrogates.repair(data))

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
        """Append to the reply's text and emit the delta. A leading `<think>` block is reasoning."""
        if text:
            self._add_split_text(*self._think_tags.feed(text))

    def add_reasoning(self, text: str | None) -> None:
        """Append to the reply's reasoning and emit the delta, unless it is empty."""
        if text:
            self._reasoning.append(text)
            self._emit(ReasoningDelta(text=text))

    def finish(self, reason: str | None) -> None:
        """Record the server's reason for ending the reply, if `reason` is one.

        Raises ModelError unless the reply is complete or has reached the output limit.
        """
        if ending := classify_finish(reason):
            self.finished = True
            self.truncated |= ending == "truncated"

    def think_block(self) -> str:
        """The tagged reasoning to send back before the text, as the model wrote it, or "".

        Chat templates and some APIs look for it there. A reasoning field takes its place.
        """
        return "" if self._reasoning else self._think_tags.block

    def argument_fragments(self) -> list[str]:
        """The pieces of the calls' arguments that have arrived so far."""
        return [fragment for call in self.calls for fragment in call.arguments]

    def output_bytes(self) -> int:
        """The size of the text, the reasoning and the calls that have arrived so far."""
        parts = [*self._text, *self._reasoning, *self._tagged_reasoning, *self.argument_fragments()]
        parts += (call.id + call.name for call in self.calls)
        return sum(len(part.encode(errors="replace")) for part in parts)

    def estimated_output_tokens(self, bytes_per_token: int = BYTES_PER_TOKEN) -> int:
        """Estimate the tokens that the model has written, which are within its output limit."""
        if self.too_large:
            return self.settings.max_output
        return min(estimate_tokens(self.output_bytes(), bytes_per_token), self.settings.max_output)

    def partial_usage(self) -> Usage | None:
        """Return the usage of a stream that broke off, or None if none was reported.

        The reported counts can be older than the text received, so the output is at least an
        estimate from that text.
        """
        if not self.usage:
            return None
        estimate = self.estimated_output_tokens(TYPICAL_BYTES_PER_TOKEN)
        output_tokens = max(self.usage.output_tokens, estimate)
        return msgspec.structs.replace(self.usage, output_tokens=output_tokens)

    def reply(self, used_ids: set[str]) -> ModelReply:
        """Build the finished reply, or raise ModelError if the response stopped early.

        Its calls get ids that are not in `used_ids`, and those ids are added to the set.
        """
        if not self.finished:
            raise ModelError("cut_off", "its answer stopped before the end", retry=True)
        self._add_split_text(*self._think_tags.finish(not (self.truncated or self.calls)))
        if not self._think_tags.block:  # the answer only mentioned the tag
            self._tagged_reasoning.clear()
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
            reasoning="".join(self._reasoning or self._tagged_reasoning),
            calls=tuple(calls),
            echo=OpaqueProviderState(self.settings.state_source, state) if state else None,
            compacts=bool(state) and self.compacted,
        )
        return ModelReply(message, self.usage, self.cost, self.truncated)

    def _add_split_text(self, reasoning: str, answer: str) -> None:
        if reasoning and not self._reasoning:  # some gateways send it in a field and in tags too
            self._tagged_reasoning.append(reasoning)
            self._emit(ReasoningDelta(text=reasoning))
        if answer:
            self._text.append(answer)
            self._emit(TextDelta(text=answer))
