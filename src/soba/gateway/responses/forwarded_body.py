"""What of a request is passed on to a provider that speaks Responses itself."""

import hashlib
import itertools
from typing import Any

from soba.gateway.provider_state import is_encoded_state
from soba.gateway.responses.events import Item
from soba.gateway.responses.parsing import INCLUDE_LOGPROBS
from soba.models.request_settings import RequestSettings

# Only these are forwarded. Other fields could make a provider spend more than the request was
# matched for, route it elsewhere, or store it.
_FORWARDED_FIELDS = (
    *("instructions", "stream", "tool_choice", "parallel_tool_calls", "text", "max_output_tokens"),
    *("temperature", "top_p", "top_logprobs", "truncation", "prompt_cache_key"),
)
_REASONING_FIELDS = ("effort", "summary", "generate_summary", "context")


def forwarded_body(body: dict[str, Any], settings: RequestSettings) -> dict[str, Any]:
    """Return what to send for a checked body. The provider is told to store nothing."""
    sent = {key: body[key] for key in _FORWARDED_FIELDS if body.get(key) is not None}
    sent |= {"model": settings.model, "store": False, "input": _input(body["input"], settings)}
    if body["tools"]:
        sent["tools"] = body["tools"]
    if reasoning := body.get("reasoning"):
        sent["reasoning"] = {key: reasoning[key] for key in _REASONING_FIELDS if key in reasoning}
    # Always asked for, as a client that expects storage would send back only the reasoning's id.
    include = ["reasoning.encrypted_content"] if settings.send_provider_state else []
    if INCLUDE_LOGPROBS in (body.get("include") or ()):
        include.append(INCLUDE_LOGPROBS)
    return sent | {"include": include} if include else sent


def _input(items: list[Item], settings: RequestSettings) -> list[Item]:
    """Return the items without any reasoning or id that the provider would have to look up."""
    sent: list[Item] = []
    for is_reply, group in itertools.groupby(items, _is_from_model):
        kept = [item for item in group if item["type"] != "reasoning" or _is_whole(item, settings)]
        while kept and kept[-1]["type"] == "reasoning":  # rejected if nothing follows it
            kept.pop()
        # Given the id of a reply's item, a provider demands the reasoning that went with it.
        is_signed = is_reply and any(map(_is_encrypted_reasoning, kept))
        sent += (_with_safe_id(item, is_signed) for item in kept)
    return sent


def _with_safe_id(item: Item, is_signed: bool) -> Item:
    if item["type"] == "reasoning" and not _is_encrypted_reasoning(item):
        # Servers demand an id here, and the app's own could name something that they have stored.
        return item | {"id": f"rs_{hashlib.sha256(str(item.get('id')).encode()).hexdigest()[:32]}"}
    return {key: value for key, value in item.items() if key != "id" or (value and is_signed)}


def _is_encrypted_reasoning(item: Item) -> bool:
    return item["type"] == "reasoning" and bool(item.get("encrypted_content"))


def _is_from_model(item: Item) -> bool:
    kind: str = item["type"]
    return kind == "reasoning" or kind.endswith("_call") or item.get("role") == "assistant"


def _is_whole(reasoning: Item, settings: RequestSettings) -> bool:
    """Whether a reasoning item holds its own content, in a form that a provider has written."""
    if encrypted := reasoning.get("encrypted_content"):
        return settings.send_provider_state and not is_encoded_state(encrypted)
    return bool(reasoning.get("content"))
