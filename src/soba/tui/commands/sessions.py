"""`/new` and `/resume`: moving to another session."""

from soba.tui.commands.base import SlashCommand
from soba.tui.language import N_, _
from soba.tui.session_controller import SessionController


async def _new(controller: SessionController, argument: str) -> None:
    await controller.ui.run_exclusive(_("Working"), lambda: controller.reopen(None))


def _session_ids(controller: SessionController) -> list[str]:
    return [summary.id for summary in controller.other_sessions()]


COMMANDS = (
    SlashCommand("new", N_("start a new session"), _new, exclusive=True),
    SlashCommand(
        "resume",
        N_("resume a saved session"),
        SessionController.resume,
        _session_ids,
        exclusive=True,
    ),
)
