"""Detecting a model that keeps repeating the same tool calls with the same results."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from soba.core.messages import ToolCall, ToolMessage

WARNING = (
    "You are repeating tool calls and getting the same results. Do something different, "
    "or stop and say what blocks you. One more such turn ends the run."
)


class StallDetector:
    """Counts consecutive turns without progress: it warns at `limit`, and stops after one more.

    A limit of 0 turns it off.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: set[int] = set()
        self._streak = 0

    def observe_turn(
        self, calls: Sequence[ToolCall], results: Sequence[ToolMessage]
    ) -> Literal["continue", "warn", "stop"]:
        """Record a turn, and return what the loop should do next.

        A turn makes progress if any call, or any call's result, is new.
        """
        turn = {
            hash((call.name, _canonical_json(call.arguments), result.text))
            for call, result in zip(calls, results, strict=True)
        }
        self._streak = self._streak + 1 if turn <= self._seen else 0
        self._seen |= turn
        if not self._limit or self._streak < self._limit:
            return "continue"
        return "warn" if self._streak == self._limit else "stop"


def _canonical_json(arguments: str) -> bytes:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.encode(msgspec.json.decode(arguments), order="sorted")
    return arguments.encode()
