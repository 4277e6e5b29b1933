"""Checking the keywords with which an app shapes a session."""

from collections.abc import Mapping, Sequence
from typing import Any

from soba.config.validation import convert_or_raise
from soba.core.app_messages import AppMessage


def parse_app_options(
    system: str | None,
    instructions: str | None,
    builtin_tools: Sequence[str] | None,
    max_turns: int | None,
    messages: Sequence[Mapping[str, str]] | None,
) -> dict[str, Any]:
    """Return those that are given, as keywords for `SessionOptions` or a `RunRequest`.

    Raises ConfigError.
    """
    given = {
        "system": system,
        "instructions": instructions,
        "builtin_tools": builtin_tools,
        "max_turns": max_turns,
        "messages": messages and convert_or_raise(messages, tuple[AppMessage, ...], "`messages`"),
    }
    return {name: value for name, value in given.items() if value is not None}
