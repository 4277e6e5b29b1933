"""Checking a Messages request, and finding what it needs of a model."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from soba.core.accounting import TYPICAL_BYTES_PER_TOKEN, estimate_tokens
from soba.core.budget import IMAGE_TOKENS
from soba.core.hub_protocol import Name
from soba.gateway.inbound_request import (
    InboundRequest,
    InvalidRequest,
    check_item_counts,
    estimate_input_tokens,
    parse_body,
)
from soba.gateway.messages.betas import BETAS_FIELD
from soba.gateway.messages.content_blocks import ContentChecker, shorten_cache_marker
from soba.gateway.messages.errors import ThreadUnsupported
from soba.gateway.messages.tool_kinds import split_tools
from soba.gateway.pdf_pages import count_pages

_MAX_ITEMS = {"messages": 100_000, "tools": 2048, "stop_sequences": 2048, BETAS_FIELD: 256}
# Only these go further. Other fields could make a provider spend more than the request was matched
# for, or route it elsewhere.
_KEPT_FIELDS = (
    *("model", "messages", "system", "max_tokens", "stream", "tools", "tool_choice"),
    *("temperature", "top_p", "top_k", "stop_sequences", "thinking", "output_config"),
    *("output_format", "cache_control", "context_management", BETAS_FIELD),
)
# Rejected, because dropping them silently would change the answer, or where it is made.
_UNSUPPORTED_FIELDS = {
    "container": "Run the code in a tool of the app's.",
    "mcp_servers": "Call the server from the app, and send its tools in `tools`.",
    "thread": "Send the whole conversation in `messages`.",
    "resumption": "Send the whole conversation in `messages`.",
    "compaction": "Ask the model for a summary in a message.",
    "fallbacks": "Send the request again with the other model.",
    "speed": "Leave it out, for the standard speed and price.",
    "inference_geo": "Name a runtime in `model` that is in the region.",
}
_DEFAULT_VALUES = {"speed": "standard", "inference_geo": "global"}
# Claude Code opens the system prompt with this line, which differs between requests, so that a
# server's prompt cache would never hold anything after it.
_BILLING_LINE = "x-anthropic-billing-header:"
# Claude Code's `user_id` names its installation and its session, and so none of an app's users.
_CLAUDE_CODE_ID = re.compile(r'\{"device_id":|user_[0-9a-f]{64}_account_')
_TYPICAL_IMAGE_TOKENS = 1600
_TYPICAL_PAGE_TOKENS = 3000


class InputMessage(Struct):
    """One turn of a Messages request."""

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]] = ""


class MessageMetadata(Struct):
    """Who a Messages request is for. The Soba-User header takes its place."""

    user_id: str | None = None


class CountTokensRequest(Struct, kw_only=True):
    """The fields of a Messages request that make up the model's input."""

    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    model: Name = "auto"
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    """The fields of a Messages request that the hub reads. Anthropic's others go to the model."""

    max_tokens: Annotated[int, Meta(gt=0, lt=2**31)]
    stream: bool | None = None
    metadata: MessageMetadata | None = None


def with_headers(body: dict[str, Any], headers: Mapping[str, str]) -> dict[str, Any]:
    """Apply a request's headers to its body, which is all that a worker is sent."""
    if betas := headers.get("anthropic-beta"):
        body = body | {BETAS_FIELD: betas.replace(",", " ").split()}
    return body | {"metadata": None} if headers.get("soba-user") else body


