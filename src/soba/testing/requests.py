"""A model request in the form that a test reads."""

from typing import Any

from msgspec import Struct

from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.protocols import ModelRequest


class Request(Struct, frozen=True, kw_only=True):
    """One request that a `ScriptedModel` received."""

    prompt: str
    """The app's latest message."""
    system: str
    messages: list[dict[str, str]]
    """The conversation, Soba's notes included. Each message has a `role` and its `content`."""
    tools: dict[str, dict[str, Any]]
    """The tools on offer by name, each with its `description` and `parameters`."""
    tool_results: list[str]
    """The results of the calls in the model's previous reply."""
    images: list[bytes]
    """Every image in the conversation."""
    user: str | None
    """The user of a hub's run. None for a local run."""


def describe_request(request: ModelRequest, user: str | None) -> Request:
    """Copy what a test may check out of `request`, whose conversation goes on growing."""
    prompt = ""
    results: list[str] = []
    images: list[bytes] = []
    for message in request.messages:
        if isinstance(message, AssistantMessage):
            results = []
            continue
        images += [image.data for image in message.images]
        if isinstance(message, ToolMessage):
            results.append(message.text)
        elif message.author == "user":
            prompt, results = message.text, []
    return Request(
        prompt=prompt,
        system=request.system,
        messages=[{"role": _role(one), "content": one.text} for one in request.messages],
        tools={
            tool.name: {"description": tool.description, "parameters": tool.parameters}
            for tool in request.tools
        },
        tool_results=results,
        images=images,
        user=user,
    )


def _role(message: Message) -> str:
    if isinstance(message, UserMessage):
        return "user"
    return "tool" if isinstance(message, ToolMessage) else "assistant"
