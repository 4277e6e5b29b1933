"""Checking a request's content blocks, and finding what they hold besides text."""

from typing import Any

from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.messages.tool_kinds import is_run_by_app

_PLAIN_TYPES = (
    *("text", "tool_use", "tool_reference", "tool_removal", "browser_state"),
    *("thinking", "redacted_thinking"),
)
_MAX_DEPTH = 3  # a tool's result, a document in it, and that document's content


class ContentChecker:
    """Checks a request's blocks, and collects the strings that are not billed by their length."""

    def __init__(self) -> None:
        self.images: list[str] = []
        self.pdfs: list[str] = []
        self.signatures: list[str] = []

    def check(self, content: Any, depth: int = _MAX_DEPTH) -> None:
        """Raise InvalidRequest for a block that is not served, and shorten each cache marker."""
        if not isinstance(content, list):
            if content is None or isinstance(content, str):
                return
            raise InvalidRequest("`content` must be a string or a list of blocks.")
        if not depth:
            raise InvalidRequest("`content` is nested too deep.")
        for block in content:
            if not isinstance(block, dict):
                raise InvalidRequest("Each block of `content` must be an object with a `type`.")
            shorten_cache_marker(block)
            if block.get("type") != "text":
                self._check_block(block, depth)

    def _check_block(self, block: dict[str, Any], depth: int) -> None:
        match block:
            case {"type": "tool_result" | "search_result"}:
                self.check(block.get("content"), depth - 1)
            case {"type": "image" | "document"}:
                self._check_source(block["type"], block.get("source"), depth)
            case {"type": "thinking", "signature": str(signature)}:
                self.signatures.append(signature)
            case {"type": "tool_addition", "tool": {"type": "tool_reference"}}:
                pass
            case {"type": "tool_addition", "tool": {"definition": dict(tool)}} if is_run_by_app(
                tool
            ):
                shorten_cache_marker(tool)
            case _ if (kind := block.get("type")) not in _PLAIN_TYPES:
                raise InvalidRequest(
                    f"A block of the type `{kind!s:.64}` is not served here. Send text, images, "
                    "documents, thinking, and the calls and results of tools that the app runs."
                )

    def _check_source(self, kind: str, source: Any, depth: int) -> None:
        match kind, source:
            case "image", {"type": "base64", "data": str(data)} | {"type": "url", "url": str(data)}:
                self.images.append(data)
            case "document", {"type": "base64", "data": str(data)}:
                self.pdfs.append(data)
            case "document", {"type": "text"}:
                pass
            case "document", {"type": "content", "content": content}:
                self.check(content, depth - 1)
            case _:
                # A file's id is the key's owner's, and a document at a URL has no known size.
                raise InvalidRequest(
                    f"This {kind}'s `source` is not served here. Send the {kind} itself, as "
                    '{"type": "base64", "media_type": ..., "data": ...}.'
                )


def shorten_cache_marker(holder: dict[str, Any]) -> None:
    """Give a `cache_control` the default lifetime in place, as a longer one has a higher price."""
    if isinstance(holder.get("cache_control"), dict):
        holder["cache_control"] = {"type": "ephemeral"}
