"""Reading a Chat Completions request's tools, and its choice among them."""

from typing import Any

from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.request import ToolChoice

_OWN_TYPES = ("function", "custom")


def own_tools(body: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the tools that the app runs itself."""
    return [tool for tool in body.get("tools") or () if _type(tool) in _OWN_TYPES]


def provider_tool_types(body: dict[str, Any]) -> tuple[str, ...]:
    """Return the types of the tools that a provider would run, and bill for."""
    kinds = (_type(tool) for tool in body.get("tools") or ())
    return tuple(dict.fromkeys(kind[:64] for kind in kinds if kind not in _OWN_TYPES))


def tool_name(entry: object) -> str | None:
    """Return the name in a tool's definition, in a choice of it or in a call to it."""
    match entry:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return None


def parse_tool_choice(body: dict[str, Any]) -> ToolChoice:
    """Read `tool_choice` and `parallel_tool_calls`, or raise InvalidRequest."""
    parallel = body.get("parallel_tool_calls") is not False
    match choice := body.get("tool_choice"):
        case None | "auto":
            return ToolChoice(parallel=parallel)
        case "none":
            return ToolChoice((), parallel=parallel)
        case "required" | "any":  # the second is Mistral's word
            allowed, required = None, True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(entries)}}:
            allowed, required = _offered_names(entries, body), mode == "required"
        case _ if tool_name(choice) is not None:
            allowed, required = _offered_names([choice], body), True
        case _:
            raise InvalidRequest(
                "`tool_choice` must be `auto`, `none`, `required`, one of the request's own "
                "tools, or `allowed_tools`."
            )
    if required and (allowed == () or not own_tools(body)):
        raise InvalidRequest("`tool_choice` demands a tool call, but the request permits no tool.")
    return ToolChoice(allowed, required, parallel)


def _offered_names(entries: list[Any], body: dict[str, Any]) -> tuple[str, ...]:
    offered = set(map(tool_name, own_tools(body)))
    names = {}
    for name in map(tool_name, entries):
        if name is None or name not in offered:
            raise InvalidRequest(f"`tool_choice` names {name!r:.80}, which is not in `tools`.")
        names[name] = True
    return tuple(names)


def _type(tool: dict[str, Any]) -> str:
    return str(tool.get("type") or "function")