def check_request(body: dict[str, Any]) -> InboundRequest:
    """Describe a request, or raise InvalidRequest. Its body has only what may reach a provider."""
    check_item_counts(body, _MAX_ITEMS)
    fields = parse_body(body, MessagesRequest)
    kept, ignored_tools, content = _check_input(body, fields)
    kept |= {"max_tokens": fields.max_tokens, "stream": bool(fields.stream)}
    # A page is reserved for as an image is, and each PDF already counts as one.
    more_pages = max(count_pages(content.pdfs) - len(content.pdfs), 0)
    tokens = estimate_input_tokens(kept, content.images + content.pdfs) + more_pages * IMAGE_TOKENS
    return InboundRequest(
        format="messages",
        body=kept,
        model=fields.model,
        user=_user(fields.metadata),
        stream=bool(fields.stream),
        input_tokens=tokens,
        limit_fields=("max_tokens",),
        image_count=len(content.images),
        has_tools=bool(fields.tools),
        forces_tool_call=(fields.tool_choice or {}).get("type") in ("any", "tool"),
        ignored_tools=ignored_tools,
    )


def count_tokens(body: dict[str, Any]) -> int:
    """Estimate a request's typical input tokens without any model, or raise InvalidRequest."""
    check_item_counts(body, _MAX_ITEMS)
    kept, _, content = _check_input(body, parse_body(body, CountTokensRequest))
    inputs = [kept[key] for key in ("system", "messages", "tools") if key in kept]
    unread = sum(map(len, content.images + content.pdfs + content.signatures))
    return (
        estimate_tokens(len(msgspec.json.encode(inputs)) - unread, TYPICAL_BYTES_PER_TOKEN)
        + len(content.images) * _TYPICAL_IMAGE_TOKENS
        + count_pages(content.pdfs) * _TYPICAL_PAGE_TOKENS
    )


def _check_input(
    body: dict[str, Any], fields: CountTokensRequest
) -> tuple[dict[str, Any], tuple[str, ...], ContentChecker]:
    """Return the body to pass on, the types of the tools that it lacks, and what it holds."""
    for field, advice in _UNSUPPORTED_FIELDS.items():
        if body.get(field) and body[field] != _DEFAULT_VALUES.get(field):
            kind = ThreadUnsupported if field == "thread" else InvalidRequest
            raise kind(f"`{field}` is not served here. {advice}")
    kept = {key: body[key] for key in _KEPT_FIELDS if body.get(key) is not None}
    if "context_management" in kept:
        _check_context_edits(kept["context_management"])
    if BETAS_FIELD in kept:
        parse_body(kept[BETAS_FIELD], list[str])
    ignored_tools: tuple[str, ...] = ()
    if "tools" in kept:
        kept["tools"], ignored_tools = split_tools(fields.tools or [], fields.tool_choice)
    if system := _without_billing_line(kept.pop("system", "")):
        kept["system"] = system
    for holder in (kept, *kept.get("tools", ())):
        shorten_cache_marker(holder)
    content = ContentChecker()
    content.check(system)
    for message in kept["messages"]:
        content.check(message.get("content"))
    return kept, ignored_tools, content


def _check_context_edits(management: Any) -> None:
    edits = parse_body(management, dict[str, list[dict[str, Any]]]).get("edits", ())
    for kind in (str(edit.get("type")) for edit in edits):
        if not kind.startswith("clear_"):  # a compaction is a second request, with its own bill
            raise InvalidRequest(
                f"`{kind:.64}` in `context_management` is not served here. Only the `clear_` edits "
                "are. Ask the model for a summary in a message."
            )


def _without_billing_line(system: Any) -> Any:
    match system:
        case str() if system.startswith(_BILLING_LINE):
            return system.partition("\n")[2].lstrip()
        case [{"text": str(text)} as first, *others] if text.startswith(_BILLING_LINE):
            rest = _without_billing_line(text)
            return [first | {"text": rest}, *others] if rest else others
    return system


def _user(metadata: MessageMetadata | None) -> str | None:
    if not (metadata and metadata.user_id) or _CLAUDE_CODE_ID.match(metadata.user_id):
        return None
    try:
        return str(msgspec.convert(metadata.user_id, Name))
    except ValueError as error:
        raise InvalidRequest(
            f"`metadata.user_id` is not a valid user: {error}. To name the user, send the "
            "Soba-User header, which takes its place."
        ) from error
