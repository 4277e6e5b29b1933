"""Checking a Chat Completions request, and finding what it needs of a model."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict

from soba.core.hub_protocol import Name
from soba.gateway.chat.tools import own_tools, parse_tool_choice, provider_tool_types
from soba.gateway.inbound_request import (
    InboundRequest,
    InvalidRequest,
    check_item_counts,
    estimate_input_tokens,
    parse_body,
)
from soba.gateway.pdf_pages import page_tokens

_MAX_ITEMS = {"messages": 100_000, "tools": 2048, "stop": 2048, "logit_bias": 2048}
# Rejected, because dropping them silently would change the answer.
_UNSUPPORTED_FIELDS = ("functions", "function_call", "audio", "prediction", "web_search_options")


class ChatCompletionRequest(Struct):
    """The fields of a chat completion that the hub reads. OpenAI's others go to the model."""

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    model: Name = "auto"
    user: Name | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None


class _Flags(Struct):
    parallel_tool_calls: bool | None = None


def check_request(body: dict[str, Any]) -> InboundRequest:
    """Describe a request, or raise InvalidRequest."""
    check_item_counts(body, _MAX_ITEMS)
    fields = parse_body(body, ChatCompletionRequest)
    # Parsing takes "false" and "null" as those values, and so must whatever reads the body later.
    checked = asdict(fields) | asdict(parse_body(body, _Flags))
    body = {key: checked.get(key, value) for key, value in body.items()}
    if field := next((key for key in _UNSUPPORTED_FIELDS if body.get(key)), None):
        raise InvalidRequest(f"`{field}` is not served here.")
    if (ignored := provider_tool_types(body)) and not own_tools(body):
        raise InvalidRequest(
            f"A tool that the provider runs, such as `{ignored[0]}`, is not served here. "
            "Send a `function` tool, and run it in the app."
        )
    images, pages = _images_and_page_tokens(fields.messages)
    return InboundRequest(
        format="chat",
        body=body,
        model=fields.model,
        user=fields.user,
        stream=bool(fields.stream),
        input_tokens=estimate_input_tokens(body, images) + pages,
        limit_fields=("max_tokens", "max_completion_tokens"),
        image_count=len(images),
        has_tools=bool(fields.tools),
        forces_tool_call=parse_tool_choice(body).required,
        ignored_tools=ignored,
    )


def _images_and_page_tokens(messages: list[dict[str, Any]]) -> tuple[list[str], int]:
    """Return each image's URL, and what to reserve for the pages of PDFs.

    Raises InvalidRequest for a reference to what a provider stores.
    """
    images, files = [], []
    for message in messages:
        if message.get("audio"):
            raise InvalidRequest("A message's `audio` is not served here. Send its transcript.")
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            match part:
                case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                    images.append(url)
                case {"file": {"file_id": file_id}} | {"file_id": file_id} if file_id:
                    raise InvalidRequest("A `file_id` is not served here. Send `file_data`.")
                case {"file": {"file_data": data}}:
                    files.append(data)
    return images, page_tokens(files)
