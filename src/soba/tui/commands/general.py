"""`/init`, which drafts an AGENTS.md, and `/exit`."""

from soba.tui.commands.base import SlashCommand
from soba.tui.language import N_
from soba.tui.session_controller import SessionController

_INIT_PROMPT = (
    "Look through this repository and write AGENTS.md at its root, for a coding agent that is new "
    "to it: what the project is, the exact commands that build, test and lint it, its layout, and "
    "the conventions that the code does not make obvious. Keep it under 60 lines, and state only "
    "what you have checked. If the file exists, improve it and keep what is true."
)


async def _init(controller: SessionController, argument: str) -> None:
    await controller.send(f"{_INIT_PROMPT} {argument}".strip())


async def _exit(controller: SessionController, argument: str) -> None:
    controller.ui.exit()


COMMANDS = (
    SlashCommand("init", N_("draft AGENTS.md for this project"), _init, lambda controller: ()),
    SlashCommand("exit", N_("leave"), _exit),
)
