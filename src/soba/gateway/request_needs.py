"""Finding what a request needs of a model, whatever its format."""

import functools
from typing import Any

from soba.gateway.inbound_request import InboundRequest
from soba.routing.model_needs import ModelNeeds

# Only these surely reach the model as text. Others hold files, signatures and options.
_PROMPT_FIELDS = ("system", "instructions", "messages", "input")
_TEXT_FIELDS = ("content", "text", "output", "arguments")
_SLICE_CHARACTERS = 65_536
_MAX_CHARACTERS_PER_TOKEN = 16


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
    total, pending = 0, [body.get(field) for field in _PROMPT_FIELDS]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            total += _fewest_tokens(value)
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict) and value.get("type") != "reasoning":
            pending += [value[field] for field in _TEXT_FIELDS if field in value]
    return total


def _fewest_tokens(text: str) -> int:
    total = 0
    # In slices, as the words of a large text would take many times its memory.
    for start in range(0, len(text), _SLICE_CHARACTERS):
        words = text[start : start + _SLICE_CHARACTERS].split()
        total += max(len(words), sum(map(len, words)) // _MAX_CHARACTERS_PER_TOKEN)
    return total
