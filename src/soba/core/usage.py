"""The token counts of a request or a run."""

from msgspec import Struct


class Usage(Struct, frozen=True):
    """Token counts. Cache counts are inside `input_tokens`, reasoning inside `output_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, f) + getattr(other, f) for f in self.__struct_fields__))
