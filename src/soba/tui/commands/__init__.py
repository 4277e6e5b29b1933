"""Slash commands. Each module here holds one group, in its `COMMANDS`."""

import functools
import importlib
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError
from soba.tui.language import _

if TYPE_CHECKING:
    from soba.tui.interface import Interface

_GROUPS = ("general", "sessions", "models", "runtimes", "context", "changes", "settings", "mcp")


class Command(Struct, frozen=True):
    name: str
    summary: str
    run: Callable[["Interface", str], Awaitable[None]]
    arguments: Callable[["Interface"], Iterable[str]] | None = None
    """What completion offers after the name. With None, the command takes nothing there."""
    alone: bool = False
    """It needs the session to itself, and so is refused during a run."""
    whole: bool = False
    """It changes files, so the start of its name does not stand for it."""


@functools.cache
def all_commands() -> dict[str, Command]:
    modules = (importlib.import_module(f"{__name__}.{group}") for group in _GROUPS)
    return {command.name: command for module in modules for command in module.COMMANDS}


def is_command(text: str) -> bool:
    """A task can start with a path, which has a second slash or a dot."""
    return bool(re.match(r"/[\w-]*(\s|$)", text))


def is_known(text: str) -> bool:
    return text.startswith("/") and text[1:].partition(" ")[0] in all_commands()


def as_task(text: str) -> str:
    """`text` for the input, where a leading space keeps it from being run, even from history."""
    return f" {text}" if text.startswith("!") or is_command(text) else text


async def execute(ui: "Interface", text: str, *, echo: bool) -> None:
    name, *argument = text[1:].split(maxsplit=1) or ["help"]
    commands = all_commands()
    if echo:
        ui.view.user(text)
    begun = [one.name for one in commands.values() if one.name.startswith(name) and not one.whole]
    if name not in commands and len(begun) != 1:
        ui.put_back(text)
        near = (
            f" {', '.join(f'/{one}' for one in begun)}?" if begun else did_you_mean(name, commands)
        )
        unknown = _("There is no command /{name}.", name=name) + near
        raise ConfigError(f"{unknown} " + _("To send it as a task, put a space before it."))
    command = commands[name if name in commands else begun[0]]
    if command.alone and ui.work and not ui.work.cancelling():
        raise ConfigError(
            _("/{name} cannot be used during a run. Wait, or press Esc.", name=command.name)
        )
    if argument and not command.arguments:
        ui.view.warn(_("/{name} takes no text, so that is left out.", name=command.name))
    await command.run(ui, "".join(argument))
    if echo:
        ui.terminal.gap()


def one_of(word: str, allowed: Iterable[str]) -> str:
    names = {name.lower(): name for name in allowed}
    if word.lower() not in names:
        raise ConfigError(_("Choose one of: {choices}", choices=", ".join(names.values())))
    return names[word.lower()]
