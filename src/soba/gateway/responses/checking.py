"""Checking a Responses request, and finding what it needs of a model."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from soba.core.hub_protocol import Name
from soba.gateway.inbound_request import (
    InboundRequest,
    InvalidRequest,
    check_item_counts,
    estimate_input_tokens,
    parse_body,
)
from soba.gateway.pdf_pages import page_tokens
from soba.gateway.responses.events import Item
from soba.gateway.responses.item_references import resolve_references
from soba.gateway.responses.provider_tools import TOOL_LIST_ITEMS, ProviderToolFilter

_MAX_ITEMS = {"input": 100_000, "tools": 2048, "include": 64}
_REWRITTEN_TOOL_TOKENS = 72
_WHOLE_CONVERSATION = "Send the whole conversation in `input`, with each earlier `output`."
_NEEDS_STORAGE = {
    "previous_response_id": _WHOLE_CONVERSATION,
    "conversation": _WHOLE_CONVERSATION,
    "background": "Leave it out, and set `stream` for a long answer.",
    "prompt": "Send the prompt's text in `instructions` or `input`.",
}
# Rejected, because they have a provider do more work than a budget has reserved.
_UNSUPPORTED_FIELDS = ("context_management", "moderation")
_CALLS = ("function", "custom_tool", "local_shell", "shell", "apply_patch", "computer")
_ITEM_TYPES = (
    *("message", "agent_message", "reasoning", "compaction", "tool_search_call", *TOOL_LIST_ITEMS),
    *(f"{kind}_call{suffix}" for kind in _CALLS for suffix in ("", "_output")),
)


class ResponsesRequest(Struct):
    """The fields of a response's request that the hub reads. Most others go to the model."""

    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1)]
    model: Name = "auto"
    user: Name | None = None
    instructions: str | None = None
    stream: bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    include: list[str] | None = None


def check_request(body: dict[str, Any]) -> InboundRequest:
    """Describe a request, or raise InvalidRequest.

    In the result's body, `input` is a list of whole items that each have a `type`, and no tool is
    one that a provider would run.
    """
    check_item_counts(body, _MAX_ITEMS)
    _check_fields(body)
    fields = parse_body(body, ResponsesRequest)
    _check_reasoning(fields.reasoning or {})
    given = fields.input
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    items = [_checked_item(item) for item in resolve_references(given)]
    tool_filter = ProviderToolFilter()
    body = tool_filter.apply(body | {"input": items, "stream": bool(fields.stream)})
    images = [url for item in items for url in _image_urls(item)]
    pages = page_tokens(part.get("file_data") for item in items for part in _parts(item))
    rewriting = tool_filter.rewritten * _REWRITTEN_TOOL_TOKENS
    return InboundRequest(
        format="responses",
        body=body,
        model=fields.model,
        user=fields.user,
        stream=bool(fields.stream),
        input_tokens=estimate_input_tokens(body, images) + pages + rewriting,
        limit_fields=("max_output_tokens",),
        image_count=len(images),
        has_tools=tool_filter.kept > 0,
        forces_tool_call=_forces_tool_call(fields.tool_choice),
        ignored_tools=tuple(tool_filter.ignored),
    )


def _check_fields(body: dict[str, Any]) -> None:
    for field, advice in _NEEDS_STORAGE.items():
        if body.get(field):
            raise InvalidRequest(f"`{field}` is not served, as nothing is stored here. {advice}")
    for field in _UNSUPPORTED_FIELDS:
        if body.get(field):
            raise InvalidRequest(f"`{field}` is not served here. Leave it out.")


def _check_reasoning(reasoning: dict[str, Any]) -> None:
    if reasoning.get("mode") not in (None, "standard") or reasoning.get("experimental"):
        raise InvalidRequest(
            "`reasoning.mode` and `reasoning.experimental` are not served. Use `reasoning.effort`."
        )


def _forces_tool_call(choice: str | dict[str, Any] | None) -> bool:
    if isinstance(choice, dict):
        return choice.get("type") != "allowed_tools" or choice.get("mode") == "required"
    return choice == "required"


def _checked_item(item: Item) -> Item:
    kind = item.get("type") or "message"
    if kind not in _ITEM_TYPES:
        raise InvalidRequest(
            f"An item of the type `{str(kind)[:64]}` is not served in `input`. "
            "Send messages, reasoning, and the calls and outputs of your own tools."
        )
    if kind == "message" and not (item.get("role") and item.get("content") is not None):
        raise InvalidRequest("A message in `input` needs a `role` and `content`.")
    match item.get("environment"):
        case None | {"type": "local"}:
            pass
        case _:
            raise InvalidRequest("A provider's containers are not served. Use a local shell.")
    for part in _parts(item):
        if part.get("file_id") or part.get("file_url"):
            raise InvalidRequest(
                "`file_id` and `file_url` are not served, as no file is stored or fetched here. "
                "Send a `data:` URL in `image_url` or `file_data`."
            )
    return item | {"type": kind}


def _parts(item: Item) -> Iterator[Item]:
    """Yield the parts of a message or of a tool's output."""
    for value in (item.get("content"), item.get("output")):
        parts = value if isinstance(value, list) else [value]
        yield from (part for part in parts if isinstance(part, dict))


def _image_urls(item: Item) -> Iterator[str]:
    for part in _parts(item):
        match part:
            case {"type": "input_image" | "computer_screenshot", "image_url": str(url)}:
                yield url
