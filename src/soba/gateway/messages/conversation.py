"""Converting the turns of a Messages request to Soba's own messages."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from soba.core.images import Image
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.messages.request_types import (
    AssistantTurn,
    DocumentBlock,
    ImageBlock,
    RedactedThinkingBlock,
    SearchResultBlock,
    SystemTurn,
    TextBlock,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
)
from soba.gateway.messages.signatures import read_signature
from soba.gateway.provider_state import check_state_sizes
from soba.gateway.request import image_from_base64, image_from_url

_NO_PDF = "This model cannot be sent a PDF. Send its text, or its pages as images."


def as_blocks(content: str | Sequence[Any] | None) -> Sequence[Any]:
    """Return content as a list of blocks, though it may be a plain string."""
    return [TextBlock(content)] if isinstance(content, str) else content or ()


def convert_turns(turns: Sequence[Turn]) -> list[Message]:
    """Convert a conversation, in which neighbouring turns of one side count as one.

    A system turn stays in its place as the user's text. Most chat templates take a system message
    only at the start, and moving it there would change the prefix that a server has cached.
    """
    check_state_sizes(_signatures(turns))
    messages: list[Message] = []
    shown = _without_cleared(turns)
    for is_reply, group in itertools.groupby(shown, lambda turn: isinstance(turn, AssistantTurn)):
        blocks = [block for turn in group for block in _shown_blocks(turn)]
        if not is_reply:
            messages += _results_and_user_message(blocks)
        elif (reply := _reply(blocks)).text.strip() or reply.calls:
            messages.append(reply)
    return messages


def _signatures(turns: Sequence[Turn]) -> Iterator[str]:
    for turn in turns:
        for block in as_blocks(turn.content):
            match block:
                case ThinkingBlock(signature=signature) | RedactedThinkingBlock(data=signature):
                    yield signature


def _without_cleared(turns: Sequence[Turn]) -> Iterator[Turn]:
    users = (n for n, turn in enumerate(turns) if not isinstance(turn, SystemTurn | AssistantTurn))
    last_user = max(users, default=0)
    for position, turn in enumerate(turns):
        clears = isinstance(turn, SystemTurn) and turn.clear_at == "next_user_message"
        if not (clears and position < last_user):
            yield turn


def _shown_blocks(turn: Turn) -> Sequence[Any]:
    blocks = as_blocks(turn.content)
    if not isinstance(turn, SystemTurn):
        return blocks
    text = joined_text(blocks)
    return [TextBlock(f"<system>\n{text}\n</system>")] if text else []


def joined_text(blocks: Iterable[Any]) -> str:
    """Join the text blocks among these as paragraphs."""
    return "\n\n".join(one.text for one in blocks if isinstance(one, TextBlock) and one.text)


def _reply(blocks: list[Any]) -> AssistantMessage:
    text, reasoning, calls, echo = [], [], [], None
    for block in blocks:
        match block:
            case TextBlock():
                text.append(block.text)
            case ToolUseBlock():
                arguments = msgspec.json.encode(block.input).decode()
                calls.append(ToolCall(block.id, block.name, arguments))
            case ThinkingBlock(signature=signature) | RedactedThinkingBlock(data=signature):
                state, hidden = read_signature(signature)
                reasoning.append(block.thinking if isinstance(block, ThinkingBlock) else "")
                reasoning.append(hidden)
                echo = state or echo
    return AssistantMessage("".join(text), "".join(reasoning), tuple(calls), echo)


def _results_and_user_message(blocks: list[Any]) -> Iterator[Message]:
    others = []
    for block in blocks:
        if isinstance(block, ToolResultBlock):
            yield _tool_result(block)
        else:
            others.append(block)
    text, images = _text_and_images(others)
    if text or images:
        yield UserMessage(text, images=images)


def _tool_result(result: ToolResultBlock) -> ToolMessage:
    """Convert a result. It has no name until translation pairs it with its call."""
    # An agent sends a result again with every request, so refusing its PDF would end the session.
    blocks = [
        TextBlock(f"[{_NO_PDF}]") if _is_pdf(block) else block
        for block in as_blocks(result.content)
    ]
    text, images = _text_and_images(blocks)
    is_error = bool(result.is_error) or result.status == "failed"
    if is_error:  # no other wire has a field for it
        text = f"[The call failed.]\n{text}"
    return ToolMessage(result.tool_use_id, "", text, is_error, images=images)


def _is_pdf(block: Any) -> bool:
    return isinstance(block, DocumentBlock) and block.source.type == "base64"


def _text_and_images(blocks: Iterable[Any]) -> tuple[str, tuple[Image, ...]]:
    parts = list(_parts(blocks))
    text = "\n\n".join(part for part in parts if part and isinstance(part, str))
    return text, tuple(part for part in parts if isinstance(part, Image))


def _parts(blocks: Iterable[Any]) -> Iterator[str | Image]:
    for block in blocks:
        match block:
            case TextBlock():
                yield block.text
            case ImageBlock(source=source):
                is_inline = source.type == "base64"
                yield image_from_base64(source.data) if is_inline else image_from_url(source.url)
            case ToolReferenceBlock():
                yield f"The tool {block.tool_name} can now be called."
            case (
                DocumentBlock(citations={"enabled": True})
                | SearchResultBlock(citations={"enabled": True})
            ):
                raise InvalidRequest("This model cannot give `citations`. Leave that field out.")
            case DocumentBlock(source=source):
                if _is_pdf(block):
                    raise InvalidRequest(_NO_PDF)
                fields = {"title": block.title, "context": block.context}
                yield from _enclosed("document", fields, source.data or source.content)
            case SearchResultBlock():
                fields = {"title": block.title, "source": block.source}
                yield from _enclosed("search_result", fields, block.content)


def _enclosed(
    tag: str, fields: dict[str, str | None], content: str | Sequence[Any]
) -> Iterator[str | Image]:
    text, images = _text_and_images(as_blocks(content))
    head = "".join(f"<{name}>{value}</{name}>\n" for name, value in fields.items() if value)
    yield f"<{tag}>\n{head}{text}\n</{tag}>"
    yield from images
