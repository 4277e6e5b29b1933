"""Vectors in the form in which they reach the hub: little-endian 32-bit floats."""

import struct
from collections.abc import Sequence

from msgspec import Struct

from soba.core.hub_protocol import Count

FLOAT_BYTES = 4


class VectorBatch(Struct, frozen=True):
    """The vectors of consecutive inputs. In JSON each is base64, and so counts as one value."""

    model: str
    vectors: list[bytes]
    tokens: Count | None = None
    """The inputs' tokens, if the provider reported them."""


def pack_vector(numbers: Sequence[float]) -> bytes:
    """Pack a vector. Raises OverflowError for a number that 32 bits cannot hold."""
    return struct.pack(f"<{len(numbers)}f", *numbers)


def unpack_vector(vector: bytes) -> tuple[float, ...]:
    """Return the numbers of a packed vector."""
    return struct.unpack(f"<{len(vector) // FLOAT_BYTES}f", vector)
