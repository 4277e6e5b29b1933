"""Handing the terminal to another program: the user's `!` command, or their editor."""

import os
import shlex
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prompt_toolkit.application import in_terminal
from prompt_toolkit.document import Document

from soba.core.errors import ConfigError
from soba.core.text import replace_surrogates
from soba.system.process import signal_child, start_process, stop_process
from soba.tui.interface import TerminalUI
from soba.tui.language import _

if TYPE_CHECKING:
    from soba.tui.session_controller import SessionController

_EDITORS = ("editor", "nano", "vi")
_GRACE_SECONDS = 1


async def run_shell_command(controller: "SessionController", command: str) -> None:
    """Run the user's `!` command in their own shell and environment. The model is not told."""
    ui = controller.ui
    ui.view.print_user_text(f"!{command}")
    controller.session.restore_protected_paths()

    async def run_program() -> None:
        async with in_terminal():
            shell = os.environ.get("SHELL") or "/bin/sh"
            try:
                code = await _run([shell, "-c", command], ui.config.workspace)
            except (OSError, ValueError) as error:
                raise ConfigError(f"{shell}: {error}") from error
            # Ends a line that the command left open: only then do the spaces reach the next row.
            ui.terminal.output.write_raw(" " * ui.terminal.width + "\r\x1b[K")
        ui.view.print_text(_("exit {code}", code=code), "bad" if code else "muted")
        ui.terminal.blank_line()

    await ui.suspend_for(run_program)


async def edit_draft(ui: TerminalUI) -> None:
    """Open the input in the user's editor.

    The input stays as it was unless the editor succeeds and saves valid UTF-8.
    """
    editor = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip()
    editor = editor or next(filter(shutil.which, _EDITORS), _EDITORS[-1])

    async def run_program() -> None:
        with tempfile.TemporaryDirectory(prefix="soba-") as folder:
            path = Path(folder, "task.md")
            path.write_bytes(replace_surrogates(ui.draft.text).encode())
            async with in_terminal():
                code = await _run([*shlex.split(editor), str(path)], None)
            if code == 0:
                ui.draft.document = Document(path.read_text("utf-8").removesuffix("\n"))

    try:
        await ui.suspend_for(run_program)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{editor}: {error}") from error


async def _run(command: list[str], folder: Path | None) -> int:
    """Run a program and return its exit code as a shell would. Cancelling this ends the program."""
    process = await start_process(*command, cwd=folder)
    try:
        code = await process.wait()
        return code if code >= 0 else 128 - code
    finally:
        if process.returncode is None:
            await stop_process(
                partial(signal_child, process),
                process.wait,
                term_timeout=_GRACE_SECONDS,
                kill_timeout=_GRACE_SECONDS,
                kill_on_cancel=False,
            )
