"""Turning a request's input items into a system prompt and messages."""

import itertools
from typing import Any, Literal

import msgspec
from msgspec import Struct

from soba.core.images import Image
from soba.core.json_values import MAX_JSON_VALUES, arguments_have_too_many_values
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from soba.gateway.inbound_request import InvalidRequest, parse_body
from soba.gateway.provider_state import check_state_sizes, decode_state
from soba.gateway.request import image_from_url
from soba.gateway.responses.events import Item
from soba.gateway.responses.tools import TOOL_SEARCH, custom_arguments, function_name

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_TRANSLATED = ("message", "agent_message", "reasoning", "additional_tools", *_CALLS, *_OUTPUTS)
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "summary_text", "reasoning_text")


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


_Content = str | list[_Part] | None


class _Item(Struct):
    type: str
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: _Content = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str = ""
    output: _Content = None
    tools: list[Item] = []

    @property
    def is_from_model(self) -> bool:
        return self.type in ("reasoning", *_CALLS) or self.role == "assistant"

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


def parse_history(given: list[Item]) -> tuple[list[str], list[Message]]:
    """Return the instructions that open the input, and the messages. Raises InvalidRequest."""
    for item in given:
        if item["type"] not in _TRANSLATED:
            raise InvalidRequest(
                f"This model cannot read a `{item['type']}` item. "
                "Send messages, and the calls and outputs of `function` or `custom` tools."
            )
    items = [item for item in parse_body(given, list[_Item]) if item.type != "additional_tools"]
    check_state_sizes(item.encrypted_content for item in items)
    opening = list(itertools.takewhile(lambda item: item.is_instruction, items))
    if len(opening) == len(items):  # most wires need a message to answer
        opening = opening[:-1]
    messages: list[Message] = []
    names: dict[str, str] = {}
    for is_reply, group in itertools.groupby(items[len(opening) :], lambda one: one.is_from_model):
        if not is_reply:
            messages += (_message_to_model(item, names) for item in group)
        elif (reply := _reply(list(group))).calls or reply.text.strip():
            names |= {call.id: call.name for call in reply.calls}
            messages.append(reply)
    replies = (message for message in messages if isinstance(message, AssistantMessage))
    if arguments_have_too_many_values([c.arguments for reply in replies for c in reply.calls]):
        raise InvalidRequest(f"The calls' arguments hold over {MAX_JSON_VALUES:,} JSON values.")
    if not messages:
        raise InvalidRequest("`input` holds no message to answer.")
    return [_text(item.content) for item in opening], messages


def _message_to_model(item: _Item, names: dict[str, str]) -> UserMessage | ToolMessage:
    if item.type in _OUTPUTS:
        if item.call_id is None or item.call_id not in names:
            raise InvalidRequest(
                f"A `{item.type}` has a `call_id` that no earlier call has. "
                "Nothing is stored here, so send the call in `input` too."
            )
        text, images = _text_and_images(item.output)
        if item.type == "tool_search_output":
            text = f"You can now call: {', '.join(_function_names(item.tools)) or 'no new tool'}."
        return ToolMessage(item.call_id, names[item.call_id], text, images=images)
    text, images = _text_and_images(item.content)
    # A later instruction keeps its place, so that the prompt before it stays cached.
    if item.is_instruction:
        text = f"<{item.role}>\n{text}\n</{item.role}>"
    return UserMessage(text, images=images)


def _function_names(tools: list[Item]) -> list[str]:
    return [
        function_name(str(member.get("name")), None if member is tool else tool.get("name"))
        for tool in tools
        for member in (tool["tools"] if tool["type"] == "namespace" else [tool])
    ]


def _reply(items: list[_Item]) -> AssistantMessage:
    """Join the items of one reply."""
    thoughts = [item for item in items if item.type == "reasoning"]
    texts = (_text(item.content) for item in items if item.type not in ("reasoning", *_CALLS))
    reasoning = (_text(item.content or item.summary) for item in thoughts)
    states = (decode_state(item.encrypted_content) for item in reversed(thoughts))
    return AssistantMessage(
        "\n\n".join(filter(None, texts)),
        "\n\n".join(filter(None, reasoning)),
        tuple(_call(item) for item in items if item.type in _CALLS),
        next(filter(None, states), None),
    )


def _call(item: _Item) -> ToolCall:
    name = TOOL_SEARCH if item.type == "tool_search_call" else item.name
    if not (name and item.call_id):
        raise InvalidRequest(f"A `{item.type}` in `input` needs a `call_id` and a `name`.")
    if item.type == "custom_tool_call":
        arguments = custom_arguments(item.input)
    elif isinstance(item.arguments, str):
        arguments = item.arguments
    else:
        arguments = msgspec.json.encode(item.arguments or {}).decode()
    return ToolCall(item.call_id, function_name(name, item.namespace), arguments)


def _text(content: _Content) -> str:
    text, images = _text_and_images(content)
    if images:
        raise InvalidRequest("For this model, put an image in a user's message or a tool's output.")
    return text


def _text_and_images(content: _Content) -> tuple[str, tuple[Image, ...]]:
    if not isinstance(content, list):
        return content or "", ()
    texts, images = [], []
    for part in content:
        if part.type in _TEXT_PARTS:
            texts.append(part.text or part.refusal)
        elif part.type == "input_image":
            images.append(image_from_url(part.image_url or ""))
        else:
            raise InvalidRequest(
                f"This model cannot read `{part.type[:64]}`. Send `input_text` or `input_image`."
            )
    return "\n".join(texts), tuple(images)
