"""The limits on the options with which an app shapes a session, in process and on a hub."""

from collections.abc import Sequence
from typing import Protocol

from soba.core.app_messages import AppMessage
from soba.core.builtin_tools import BUILTIN_TOOLS
from soba.core.errors import ConfigError

MAX_PROMPT_CHARACTERS = 100_000
MAX_MESSAGES = 10_000
MAX_MESSAGES_BYTES = 4 << 20
_MAX_SHOWN_NAME = 64


class AppOptions(Protocol):
    """The options, as a run request has them."""

    @property
    def system(self) -> str | None:
        """The system prompt, in place of Soba's own."""

    @property
    def instructions(self) -> str | None:
        """Text to add to the system prompt."""

    @property
    def builtin_tools(self) -> Sequence[str] | None:
        """The names of the built-in tools to offer, if not all."""

    @property
    def messages(self) -> Sequence[AppMessage] | None:
        """An earlier conversation."""


def validate_app_options(options: AppOptions, session: str | None = None) -> None:
    """Raise ConfigError unless `options` are within their limits, for a run in `session`."""
    for name, text in ("system", options.system), ("instructions", options.instructions):
        if text and len(text) > MAX_PROMPT_CHARACTERS:
            raise ConfigError(
                f"`{name}` has {len(text):,} characters, "
                f"and the limit is {MAX_PROMPT_CHARACTERS:,}."
            )
    if options.system is not None and not options.system.strip():
        raise ConfigError("`system` is blank. Leave it out to keep Soba's own prompt.")
    for name in options.builtin_tools or ():
        if name not in BUILTIN_TOOLS:
            raise ConfigError(
                f"`builtin_tools` has {name[:_MAX_SHOWN_NAME]!r}, which is not one of Soba's "
                f"tools. They are: {', '.join(BUILTIN_TOOLS)}."
            )
    if options.messages:
        _validate_messages(options.messages, session)


def _validate_messages(messages: Sequence[AppMessage], session: str | None) -> None:
    if session is not None:
        raise ConfigError(
            "`messages` begins a new session, and `session` continues one. Drop one of the two."
        )
    if len(messages) > MAX_MESSAGES:
        raise ConfigError(
            f"`messages` has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}."
        )
    if sum(len(message.content.encode()) for message in messages) > MAX_MESSAGES_BYTES:
        raise ConfigError(f"`messages` has over {MAX_MESSAGES_BYTES >> 20} MiB of text.")


def lowered_turn_limit(owners: int, asked: int | None) -> int:
    """The limit on turns for a run from a hub. The owner's 0 is unlimited, as is a result of 0."""
    return min(filter(None, [owners, asked]), default=0)
