"""Checking the keywords with which an app shapes a session."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from soba.config.validation import convert_or_raise
from soba.core.app_messages import AppMessage
from soba.core.app_options import validate_app_options


class _Keywords(Struct, frozen=True):
    system: str | None = None
    instructions: str | None = None
    builtin_tools: tuple[str, ...] | None = None
    max_turns: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    messages: tuple[AppMessage, ...] | None = None


def parse_app_options(
    system: str | None,
    instructions: str | None,
    builtin_tools: Sequence[str] | None,
    max_turns: int | None,
    messages: Sequence[Mapping[str, str]] | None,
    session: str | None = None,
) -> dict[str, Any]:
    """Return those that are in use, as keywords for `SessionOptions` or a `RunRequest`.

    `session` is the session that they would continue. Raises ConfigError.
    """
    given = {
        "system": system,
        "instructions": instructions,
        "builtin_tools": builtin_tools,
        "max_turns": max_turns,
        "messages": messages,
    }
    if all(value is None for value in given.values()):
        return {}
    keywords = convert_or_raise(given, _Keywords, "The request")
    validate_app_options(keywords, session)
    # An empty one asks for nothing, so it must not keep a run from an older hub or worker.
    keywords = replace(
        keywords, instructions=keywords.instructions or None, messages=keywords.messages or None
    )
    return {name: value for name, value in asdict(keywords).items() if value is not None}
