"""`/diff` and `/undo`: showing and reverting what the last run changed."""

import re

from soba.core import formatting
from soba.core.text import escape_control_characters
from soba.snapshots.undo import UndoResult
from soba.tui.commands.base import SlashCommand, one_of
from soba.tui.dialogs import QuestionDialog
from soba.tui.language import N_, _
from soba.tui.session_controller import SessionController

_MAX_DIFF_LINES = 2000


async def _diff(controller: SessionController, argument: str) -> None:
    ui = controller.ui
    patch = await ui.run_exclusive(_("Working"), lambda: controller.session.diff())
    # The `diff` line repeats the `---` line, but is the only name of an empty or binary file.
    patch = re.sub(r"(?m)^diff .*\n(?=(?:(?!diff ).*\n){0,4}--- )", "", patch or "")
    lines = [line for line in patch.splitlines() if not line.startswith("index ")]
    ui.view.print_diff((line[:2000] for line in lines[:_MAX_DIFF_LINES]), 0)
    if len(lines) > _MAX_DIFF_LINES:
        ui.view.print_text(_("For all of it, run: soba runs diff"))


async def _undo(controller: SessionController, word: str) -> None:
    ui = controller.ui
    force = bool(word and one_of(word, ["--force"]))

    async def work() -> UndoResult | None:
        return (
            await controller.session.undo(force=force) if await _confirm_undo(controller) else None
        )

    if undone := await ui.run_exclusive(_("Working"), work):
        if undone.restored:
            ui.view.print_text(
                _("Restored: {paths}", paths=escape_control_characters(", ".join(undone.restored))),
                "good",
            )
        if undone.removed:
            ui.view.print_text(
                _("Removed: {paths}", paths=escape_control_characters(", ".join(undone.removed))),
                "good",
            )
        if undone.run.caveat:
            ui.view.print_warning(undone.run.caveat)
        facts = {"id": undone.run.run_id, "folder": undone.backup_folder}
        ui.view.print_text(_("Undid run {id}. What it replaced is in {folder}", **facts))


async def _confirm_undo(controller: SessionController) -> bool:
    """Return whether to undo, asking first if the workspace's latest run is another session's.

    If a later run arrives while the user answers, the question is asked again.
    """
    ui = controller.ui
    session, confirmed_run = controller.session, None
    while True:
        run = await session.last_changes()
        if run.session_id == session.id or run.run_id == confirmed_run:
            return True
        paths = ", ".join(run.paths)
        ui.view.print_text(_("Changed: {paths}", paths=formatting.one_line(paths, 500)), "accent")
        title = _("The last run here, {id}, is another session's. Undo it?", id=run.run_id)
        if await ui.ask(QuestionDialog(title, {"y": _("yes"), "n": _("no")})) != "y":
            return False
        confirmed_run = run.run_id


COMMANDS = (
    SlashCommand("diff", N_("show what the last run changed"), _diff, exclusive=True),
    SlashCommand(
        "undo",
        N_("put back what the last run changed"),
        _undo,
        lambda controller: ["--force"],
        exclusive=True,
        needs_full_name=True,
    ),
)
