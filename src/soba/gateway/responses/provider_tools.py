"""Leaving out the tools that a provider would run itself, at a price that nobody has reserved."""

from typing import Any

from soba.gateway.inbound_request import InvalidRequest, check_item_counts, parse_body
from soba.gateway.responses.events import Item

TOOL_LIST_ITEMS = ("additional_tools", "tool_search_output")
"""The types of the input items that offer more tools."""

_MAX_TOOLS = 2048
_MAX_NAMESPACE_LENGTH = 256
_MAX_IGNORED_TYPES = 16
_APP_TOOLS = (
    *("function", "custom", "apply_patch", "local_shell"),
    *("computer", "computer_use_preview"),
)


class ProviderToolFilter:
    """Removes the provider's tools from one request, wherever they are offered."""

    def __init__(self) -> None:
        self.kept = 0
        self.rewritten = 0
        """How many times a translation lengthens a tool: for being custom, and for a namespace."""
        self.ignored: list[str] = []
        """The types of the tools that were removed."""
        self._kept_types: list[str] = []

    def apply(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the body without them. Raises InvalidRequest if the request relies on one."""
        body = body | {"tools": self._filter(body.get("tools"))}
        body["input"] = [
            item | {"tools": self._filter(item.get("tools"))}
            if item["type"] in TOOL_LIST_ITEMS
            else item
            for item in body["input"]
        ]
        if self.ignored and not self.kept:
            raise _not_served(self.ignored[0])
        if "tool_search" in self.ignored:  # nothing is left that could load a deferred tool
            body["tools"] = [_loaded(tool) for tool in body["tools"]]
        if isinstance(choice := body.get("tool_choice"), dict):
            body["tool_choice"] = self._filter_choice(choice)
        return body

    def _filter(self, tools: Any, in_namespace: bool = False) -> list[Item]:
        kept = []
        for tool in parse_body(tools or [], list[Item]):
            kind = tool.get("type")
            if not (isinstance(kind, str) and 0 < len(kind) <= 64):
                raise InvalidRequest("Each of `tools` needs a `type`, such as `function`.")
            if kind == "namespace":
                if in_namespace:
                    raise InvalidRequest("In `tools`, a namespace cannot hold another.")
                if len(str(tool.get("name"))) > _MAX_NAMESPACE_LENGTH:
                    raise InvalidRequest(
                        f"A namespace's `name` may have {_MAX_NAMESPACE_LENGTH} characters at most."
                    )
                if members := self._filter(tool.get("tools"), in_namespace=True):
                    kept.append(tool | {"tools": members})
            elif _is_run_by_app(tool):
                kept.append(tool)
                self._kept_types.append(kind)
                self.kept += 1
                self.rewritten += (kind == "custom") + in_namespace
            elif kind not in self.ignored:
                self.ignored.append(kind)
            if self.kept > _MAX_TOOLS or len(self.ignored) > _MAX_IGNORED_TYPES:
                raise InvalidRequest("The request has too many `tools`.")
        return kept

    def _filter_choice(self, choice: Item) -> Item:
        served = ("function", "custom", "namespace", *set(self._kept_types))
        if choice.get("type") != "allowed_tools":
            if choice.get("type") not in served:
                raise _not_served(choice.get("type"))
            return choice
        check_item_counts(choice, {"tools": _MAX_TOOLS})
        listed = parse_body(choice.get("tools") or [], list[Item])
        allowed = [tool for tool in listed if tool.get("type") in served]
        if listed and not allowed:
            raise _not_served(listed[0].get("type"))
        return choice | {"tools": allowed}


def _is_run_by_app(tool: Item) -> bool:
    match tool:
        case {"type": "tool_search"}:
            return tool.get("execution") == "client"
        case {"type": "shell", "environment": {"type": "local"}}:
            return True
        case {"type": "shell"}:
            return tool.get("environment") is None
    return tool["type"] in _APP_TOOLS


def _loaded(tool: Item) -> Item:
    if tool["type"] == "namespace":
        return tool | {"tools": [_loaded(member) for member in tool["tools"]]}
    return {key: value for key, value in tool.items() if key != "defer_loading"}


def _not_served(kind: object) -> InvalidRequest:
    return InvalidRequest(
        f"The tool `{str(kind)[:64]}` is not served, as a provider would run it. "
        "In `tools` and `tool_choice`, name a `function` that your app runs."
    )
