"""Checking an embeddings request, and reading its inputs."""

from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Struct

from soba.core.hub_protocol import Name
from soba.gateway.inbound_request import InboundRequest, InvalidRequest, parse_body

MAX_INPUTS = 2048
MAX_DIMENSIONS = 8192
MAX_INPUT_BYTES = 1 << 20
_MARKER_TOKENS = 2
"""A tokenizer may add one token before a text and one after it."""

Input = str | list[int]
"""One text, or its token ids."""


class EmbeddingsRequest(Struct):
    """A request for the embedding of one input, or of each of several."""

    model: Name
    input: str | list[Any]
    """A text or a list of texts. OpenAI's models also take token ids in place of a text."""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=MAX_DIMENSIONS)] | None = None
    user: Name | None = None

    @property
    def inputs(self) -> list[Input]:
        """The inputs, each of which gets one vector."""
        if isinstance(self.input, str) or (self.input and type(self.input[0]) is int):
            return [cast(Input, self.input)]
        return self.input


def check_request(body: dict[str, Any]) -> InboundRequest:
    """Describe a request, or raise InvalidRequest."""
    if body.get("model") in (None, "", "auto"):
        raise InvalidRequest(
            "`model` must name an embedding model, as vectors from different models cannot be "
            "compared. GET /v1/models lists them."
        )
    fields, known = parse_body(body, EmbeddingsRequest), EmbeddingsRequest.__struct_fields__
    # Other servers' options, such as `input_type` or `truncate`, change the vectors.
    for name, value in body.items():
        if name not in known and value is not None:
            raise InvalidRequest(f"`{name[:100]}` is not served here. Send: {', '.join(known)}.")
    return InboundRequest(
        format="embeddings",
        body=body,
        model=fields.model,
        user=fields.user,
        # No token is shorter than a byte.
        input_tokens=sum(size + _MARKER_TOKENS for size in _checked_sizes(fields.inputs)),
    )


def input_size(one: Input) -> int:
    """The bytes in a text, or the number of token ids."""
    return len(one.encode() if isinstance(one, str) else one)


def _checked_sizes(inputs: list[Input]) -> list[int]:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise InvalidRequest(f"`input` must have from 1 to {MAX_INPUTS:,} items.")
    if not (all(isinstance(one, str) for one in inputs) or all(map(_is_token_ids, inputs))):
        raise InvalidRequest(
            "`input` must be a string, a list of strings, or one or more lists of token ids."
        )
    sizes = list(map(input_size, inputs))
    if (largest := max(sizes)) > MAX_INPUT_BYTES:
        raise InvalidRequest(
            f"`input[{sizes.index(largest)}]` is over {MAX_INPUT_BYTES >> 20} MiB. "
            "Split it into shorter texts."
        )
    return sizes


def _is_token_ids(value: object) -> bool:
    if not (value and isinstance(value, list)):
        return False
    return all(type(token) is int and 0 <= token < 2**31 for token in value)
