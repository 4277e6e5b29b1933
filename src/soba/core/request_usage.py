"""What one model request used, as a hub counts it."""

from msgspec import Struct

from soba.core.results import Usage


class RequestUsage(Struct, frozen=True):
    """One request's tokens and cost. By default, neither is known."""

    usage: Usage = Usage()
    """All zero if the tokens are not known."""
    cost: float | None = None
    estimated: bool = False

    def __add__(self, other: "RequestUsage") -> "RequestUsage":
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return RequestUsage(self.usage + other.usage, cost, self.estimated or other.estimated)
