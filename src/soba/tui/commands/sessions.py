"""Moving between sessions."""

from soba.core import formatting
from soba.store import sessions
from soba.tui.commands import Command
from soba.tui.dialogues import Choice, Picker
from soba.tui.interface import Interface
from soba.tui.language import N_, _

_MOST_LISTED = 200


def _others(ui: Interface) -> list[sessions.SessionSummary]:
    found = sessions.summaries(ui.config.session_folder, _MOST_LISTED, ui.config.workspace)
    return [one for one in found if one.id != ui.conductor.session.id]


async def _new(ui: Interface, argument: str) -> None:
    await ui.alone(_("Working"), lambda: ui.conductor.reopen(None))


async def resume(ui: Interface, wanted: str) -> None:
    if not wanted:
        choices = [
            Choice(s.id, s.title, [formatting.local_time(s.updated), s.id]) for s in _others(ui)
        ]
        if not choices:
            ui.view.say(_("This folder has no other session."))
            return
        heading = (_("First task"), _("Updated"), _("Session"))
        wanted = await ui.ask(Picker(_("Session"), choices, heading))
    if wanted:
        await ui.alone(_("Working"), lambda: ui.conductor.reopen(wanted))


COMMANDS = (
    Command("new", N_("start a new session"), _new, alone=True),
    Command(
        "resume",
        N_("go on with a saved session"),
        resume,
        lambda ui: [s.id for s in _others(ui)],
        alone=True,
    ),
)
