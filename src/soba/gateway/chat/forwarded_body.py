"""The body that a Chat Completions provider gets for an app's own."""

import itertools
from collections.abc import Collection
from typing import Any

from soba.gateway.chat.tools import own_tools, tool_name
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.provider_state import is_encoded_state
from soba.gateway.request import ToolChoice
from soba.models.request_settings import RequestSettings

# Only these are forwarded, with the messages and the tools. Other fields could make a provider
# spend more than the request was matched for, or route it elsewhere.
_FORWARDED_FIELDS = (
    *("stream", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "stop", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "logprobs", "top_logprobs"),
    *("verbosity", "prompt_cache_key"),
)
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details")

_Message = dict[str, Any]


def forwarded_body(request: InboundRequest, settings: RequestSettings) -> dict[str, Any]:
    """Return the permitted fields of a request, in the provider's dialect."""
    body, dialect = request.body, settings.dialect
    sent = {key: body[key] for key in _FORWARDED_FIELDS if key in body} | {"model": settings.model}
    messages = [_without_foreign_state(message, settings) for message in body["messages"]]
    sent["messages"] = _with_tool_images_moved(messages) if request.image_count else messages
    if tools := own_tools(body):
        sent["tools"] = tools
    if dialect.completion_limit or dialect.only_max_tokens:
        newer, older = sent.pop("max_completion_tokens", None), sent.pop("max_tokens", None)
        if limit := newer or older:
            sent[dialect.limit_field] = limit
    if request.stream and settings.stream_usage and dialect.takes_stream_options:
        sent["stream_options"] = {"include_usage": True}
    return sent


def with_permitted_tools(sent: dict[str, Any], choice: ToolChoice) -> dict[str, Any]:
    """Express a choice of tools by offering only those, which needs no support from the server.

    llama.cpp ignores a named tool and LM Studio refuses one, but both take `required`.
    """
    if choice.allowed is None:
        return sent
    names = set(choice.allowed)
    if tools := [tool for tool in sent.get("tools", ()) if tool_name(tool) in names]:
        return sent | {"tools": tools, "tool_choice": "required" if choice.required else "auto"}
    return without_fields(sent, ("tools", "tool_choice", "parallel_tool_calls"))


def with_reminder(messages: list[_Message], reminder: str) -> list[_Message]:
    """Add text to the end of a conversation, with no new message if roles may have to alternate."""
    match last := messages[-1]:
        case {"role": "user" | "tool", "content": str(text)}:
            return [*messages[:-1], last | {"content": f"{text}\n\n{reminder}"}]
        case {"role": "user" | "tool", "content": list(parts)}:
            part = {"type": "text", "text": reminder}
            return [*messages[:-1], last | {"content": [*parts, part]}]
    return [*messages, {"role": "user", "content": reminder}]


def without_fields(document: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Return a copy of a JSON object without these fields."""
    return {key: value for key, value in document.items() if key not in fields}


def _without_foreign_state(message: _Message, settings: RequestSettings) -> _Message:
    """Remove the reasoning that came from a translated reply, or that the provider has refused."""
    if not settings.send_provider_state:
        return without_fields(message, _REASONING_FIELDS)
    match message:
        case {"reasoning_details": [{"data": data}]} if is_encoded_state(data):
            return without_fields(message, ("reasoning_details",))
    return message


def _with_tool_images_moved(messages: list[_Message]) -> list[_Message]:
    """Move the images in a turn's results to a user message, as a tool's can hold only text."""
    moved: list[_Message] = []
    for are_results, group in itertools.groupby(messages, lambda m: m.get("role") == "tool"):
        images: list[Any] = []
        for message in group:
            parts = message.get("content")
            if are_results and isinstance(parts, list) and any(map(_is_image, parts)):
                images += filter(_is_image, parts)
                rest = list(itertools.filterfalse(_is_image, parts))
                moved.append(message | {"content": rest or "[An image.]"})
            else:
                moved.append(message)
        if images:
            label = {"type": "text", "text": "[The images in the results above.]"}
            moved.append({"role": "user", "content": [label, *images]})
    return moved


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"
