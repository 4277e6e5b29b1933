"""Noticing a model that goes round in circles."""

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
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: set[int] = set()
        self._streak = 0

    def judge(
        self, calls: Sequence[ToolCall], results: Sequence[ToolMessage]
    ) -> Literal["go on", "warn", "stop"]:
        """Take note of a turn. It makes progress if any call, or any call's result, is new."""
        turn = {
            hash((call.name, _canonical(call.arguments), result.text))
            for call, result in zip(calls, results, strict=True)
        }
        self._streak = self._streak + 1 if turn <= self._seen else 0
        self._seen |= turn
        if not self._limit or self._streak < self._limit:
            return "go on"
        return "warn" if self._streak == self._limit else "stop"


def _canonical(arguments: str) -> bytes:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.encode(msgspec.json.decode(arguments), order="sorted")
    return arguments.encode()
