"""The definition of a slash command, and the check of its argument."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.core.errors import ConfigError
from soba.tui.language import _

if TYPE_CHECKING:
    from soba.tui.session_controller import SessionController


class SlashCommand(Struct, frozen=True):
    """A command that the user types as `/name`. `run` is given the text after the name."""

    name: str
    summary: str
    run: Callable[["SessionController", str], Awaitable[None]]
    argument_choices: Callable[["SessionController"], Iterable[str]] | None = None
    """What completion offers after the name. With None, the command takes no argument."""
    exclusive: bool = False
    """Whether it needs the session to itself, and so is refused during a run."""
    needs_full_name: bool = False
    """Whether a prefix of the name is not enough to run it, as for one that changes files."""


def one_of(word: str, allowed: Iterable[str]) -> str:
    """Return the allowed word that matches `word` in any case, or raise ConfigError."""
    names = {name.lower(): name for name in allowed}
    if word.lower() not in names:
        raise ConfigError(_("Choose one of: {choices}", choices=", ".join(names.values())))
    return names[word.lower()]
