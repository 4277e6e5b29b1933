"""What the last run changed."""

import os

from soba.core import formatting
from soba.core.text import escape_control_characters
from soba.snapshots import run_changes
from soba.snapshots.tracker import snapshot_repository
from soba.tui.commands import Command, one_of
from soba.tui.dialogues import Question
from soba.tui.interface import Interface
from soba.tui.language import N_, _

_MOST_LINES = 2000


async def _diff(ui: Interface, argument: str) -> None:
    patch = await ui.alone(_("Working"), lambda: ui.conductor.session.diff())
    lines = [
        line for line in (patch or "").splitlines() if not line.startswith(("diff ", "index "))
    ]
    ui.view.diff((line[:2000] for line in lines[:_MOST_LINES]), 0)
    if len(lines) > _MOST_LINES:
        ui.view.say(_("For all of it, run: soba runs diff"))


async def _undo(ui: Interface, word: str) -> None:
    force = bool(word and one_of(word, ["--force"]))

    async def work() -> run_changes.UndoResult | None:
        return await ui.conductor.session.undo(force=force) if await _is_meant(ui) else None

    if undone := await ui.alone(_("Working"), work):
        if undone.restored:
            ui.view.say(
                _("Restored: {paths}", paths=escape_control_characters(", ".join(undone.restored))),
                "good",
            )
        if undone.removed:
            ui.view.say(
                _("Removed: {paths}", paths=escape_control_characters(", ".join(undone.removed))),
                "good",
            )
        if undone.run.caveat:
            ui.view.warn(undone.run.caveat)
        facts = {"id": undone.run.run_id, "folder": undone.kept_in}
        ui.view.say(_("Undid run {id}. What it replaced is in {folder}", **facts))


async def _is_meant(ui: Interface) -> bool:
    """Ask if the folder's latest run is another session's, and again if a later one has come."""
    session, agreed = ui.conductor.session, None
    shadow = snapshot_repository(ui.config, session.toolbox.workspace)
    while True:
        async with shadow.held():
            run = await run_changes.load(shadow, None)
        if run.session_id == session.id or run.run_id == agreed:
            return True
        paths = ", ".join(os.fsdecode(change.path) for change in run.changes)
        ui.view.say(_("Changed: {paths}", paths=formatting.one_line(paths, 500)), "accent")
        title = _("The last run here, {id}, is another session's. Undo it?", id=run.run_id)
        if await ui.ask(Question(title, {"y": _("yes"), "n": _("no")})) != "y":
            return False
        agreed = run.run_id


COMMANDS = (
    Command("diff", N_("show what the last run changed"), _diff, alone=True),
    Command(
        "undo",
        N_("put back what the last run changed"),
        _undo,
        lambda ui: ["--force"],
        alone=True,
        whole=True,
    ),
)
