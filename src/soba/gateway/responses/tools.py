"""An app's tools as plain functions, which are all that the other wires know."""

import hashlib
import re
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from soba.core.messages import ToolCall
from soba.core.protocols import ToolSpec
from soba.gateway.inbound_request import InvalidRequest, parse_body
from soba.gateway.request import ToolChoice
from soba.gateway.responses.events import Item, new_id
from soba.gateway.responses.provider_tools import TOOL_LIST_ITEMS
from soba.models.wires.conversions import parse_arguments

TOOL_SEARCH = "tool_search"
"""The type of the tool with which a model asks the app for more tools, and its function's name."""

_DEFAULT_NAMESPACE = "functions"


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None
    tools: list["_Tool"] = []
    namespace: str | None = None


class _Choice(_Tool):
    mode: str = "auto"


def function_name(name: str, namespace: str | None) -> str:
    """Return the name under which a model knows a tool. It is the same in every request."""
    if namespace in (None, "", _DEFAULT_NAMESPACE):
        return name
    joined = f"{namespace}__{name}"
    if re.fullmatch(r"[\w-]{1,64}", joined, re.ASCII):
        return joined
    digest = hashlib.sha256(joined.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:55]}_{digest}"


def custom_arguments(text: str) -> str:
    """Return a custom tool's input as the arguments of the function that stands for it."""
    return msgspec.json.encode({"input": text}).decode()


class FunctionTable:
    """The function that stands for each tool of a request, and the way back from its calls."""

    def __init__(self, body: dict[str, Any]) -> None:
        """Read a checked body's tools, or raise InvalidRequest."""
        self._tools: dict[str, _Tool] = {}
        lists = [item["tools"] for item in body["input"] if item["type"] in TOOL_LIST_ITEMS]
        for listed in (body["tools"], *lists):
            for tool in parse_body(listed, list[_Tool]):
                if tool.type != "namespace":
                    self._add(tool, None)
                    continue
                if tool.description:  # only once, or the request would outgrow its reservation
                    first, about = tool.tools[0], f"About the `{tool.name}` tools: "
                    first.description = f"{first.description or ''}\n\n{about}{tool.description}"
                for member in tool.tools:
                    self._add(member, tool.name)

    def specs(self) -> list[ToolSpec]:
        """Return the functions to offer."""
        return [_spec(name, tool) for name, tool in self._tools.items()]

    def strict_names(self) -> frozenset[str]:
        """Return the functions whose arguments are to be held to their schemas."""
        return frozenset(name for name, tool in self._tools.items() if tool.strict)

    def choice(self, given: str | Item | None, parallel: bool) -> ToolChoice:
        """Convert `tool_choice`, or raise InvalidRequest."""
        if isinstance(given, dict):
            choice = parse_body(given, _Choice)
            is_list = choice.type == "allowed_tools"
            named: list[_Tool] = choice.tools if is_list else [choice]
            result = ToolChoice(
                self._names_of(named), not is_list or choice.mode == "required", parallel
            )
        elif given in (None, "auto", "none", "required"):
            result = ToolChoice(() if given == "none" else None, given == "required", parallel)
        else:
            raise InvalidRequest("`tool_choice` must be `auto`, `none`, `required` or an object.")
        if result.required and (not self._tools or result.allowed == ()):
            raise InvalidRequest("`tool_choice` requires a call, but permits no tool.")
        return result

    def call_item(self, call: ToolCall) -> Item:
        """Return the output item for a model's call."""
        tool = self._tools.get(call.name) or _Tool("function", call.name)
        item: Item = {"call_id": call.id, "status": "completed"}
        if tool.type == TOOL_SEARCH:
            item |= {"execution": "client", "arguments": parse_arguments(call) or {}}
            return {"type": "tool_search_call", "id": new_id("tsc"), **item}
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.type == "function":
            arguments = call.arguments or "{}"
            return {"type": "function_call", "id": new_id("fc"), **item, "arguments": arguments}
        # With no `input`, the tool gets what the model wrote, and can tell it what is wrong.
        text = (parse_arguments(call) or {}).get("input")
        item["input"] = text if isinstance(text, str) else call.arguments
        return {"type": "custom_tool_call", "id": new_id("ctc"), **item}

    def _add(self, tool: _Tool, namespace: str | None) -> None:
        if tool.type == TOOL_SEARCH:
            tool.name = TOOL_SEARCH
        elif tool.type not in ("function", "custom"):
            raise InvalidRequest(f"This model has no `{tool.type}` tool. Offer it as a `function`.")
        if not tool.name:
            raise InvalidRequest("Each of `tools` needs a `name`, beside its `type`.")
        tool.namespace = namespace
        name = function_name(tool.name, namespace)
        if self._tools.get(name, tool).name != tool.name:
            raise InvalidRequest(f"Two of `tools` would both be called `{name}`. Rename one.")
        self._tools[name] = tool

    def _names_of(self, entries: list[_Tool]) -> tuple[str, ...]:
        """Return the functions that the entries of `tool_choice` mean."""
        meanings: defaultdict[tuple[bool, str | None], list[str]] = defaultdict(list)
        for name, tool in self._tools.items():
            meanings[True, tool.namespace].append(name)
            meanings[False, tool.name].append(name)
            meanings[False, f"{tool.namespace}.{tool.name}"].append(name)
        chosen: dict[str, None] = {}
        for entry in entries:
            wanted, is_namespace = entry.name or entry.type, entry.type == "namespace"
            if not is_namespace and (name := function_name(wanted, entry.namespace)) in self._tools:
                chosen[name] = None
            elif (key := (is_namespace, wanted)) in meanings:
                chosen |= dict.fromkeys(meanings[key])
                meanings[key] = []  # so that an entry that is repeated takes no time
            else:
                raise InvalidRequest(
                    f"`tool_choice` names `{wanted[:64]}`, which is not in `tools`."
                )
        return tuple(chosen)


def _spec(name: str, tool: _Tool) -> ToolSpec:
    description = tool.description or ""
    if tool.type != "custom":
        return ToolSpec(name, description, tool.parameters or {"type": "object", "properties": {}})
    description += "\n\nPut the tool's whole input, as plain text, in the `input` argument."
    if tool.format and tool.format.definition:
        description += (
            f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return ToolSpec(name, description.lstrip(), schema)
