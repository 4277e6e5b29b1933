"""The interface's side of a session: opening it, sending it tasks, and showing its events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from soba.config.loader import with_saved_answers
from soba.core import events, formatting
from soba.core.command_text import CommandLineTask, split_command_text
from soba.core.images import Image
from soba.core.version import __version__
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions
from soba.session.rewind_result import RewindPoint
from soba.store import sessions
from soba.store.session_lookup import find_session
from soba.tui.approval_dialog import ask_for_approval
from soba.tui.dialogs import PickerDialog, PickerItem
from soba.tui.environment_notice import announce_withheld_variables
from soba.tui.history_view import show_history
from soba.tui.input_queue import InputQueue
from soba.tui.input_syntax import escape_as_task
from soba.tui.interface import TerminalUI
from soba.tui.language import _
from soba.tui.rewinding import show_rewind
from soba.tui.status_line import StatusLine
from soba.tui.task_sender import TaskSender
from soba.tui.user_questions import ask_user
from soba.tui.view import View

_MAX_LISTED_SESSIONS = 200
_STATUS_EVENTS = (events.UsageReported, events.CompactionFinished, events.Notice, events.RunStarted)


class StartupOptions(Struct, frozen=True):
    """What the command line asked the interface to start with."""

    options: SessionOptions
    task: CommandLineTask = CommandLineTask()
    images: tuple[Image, ...] = ()
    """Attached to the first task that is not refused."""
    pick_session: bool = False
    fork_picked: bool = False
    """Whether to continue in a copy of the session that is picked."""
    rewind: int | None = None
    """How many prompts to go back before the task."""
    update_is_available: bool = False


class SessionController:
    """Owns the open session, sends it the user's input, and shows its events in `ui`."""

    session: LocalSession

    def __init__(
        self, ui: TerminalUI, startup: StartupOptions, enter: Callable[[str], Awaitable[None]]
    ) -> None:
        """`enter` handles a follow-up as if the user had just entered it."""
        self.ui = ui
        ui.view = View(ui.terminal, ui.live)
        self._startup, self._enter = startup, enter
        approve = partial(ask_for_approval, ui, lambda: self.session.cancel())
        self._options = replace(startup.options, approve=approve, ask_user=partial(ask_user, ui))
        self._stack = contextlib.AsyncExitStack()
        self.queue = InputQueue(ui, lambda: self.session, enter)
        self._tasks = TaskSender(
            ui, lambda: self.session, self.queue, self.on_event, self.switch, startup.images
        )
        self._undelivered: list[str] = []

    async def start(self) -> None:
        """Open the first session, and print the banner and the end of its history."""
        await self._open(self._options)
        setup = await asyncio.to_thread(self.session.report_setup)
        workspace = str(self.ui.config.workspace).replace(str(Path.home()), "~", 1)
        self.ui.view.print_text(f"Soba {__version__} · {workspace}", "accent")
        self.ui.view.print_text(
            _("F2 model · F4 reasoning · Shift-Tab permissions · @ files · ! shell")
        )
        if self._startup.update_is_available:
            self.ui.view.print_text(
                _("A newer Soba is available. To get it: soba update"), "warning"
            )
        if summary := setup.summary(_):
            self.ui.view.print_text(summary)
        announce_withheld_variables(self.ui)
        self._show_session()

    def start_initial_task(self) -> None:
        """Start, in the background, what the command line asked for."""
        startup = self._startup
        if startup.pick_session or startup.rewind or startup.task.text:
            self.queue.spawn_ahead(self._follow_command_line())

    async def warn_of_commands(self) -> None:
        """Say which of the user's and the project's commands are left out or have lost a name."""
        await self.session.commands.refresh()

    async def reopen(self, resume: str | None) -> None:
        """Move to the saved session `resume`, or to a new one. The user's choices carry over."""
        earlier, self.ui.config = self.session, with_saved_answers(self.ui.config)
        self._options = replace(self._options, added=earlier.added_folders)
        save = self._options.save or resume is not None
        await self._open(replace(self._options, resume=resume, save=save, plan=False), earlier)
        self._tasks.at_turn_limit, self.ui.live.plan = False, ()
        self.ui.view.print_text(_("Session {id}", id=self.session.id))
        self._show_session()

    async def resume(self, session_id: str, *, fork: bool = False) -> None:
        """Move to a saved session, or a copy. With an empty id, let the user pick or back out."""
        ui = self.ui
        if not session_id:
            choices = [
                PickerItem(s.id, s.title, [formatting.local_time(s.updated), s.id])
                for s in self.other_sessions()
            ]
            if not choices:
                ui.view.print_text(_("This folder has no other session."))
                return
            heading = (_("First task"), _("Updated"), _("Session"))
            session_id = await ui.ask(PickerDialog(_("Session"), choices, heading))
        if session_id:
            move = self._reopen_in_fork if fork else self.reopen
            await ui.run_exclusive(_("Working"), lambda: move(session_id))

    def offer_again(self, point: RewindPoint, more_images: tuple[Image, ...] = ()) -> None:
        """Put a prompt that was rewound back in the input, with its images."""
        ui, images = self.ui, (*point.images, *more_images)
        self._tasks.images, self._tasks.at_turn_limit = images, False
        ui.return_to_input(point.prompt if point.is_command else escape_as_task(point.prompt))
        if images:
            ui.view.print_text(_("Images attached to the next task: {n}", n=len(images)))

    def other_sessions(self) -> list[sessions.SessionSummary]:
        """List this workspace's latest saved sessions, without the open one."""
        config = self.ui.config
        saved = sessions.list_sessions(
            config.session_folder, _MAX_LISTED_SESSIONS, config.workspace
        )
        return [summary for summary in saved if summary.id != self.session.id]

    async def switch(self, runtime: str, model: str | None) -> None:
        """Move the session to another runtime or model, and print which it now uses."""
        await self.session.switch(runtime, model)
        name = f"{self.session.runtime_id}/{self.session.model}"
        self.ui.view.print_text(_("Model: {name}", name=name))

    async def close(self) -> None:
        """Close the session and, if it was saved, print the command that resumes it."""
        await self._close_session(self.session, self._stack)
        if self.session.messages and self._options.save:
            self.ui.view.print_text(_("To go on: soba -s {id}", id=self.session.id))

    async def send(self, text: str) -> None:
        """Start a run with `text`, or steer the run that is under way. See `TaskSender.send`."""
        await self._tasks.send(text)

    async def send_command(self, text: str) -> bool:
        """Like `send`, if `text` names a command file, a skill or an MCP prompt. Say if it does."""
        return await self._tasks.send_command(text)

    def on_event(self, event: events.Event) -> None:
        """Show one of the session's events, and update the queue and the status line from it."""
        match event:
            case events.Notice(code="not_steered"):
                self._undelivered.append(event.message)
                return
            case events.Notice(code="steered"):
                self.queue.delivered(event.message)
            case events.RunStarted():
                self.queue.run_started()
            case events.RunFinished():
                if self._undelivered or event.result.status != "completed":
                    self.queue.return_follow_ups()
                self.queue.return_messages(self._undelivered)
                self._undelivered.clear()
        self.ui.view.show(event)
        if isinstance(event, _STATUS_EVENTS):
            self.refresh()

    def refresh(self) -> None:
        """Show the session's pending notices, and recompute the status line."""
        session = self.session
        name = f"{session.runtime_id}/{session.model}"
        self.ui.status = StatusLine(
            name,
            session.runtime_status(),
            session.cost,
            session.permissions,
            planning=session.planning,
            cost_estimated=session.cost_estimated,
        )
        self._show_notices_and_jobs()

    def _show_notices_and_jobs(self) -> None:
        for notice in self.session.take_notices():
            self.ui.view.show(notice)
        if self.ui.status:
            running = sum(job.running for job in self.session.jobs())
            self.ui.status = replace(self.ui.status, jobs=running)
        self.ui.terminal.request_repaint()

    async def _reopen_in_fork(self, session_id: str) -> None:
        from soba.store.forks import deleted_on_failure, fork_session

        folder = self.ui.config.session_folder
        fork_id = fork_session(find_session(folder, session_id))
        with deleted_on_failure(folder, fork_id):
            await self.reopen(fork_id)

    async def _open(self, options: SessionOptions, earlier: LocalSession | None = None) -> None:
        stack = contextlib.AsyncExitStack()
        self.session = await stack.enter_async_context(open_local(self.ui.config, options, earlier))
        stack, self._stack = self._stack, stack
        self.ui.live.queued = self.session.queued_messages
        self.session.on_change = self._show_notices_and_jobs
        if earlier:
            await self._close_session(earlier, stack)

    async def _close_session(self, session: LocalSession, stack: contextlib.AsyncExitStack) -> None:
        session.on_change = lambda: None
        await stack.aclose()
        for notice in session.take_notices():  # such as of the jobs that it has stopped
            self.ui.view.show(notice)

    def _show_session(self) -> None:
        show_history(self.ui.view, self.session)
        self.refresh()
        self.ui.terminal.blank_line()

    async def _follow_command_line(self) -> None:
        """Pick a session, rewind it and send the task. If a step is not done, the task waits."""
        ui, startup, task = self.ui, self._startup, self._startup.task
        is_ready = False
        try:
            if startup.pick_session:
                initial = self.session
                await self.resume("", fork=startup.fork_picked)
                if self.session is initial:
                    return
                self.session.planning = startup.options.plan
                self.refresh()
            if startup.rewind and not await ui.run_exclusive(_("Working"), self._rewind_at_start):
                return
            is_ready = True
        finally:
            if not is_ready:
                ui.return_to_input(escape_as_task(task.text))
        name = (split_command_text(task.text) or [""])[0] if task.may_be_command else ""
        # As plain text, either would start a run that can write.
        if name and self._is_plan_or_review(name):
            await self._enter(task.text)
        elif task.text:
            await self._tasks.send_from_command_line(task)

    def _is_plan_or_review(self, name: str) -> bool:
        from soba.session.command_catalog import built_in_key

        return built_in_key(name) in ("plan", "review") and self.session.commands.is_built_in(name)

    async def _rewind_at_start(self) -> bool:
        """Go back as `--rewind` says. With no task, that prompt returns to the input."""
        n, ui, session = self._startup.rewind or 1, self.ui, self.session
        points = await session.rewind_points()
        show_rewind(ui, session, await session.rewind(n))
        if not self._startup.task.text:
            self.offer_again(points[n - 1], self._startup.images)
        ui.terminal.blank_line()
        return True
