"""A request for a model's reply, in the form that every inbound format is parsed into."""

import base64
from typing import Any

from msgspec import Struct

from soba.core.images import Image, parse_image
from soba.core.messages import Message
from soba.core.models import DefaultReasoning, Reasoning
from soba.core.protocols import ToolSpec
from soba.gateway.inbound_request import InvalidRequest


class ToolChoice(Struct, frozen=True):
    """Which of a request's tools the model may call, and whether it must."""

    allowed: tuple[str, ...] | None = None
    """The names of the permitted tools. None is all of them, and `()` forbids any call."""
    required: bool = False
    parallel: bool = True
    """Whether one reply may make several calls."""


class JsonOutput(Struct, frozen=True):
    """A demand that the answer be JSON."""

    schema: dict[str, Any] | None = None
    """The JSON Schema to meet, or None for any object."""
    name: str = "output"
    strict: bool = False


class GatewayRequest(Struct, frozen=True, kw_only=True):
    """What an app asks of a model, whatever format it came in and whatever wire it leaves on."""

    system: str = ""
    messages: list[Message]
    tools: list[ToolSpec] = []
    strict_tools: frozenset[str] = frozenset()
    """The names of the tools whose arguments the provider is to hold to their schemas."""
    tool_choice: ToolChoice = ToolChoice()
    output: JsonOutput | None = None
    stream: bool = False
    max_output: int | None = None
    temperature: float | None = None
    reasoning: Reasoning = DefaultReasoning()
    sampling: dict[str, Any] = {}
    """The other sampling fields that the app has set, by their names in Chat Completions.

    They are `top_p`, `top_k`, `stop` (a list), `seed`, `frequency_penalty`, `presence_penalty`,
    `logit_bias` and `logprobs`.
    """


def image_from_url(url: str) -> Image:
    """Decode a `data:` URL's image, or raise InvalidRequest."""
    if not url.startswith("data:"):
        raise InvalidRequest("For this model, an image must be in base64, as no URL is fetched.")
    return image_from_base64(url.partition(",")[2])


def image_from_base64(data: str) -> Image:
    """Decode an image, or raise InvalidRequest."""
    try:
        return parse_image(base64.b64decode(data))
    except ValueError as error:
        raise InvalidRequest(f"An image {error}.") from error
