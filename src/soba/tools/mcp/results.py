"""Converting an MCP server's results into text and images for a model."""

import base64
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from soba.core.images import Image, parse_image
from soba.core.protocols import ToolResult

if TYPE_CHECKING:
    from mcp import types

_MAX_IMAGES = 8


def convert_call_result(result: "types.CallToolResult") -> ToolResult:
    """Convert the result of an MCP tool call, with a note for content that a model cannot take."""
    parts = [_convert_block(block) for block in result.content]
    # Where there is text, the protocol has it repeat the structured content.
    if result.structured_content is not None and all(b.type != "text" for b in result.content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return _join_parts(parts, result.is_error)


def convert_resource_result(result: "types.ReadResourceResult") -> ToolResult:
    """Convert the contents of an MCP resource into a tool result."""
    return _join_parts(map(_convert_resource, result.contents), False)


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
