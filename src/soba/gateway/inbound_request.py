"""An app's request as it arrived, with what routing and budgets need to know about it."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from soba.core.accounting import estimate_tokens
from soba.core.budget import IMAGE_TOKENS
from soba.core.errors import SobaError
from soba.core.hub_protocol import ApiFormatName

T = TypeVar("T")


class InvalidRequest(SobaError):
    """No model could serve the request as it is. The app gets a 400 with this message."""

    code = "invalid_request"


class InboundRequest(Struct, frozen=True, kw_only=True):
    """A request that its format's `check_request` has accepted."""

    format: ApiFormatName
    body: dict[str, Any]
    model: str
    user: str | None
    stream: bool = False
    input_tokens: int
    """What a budget reserves for the input. See `estimate_input_tokens`."""
    limit_fields: tuple[str, ...] = ()
    """The fields of `body` that can limit the output. A budget adds the first if none is set."""
    image_count: int = 0
    has_tools: bool = False
    forces_tool_call: bool = False
    ignored_tools: tuple[str, ...] = ()
    """The types of the offered tools that a provider would run itself, which are left out."""


def parse_body(body: Any, kind: type[T]) -> T:
    """Convert a body to `kind`, or raise InvalidRequest with the field that does not fit."""
    try:
        return msgspec.convert(body, kind, strict=False)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid: {error}.") from error


def check_item_counts(body: dict[str, Any], limits: Mapping[str, int]) -> None:
    """Raise InvalidRequest if one of these fields holds more items than its limit."""
    for field, most in limits.items():
        if isinstance(items := body.get(field), list | dict) and len(items) > most:
            raise InvalidRequest(f"`{field}` may have {most:,} items at most.")


def estimate_input_tokens(body: dict[str, Any], images: Iterable[str] = ()) -> int:
    """Count a token for every three bytes of a body, and a fixed number for each image.

    `images` are the strings in the body that hold an image's data or address.
    """
    sizes = [len(image) for image in images]
    return estimate_tokens(len(msgspec.json.encode(body)) - sum(sizes)) + IMAGE_TOKENS * len(sizes)
