"""Finding what a request needs of a model, whatever its format."""

import functools
from collections.abc import Iterator
from typing import Any

from soba.gateway.inbound_request import InboundRequest
from soba.routing.model_needs import ModelNeeds

# Only these surely reach the model as text. Others hold files, signatures and options.
_PROMPT_FIELDS = ("system", "instructions", "messages", "input")
_TEXT_FIELDS = ("content", "text", "output", "arguments")
_SLICE_CHARACTERS = 65_536
_MAX_CHARACTERS_PER_TOKEN = 16
_MAX_COUNTED_TOKENS = 1_100_000
"""Counting holds up the hub's event loop. A model with a larger window decides for itself."""


def request_needs(request: InboundRequest) -> ModelNeeds:
    """Describe what a model must be able to do to answer a request."""
    if request.format == "embeddings":  # each input has the window to itself
        return ModelNeeds(embeddings=True)
    return ModelNeeds(
        images=request.image_count > 0,
        tools=request.has_tools,
        most_tokens=request.input_tokens,
        fewest_tokens=functools.cache(lambda: fewest_input_tokens(request.body)),
    )


def fewest_input_tokens(body: dict[str, Any]) -> int:
    """Return a count that a conversation's tokens exceed: about one for each word of its text.

    Tools, images, files and earlier reasoning are left out, as providers count them differently.
    """
    if _lets_provider_shorten(body):
        return 0
    total = 0
    for text in _text_slices(body):
        words = text.split()
        total += max(len(words), sum(map(len, words)) // _MAX_CHARACTERS_PER_TOKEN)
        if total > _MAX_COUNTED_TOKENS:
            break
    return total


def _lets_provider_shorten(body: dict[str, Any]) -> bool:
    match body:
        case {"truncation": "auto"}:
            return True
        case {"context_management": {"edits": list(edits)}}:
            kinds = (edit.get("type") for edit in edits if isinstance(edit, dict))
            return any(str(kind).startswith("clear_tool_uses") for kind in kinds)
    return False


def _text_slices(body: dict[str, Any]) -> Iterator[str]:
    """Yield the text in slices, as the words of a large text would take many times its memory."""
    pending = [body.get(field) for field in _PROMPT_FIELDS]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            for start in range(0, len(value), _SLICE_CHARACTERS):
                yield value[start : start + _SLICE_CHARACTERS]
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict) and value.get("type") != "reasoning":
            pending += [value[field] for field in _TEXT_FIELDS if field in value]
