"""Holding a model to a request's `tool_choice`, by the wire's own fields where it has them.

A provider may ignore those fields, so the calls in a reply are checked in any case.
"""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from soba.core.messages import AssistantMessage
from soba.core.models import DefaultReasoning
from soba.core.protocols import ToolSpec
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.request import GatewayRequest
from soba.gateway.translation.reasoning_controls import REASONING_OFF
from soba.gateway.translation.returned_state import state_for_calls
from soba.models.request_settings import RequestSettings


def check_tool_choice(request: GatewayRequest) -> None:
    """Raise InvalidRequest if no reply could meet the request's `tool_choice`."""
    names = {tool.name for tool in request.tools}
    for name in request.tool_choice.allowed or ():
        if name not in names:
            raise InvalidRequest(f"`tool_choice` names {name!r:.80}, which is not in `tools`.")
    if request.tool_choice.required and not permitted_tools(request):
        raise InvalidRequest("`tool_choice` demands a tool call, but the request permits no tool.")


def permitted_tools(request: GatewayRequest) -> list[ToolSpec]:
    """Return the tools that the model may call."""
    if request.tool_choice.allowed is None:
        return request.tools
    allowed = set(request.tool_choice.allowed)
    return [tool for tool in request.tools if tool.name in allowed]


def offer_tools(
    request: GatewayRequest, settings: RequestSettings, refused: Collection[str], *, narrow: bool
) -> tuple[list[ToolSpec], dict[str, Any]]:
    """Return the tools to offer, and the wire's fields for the choice among them.

    `refused` has the fields that the provider does not take. With `narrow`, no tool that is not
    permitted is offered, even if a field could rule it out.
    """
    wire, choice, permitted = settings.wire, request.tool_choice, permitted_tools(request)
    fields: dict[str, Any] = {}
    if wire == "ollama" or not request.tools:
        return permitted, fields
    if wire != "anthropic" and permitted and not choice.parallel:
        fields = {} if "parallel_tool_calls" in refused else {"parallel_tool_calls": False}
    if "tool_choice" in refused:
        return permitted, fields
    if wire == "openai":
        # llama.cpp ignores a named tool and LM Studio refuses one, but both take `required`.
        return permitted, (fields | {"tool_choice": "required"} if choice.required else fields)

    # Offering every tool keeps the provider's cache, and Claude's signed thinking, valid.
    if not permitted:
        return request.tools, {"tool_choice": {"type": "none"} if wire == "anthropic" else "none"}
    forces = choice.required and not (wire == "anthropic" and _thinks(settings))
    name = permitted[0].name if forces and len(choice.allowed or ()) == 1 else None
    if wire == "anthropic":
        kind: dict[str, Any] = {"type": "any" if forces else "auto"}
        if name:
            kind = {"type": "tool", "name": name}
        if not choice.parallel:
            kind["disable_parallel_tool_use"] = True
        if kind != {"type": "auto"}:
            fields["tool_choice"] = kind
    elif forces:
        fields["tool_choice"] = {"type": "function", "name": name} if name else "required"
    return (request.tools if name and not narrow else permitted), fields


def with_permitted_calls(message: AssistantMessage, request: GatewayRequest) -> AssistantMessage:
    """Remove from a reply the calls that `tool_choice` rules out.

    With a free choice, a call to a tool that does not exist is kept, for the app to answer.
    """
    choice, kept = request.tool_choice, list(range(len(message.calls)))
    if choice.required or choice.allowed is not None:
        names = {tool.name for tool in permitted_tools(request)}
        kept = [position for position in kept if message.calls[position].name in names]
    if not choice.parallel:
        kept = kept[:1]
    if len(kept) == len(message.calls):
        return message
    calls = tuple(message.calls[position] for position in kept)
    return replace(message, calls=calls, echo=message.echo and state_for_calls(message.echo, kept))


def _thinks(settings: RequestSettings) -> bool:
    """Whether Claude will think, in which case it refuses a forced call, or skips the thinking."""
    if settings.reasoning == DefaultReasoning():
        return settings.thinks_by_default
    return settings.reasoning not in REASONING_OFF
