"""Parsing a Messages request, for a model that uses another wire."""

import itertools
from typing import Any

import msgspec

from soba.core.messages import AssistantMessage
from soba.core.models import (
    DefaultReasoning,
    Reasoning,
    ReasoningBudget,
    ReasoningEffort,
    ReasoningToggle,
)
from soba.core.protocols import ToolSpec
from soba.gateway.inbound_request import InvalidRequest, parse_body
from soba.gateway.messages.conversation import as_blocks, convert_turns, joined_text
from soba.gateway.messages.request_types import (
    ChangedTool,
    MessagesBody,
    MessagesTool,
    MessagesToolChoice,
    SystemTurn,
    ToolAdditionBlock,
    ToolReferenceBlock,
    ToolRemovalBlock,
    ToolResultBlock,
)
from soba.gateway.request import GatewayRequest, JsonOutput, ToolChoice


def parse_request(body: dict[str, Any]) -> GatewayRequest:
    """Convert a checked body to Soba's own request, or raise InvalidRequest."""
    parsed = parse_body(body, MessagesBody)
    opening = list(
        itertools.takewhile(lambda t: isinstance(t, SystemTurn) and not t.clear_at, parsed.messages)
    )
    system = [parsed.system, *(turn.content for turn in opening)]
    messages = convert_turns(parsed.messages[len(opening) :])
    if not messages:
        raise InvalidRequest("`messages` needs a message from the user that is not empty.")
    # On other wires a chat template decides whether to continue it or to begin another reply.
    if isinstance(messages[-1], AssistantMessage):
        raise InvalidRequest(
            "This model does not support assistant message prefill. End `messages` with the "
            "user's, and say there how the answer must begin, or send `output_config.format`."
        )
    tools = _offered_tools(parsed)
    output = (parsed.output_config and parsed.output_config.format) or parsed.output_format
    sampling = {"top_p": parsed.top_p, "top_k": parsed.top_k, "stop": parsed.stop_sequences or None}
    return GatewayRequest(
        system=joined_text(block for content in system for block in as_blocks(content)),
        messages=messages,
        tools=list(map(_tool_spec, tools)),
        strict_tools=frozenset(tool.name for tool in tools if tool.strict),
        tool_choice=_tool_choice(parsed.tool_choice, tools),
        output=JsonOutput(output.schema) if output else None,
        stream=parsed.stream,
        max_output=parsed.max_tokens,
        temperature=parsed.temperature,
        reasoning=_reasoning(parsed),
        sampling={key: value for key, value in sampling.items() if value is not None},
    )


def _offered_tools(parsed: MessagesBody) -> list[MessagesTool]:
    """The tools on offer at the conversation's end. A deferred one is, once a block names it."""
    defined = {tool.name: tool for tool in parsed.tools}
    forced = parsed.tool_choice.name if parsed.tool_choice else None
    offered = {name: not tool.defer_loading or name == forced for name, tool in defined.items()}
    for block in (block for turn in parsed.messages for block in as_blocks(turn.content)):
        match block:
            case ToolResultBlock(content=list(parts)):
                offered |= {p.tool_name: True for p in parts if isinstance(p, ToolReferenceBlock)}
            case ToolAdditionBlock(tool=ChangedTool(definition=MessagesTool() as tool)):
                defined[tool.name], offered[tool.name] = tool, True
            case ToolAdditionBlock() | ToolRemovalBlock():
                offered[block.tool.name] = isinstance(block, ToolAdditionBlock)
    return [tool for name, tool in defined.items() if offered[name]]


def _tool_spec(tool: MessagesTool) -> ToolSpec:
    if tool.type not in (None, "custom"):
        raise InvalidRequest(
            f"Only Claude knows the tool `{tool.type:.64}`. For this model, define it with a "
            "`name` and an `input_schema`."
        )
    if not tool.name or tool.input_schema is None:
        raise InvalidRequest("Each of `tools` needs a `name` and an `input_schema`.")
    description = tool.description or ""
    if tool.input_examples:
        description += f"\n\nExamples of input: {msgspec.json.encode(tool.input_examples).decode()}"
    return ToolSpec(tool.name, description.strip(), tool.input_schema or {"type": "object"})


def _tool_choice(choice: MessagesToolChoice | None, tools: list[MessagesTool]) -> ToolChoice:
    if not choice:
        return ToolChoice()
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "tool":
        if all(tool.name != choice.name for tool in tools):
            raise InvalidRequest("`tool_choice.name` must be the name of one of `tools`.")
        return ToolChoice((choice.name,), True, parallel)
    if choice.type == "any" and not tools:
        raise InvalidRequest("`tool_choice` requires a call, so send at least one of `tools`.")
    return ToolChoice(() if choice.type == "none" else None, choice.type == "any", parallel)


def _reasoning(parsed: MessagesBody) -> Reasoning:
    thinking = parsed.thinking
    if thinking and thinking.type == "disabled":
        return ReasoningEffort("none")
    changes = (turn.output_config for turn in parsed.messages if isinstance(turn, SystemTurn))
    efforts = [one.effort for one in (parsed.output_config, *changes) if one and one.effort]
    if efforts:
        return ReasoningEffort(efforts[-1])
    if thinking and thinking.budget_tokens:
        return ReasoningBudget(thinking.budget_tokens)
    return ReasoningToggle(True) if thinking else DefaultReasoning()
