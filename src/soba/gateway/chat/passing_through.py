"""Passing a request on to a Chat Completions provider, which may not obey its `tool_choice`."""

import contextlib
from typing import Any

from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.models import FREE
from soba.core.usage import Usage
from soba.gateway.chat.call_filter import CallFilter
from soba.gateway.chat.forwarded_body import (
    forwarded_body,
    with_permitted_tools,
    with_reminder,
    without_fields,
)
from soba.gateway.chat.rendering import new_envelope, usage_fields, wants_usage
from soba.gateway.chat.tools import parse_tool_choice
from soba.gateway.completion_cost import output_limit
from soba.gateway.endpoint_quirks import QuirkLearner, refuses_field
from soba.gateway.forced_calls import REMINDERS, NoToolCall
from soba.gateway.forwarding import forward
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.translation import UntranslatableRequest
from soba.models.errors import ProviderError
from soba.models.wires.usage_reports import chat_usage

_MAX_HELD_CHUNKS = 200_000


async def pass_through(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield the provider's own documents. A required call, or a refusal, must come first."""
    if request.image_count and not call.client.request_settings.vision:
        raise UntranslatableRequest("images", "Leave them out")
    forwarder, used = _Forwarder(call, request), call.used
    for reminder in REMINDERS:
        calls = CallFilter(forwarder.choice, request.body)
        held: list[tuple[dict[str, Any], bool]] = []
        async with contextlib.aclosing(forwarder.send(reminder)) as documents:
            async for document, is_whole in documents:
                calls.apply(document)
                if used.earlier:
                    _add_usage(document, used.earlier.usage)
                held.append((document, is_whole))
                if calls.kept or not forwarder.choice.required:
                    for ready in held:
                        yield ready
                    held.clear()
                elif len(held) > _MAX_HELD_CHUNKS:
                    raise ModelError("bad_response", "The model's answer goes on with no call.")
        if calls.kept or not forwarder.choice.required:
            return
        if any(_finish_reason(document) == "content_filter" for document, _ in held):
            for ready in held:
                yield ready
            return
        truncated = bool(used.reader and used.reader.truncated)
        used.end_try(call.runtime)
    raise NoToolCall(truncated=truncated)


class _Forwarder:
    """The tries at one request. What the provider refuses in one is left out of the rest."""

    def __init__(self, call: ModelCall, request: InboundRequest) -> None:
        self._call, self._request = call, request
        self.choice = parse_tool_choice(request.body)
        self._quirks = QuirkLearner(call.client)
        self._quirks.settings = replace(self._quirks.settings, wire="openai")
        self._refused_fields: set[str] = set()

    async def send(self, reminder: str) -> Documents:
        """Make one billed try, and yield its documents as the app is to get them."""
        request, call = self._request, self._call
        envelope = new_envelope(request, call.model_name)
        while True:
            sent, has_begun, has_role = self._body(reminder), False, False
            answer = forward(call, self._quirks.settings, sent, output_limit(request))
            try:
                async with contextlib.aclosing(answer):
                    async for document, is_whole in answer:
                        has_begun = True
                        if is_whole and request.stream:
                            document = _as_chunk(document)
                        has_role = _keep_one_role(document, has_role)
                        if is_whole or document.get("choices") or wants_usage(request):
                            document = envelope | document | {"model": call.model_name}
                            self._quirks.confirm()
                            yield document, is_whole and not request.stream
                return
            except ProviderError as error:
                if has_begun or call.used.has_begun() or not self._correct(error, sent, reminder):
                    raise

    def _body(self, reminder: str) -> dict[str, Any]:
        settings, choice = self._quirks.settings, self.choice
        sent = forwarded_body(self._request, settings)
        # OpenAI takes every form of the choice. A vendor obeys `none`, and may need the tools.
        is_vendor = self._call.runtime.info.pricing != FREE
        is_obeyed = settings.dialect.served_with_responses or (choice.allowed == () and is_vendor)
        if reminder or "tool_choice" in self._refused_fields or not is_obeyed:
            sent = with_permitted_tools(sent, choice)
        if reminder:
            sent["messages"] = with_reminder(sent["messages"], reminder)
        return without_fields(sent, self._refused_fields) if self._refused_fields else sent

    def _correct(self, error: ProviderError, sent: dict[str, Any], reminder: str) -> bool:
        """Change the next request so that it avoids `error`, and return whether anything can."""
        self._quirks.doubt()
        for field in ("parallel_tool_calls", "tool_choice"):
            if field in sent and refuses_field(error, field):
                self._refused_fields.add(field)
                return True
        return self._quirks.learn(error) and self._body(reminder) != sent


def _as_chunk(completion: dict[str, Any]) -> dict[str, Any]:
    choice = completion["choices"][0]
    delta = choice.pop("message")
    for index, call in enumerate(delta.get("tool_calls") or ()):
        call["index"] = index
    return completion | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}


def _keep_one_role(document: dict[str, Any], has_role: bool) -> bool:
    """Remove a repeated role, which clients would join, and return whether one has been sent."""
    match document:
        case {"choices": [{"delta": {"role": str()} as delta}, *_]}:
            if has_role:
                del delta["role"]
            return True
    return has_role


def _finish_reason(document: dict[str, Any]) -> object:
    return (document.get("choices") or [{}])[0].get("finish_reason")


def _add_usage(document: dict[str, Any], earlier: Usage) -> None:
    if (reported := document.get("usage")) and (usage := chat_usage(reported)):
        document["usage"] = usage_fields(usage + earlier)
