"""Fitting an app's tool definitions to providers, which take fewer names than apps use."""

import hashlib
import re

from msgspec.structs import replace

from soba.core.messages import AssistantMessage, Message
from soba.core.protocols import ToolSpec
from soba.core.tool_schemas import repair_schema
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.request import GatewayRequest
from soba.models.request_settings import RequestSettings

_PORTABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def check_tools(tools: list[ToolSpec], settings: RequestSettings) -> None:
    """Raise InvalidRequest for definitions that cannot be sent."""
    # Elsewhere a schema that is past repair is sent as it is, for the provider to judge.
    for tool in tools if settings.dialect.requires_property_types else ():
        try:
            repair_schema(tool.parameters)
        except ValueError as error:
            raise InvalidRequest(f"The tool {tool.name!r:.80} cannot be used: {error}.") from error


def with_wire_names(request: GatewayRequest) -> GatewayRequest:
    """Give each tool a name that every provider takes. It depends only on the tool's own name."""
    allowed = request.tool_choice.allowed
    return replace(
        request,
        messages=[_with_wire_calls(message) for message in request.messages],
        tools=[replace(tool, name=_wire_name(tool.name)) for tool in request.tools],
        strict_tools=frozenset(map(_wire_name, request.strict_tools)),
        tool_choice=replace(
            request.tool_choice, allowed=allowed and tuple(map(_wire_name, allowed))
        ),
    )


def with_app_names(
    message: AssistantMessage, sent: list[ToolSpec], own: list[ToolSpec]
) -> AssistantMessage:
    """Give a reply's calls the names of the app's `own` tools, which were offered as `sent`."""
    names = {alias.name: tool.name for alias, tool in zip(sent, own, strict=True)}
    calls = (replace(call, name=names.get(call.name, call.name)) for call in message.calls)
    return replace(message, calls=tuple(calls))


def _with_wire_calls(message: Message) -> Message:
    if not (isinstance(message, AssistantMessage) and message.calls):
        return message
    calls = (replace(call, name=_wire_name(call.name)) for call in message.calls)
    return replace(message, calls=tuple(calls))


def _wire_name(name: str) -> str:
    if _PORTABLE_NAME.fullmatch(name):
        return name
    # The end of a long name is kept, as its start is usually a namespace that many tools share.
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name[-54:])
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{readable}_{digest}" if readable[:1].isalpha() else f"_{readable}_{digest}"
