"""Converting an MCP server's results into text and images for a model."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from soba.core.images import Image, parse_image
from soba.core.protocols import ToolResult

if TYPE_CHECKING:
    from mcp import types

_MAX_IMAGES = 8
_MAX_JSON_ATTEMPTS = 10
_LONG_TEXT = 200
_OPENING = re.compile(r"[{\[]")


def convert_call_result(result: "types.CallToolResult") -> ToolResult:
    """Convert the result of an MCP tool call, with a note for content that a model cannot take."""
    parts = [_convert_block(block) for block in result.content]
    if (structured := result.structured_content) is not None:
        added = _not_yet_said(structured, result.content) if parts else structured
        if added or not parts:
            parts.append(json.dumps(added, ensure_ascii=False))
    return _join_parts(parts, result.is_error)


def convert_prompt_result(result: "types.GetPromptResult") -> str:
    """Join a prompt's messages into one text. If it is a dialogue, each says who is speaking."""
    is_dialogue = any(message.role != "user" for message in result.messages)
    parts = []
    for message in result.messages:
        block = message.content
        text = part if isinstance(part := _convert_block(block), str) else "[An image is left out.]"
        if block.type == "resource":
            text = f"Resource {block.resource.uri}:\n{text}"
        parts.append(f"{message.role.capitalize()}: {text}" if is_dialogue else text)
    return "\n\n".join(parts)


def convert_resource_result(result: "types.ReadResourceResult") -> ToolResult:
    """Convert the contents of an MCP resource into a tool result."""
    return _join_parts(map(_convert_resource, result.contents), False)


def _not_yet_said(structured: dict[str, Any], blocks: Sequence["types.ContentBlock"]) -> Any:
    """The members of a result's structured content that its other content does not repeat."""
    texts = [block.text for block in blocks if block.type == "text"]
    values = [value for text in texts for value in _json_values(text)]
    if structured in values:
        return {}
    whole = "\n".join(texts)
    as_sent = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in blocks]

    def repeats(value: Any) -> bool:
        if isinstance(value, str):
            return value in (whole, *texts) or (len(value) >= _LONG_TEXT and value in whole)
        if isinstance(value, dict | list) and value:
            # Python's SDK sends a list as one block for each item.
            return value in values or value in (texts, values, as_sent)
        return len(structured) == 1 and json.dumps(value) == whole.strip()

    return {key: value for key, value in structured.items() if not repeats(value)}


def _json_values(text: str) -> Iterator[Any]:
    """Yield the objects and arrays in `text`, which may have prose or a code fence around them."""
    start = 0
    for _ in range(_MAX_JSON_ATTEMPTS):
        if not (opening := _OPENING.search(text, start)):
            return
        try:
            value, start = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            start = opening.end()
        else:
            yield value


def _convert_block(block: "types.ContentBlock") -> str | Image:
    if block.type == "text":
        return block.text
    if block.type == "resource":
        return _convert_resource(block.resource)
    if block.type == "resource_link":
        return f"Resource {block.uri}: {block.description or block.name}"
    return _convert_binary(block.data, block.mime_type)


def _convert_resource(resource: Any) -> str | Image:
    if hasattr(resource, "text"):
        return str(resource.text)
    return _convert_binary(resource.blob, resource.mime_type or "binary")


def _convert_binary(encoded: str, kind: str) -> str | Image:
    try:
        data = base64.b64decode(encoded)
        return data.decode(errors="replace") if kind.startswith("text/") else parse_image(data)
    except ValueError as error:
        reason = f": {error}" if kind.startswith("image/") else ""
        return f"[Content of type {kind} is left out{reason}.]"


def _join_parts(parts: Iterable[str | Image], is_error: bool) -> ToolResult:
    lines: list[str] = []
    images: list[Image] = []
    for part in parts:
        if isinstance(part, str):
            lines.append(part)
        elif len(images) < _MAX_IMAGES:
            images.append(part)
            lines.append(f"[Image {len(images)}]")
        else:
            lines.append(f"[An image is left out: a result holds at most {_MAX_IMAGES}.]")
    return ToolResult("\n".join(lines), is_error, images=tuple(images))
