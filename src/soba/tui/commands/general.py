"""Help, a first AGENTS.md, and leaving."""

from soba.tui.commands import Command, all_commands
from soba.tui.interface import Interface
from soba.tui.language import N_, _

_INIT = (
    "Look through this repository and write AGENTS.md at its root, for a coding agent that is new "
    "to it: what the project is, the exact commands that build, test and lint it, its layout, and "
    "the conventions that the code does not make obvious. Keep it under 60 lines, and state only "
    "what you have checked. If the file exists, improve it and keep what is true."
)
_KEYS = {
    "Enter": N_("send; during a run, steer it at its next turn"),
    "Alt-Enter, Ctrl-J": N_("new line"),
    "Esc, Ctrl-C": N_("cancel the run"),
    "↑ ↓, Ctrl-R": N_("history, and search in it"),
    "Ctrl-G": N_("write in $EDITOR"),
    "F2, F4, Shift-Tab": N_("model, reasoning, permissions"),
    "@path": N_("complete a file's path"),
    "!command": N_("run a command yourself, with no sandbox"),
    "Ctrl-D": N_("leave"),
}


async def _help(ui: Interface, argument: str) -> None:
    rows = {f"/{name}": command.summary for name, command in all_commands().items()}
    ui.view.pairs([(name, _(text)) for name, text in (rows | _KEYS).items()])


async def _init(ui: Interface, argument: str) -> None:
    await ui.conductor.say(f"{_INIT} {argument}".strip())


async def _exit(ui: Interface, argument: str) -> None:
    ui.leave()


COMMANDS = (
    Command("help", N_("list the commands and keys"), _help),
    Command("init", N_("draft AGENTS.md for this project"), _init, lambda ui: ()),
    Command("exit", N_("leave"), _exit),
)
