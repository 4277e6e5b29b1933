"""The interface's side of a session: opening it, running tasks in it, and answering it."""

import contextlib
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from soba.core import events
from soba.core.approvals import ApprovalRequest, Decision, refusal
from soba.core.errors import SobaError
from soba.core.images import Image
from soba.core.results import Result
from soba.core.version import __version__
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions
from soba.tui import answers, commands
from soba.tui.dialogues import Line, Question
from soba.tui.interface import Interface
from soba.tui.language import _
from soba.tui.status import Status
from soba.tui.view import View

_GO_ON = "Go on."
_CHANGE_STATUS = (events.UsageReported, events.CompactionFinished, events.Notice, events.RunStarted)


class StartupOptions(Struct, frozen=True):
    """What the command line asked for."""

    options: SessionOptions
    task: str = ""
    images: tuple[Image, ...] = ()
    """They go with the first task that is not refused."""
    pick_session: bool = False
    update_is_waiting: bool = False


class SessionController:
    session: LocalSession

    def __init__(self, ui: Interface, opening: StartupOptions) -> None:
        self._ui = ui
        ui.view = View(ui.terminal, ui.live)
        self._opening = opening
        self._options = replace(opening.options, approve=self._approve)
        self._stack = contextlib.AsyncExitStack()
        self._at_limit = False
        self.last: Result | None = None

    async def start(self) -> None:
        await self._open(self._options)
        workspace = str(self._ui.config.workspace).replace(str(Path.home()), "~", 1)
        self._ui.view.say(f"Soba {__version__} · {workspace}", "accent")
        self._ui.view.say(_("F2 model · F4 reasoning · Shift-Tab permissions · @ files · ! shell"))
        if self._opening.update_is_waiting:
            self._ui.view.say(_("A newer Soba is available. To get it: soba update"), "warning")
        self._welcome()

    def begin(self) -> None:
        if self._opening.pick_session:
            self._ui.spawn(self._resume_then_work())
        elif self._opening.task:
            self._ui.spawn(self.say(self._opening.task))

    async def reopen(self, resume: str | None) -> None:
        """Move to a new session or a saved one. The choices made in this one carry over."""
        earlier = self.session
        save = self._options.save or resume is not None
        await self._open(replace(self._options, resume=resume, save=save, like=earlier))
        self._at_limit, self.last, self._ui.live.plan = False, None, ()
        self._ui.view.say(_("Session {id}", id=self.session.id))
        self._welcome()

    async def switch(self, runtime: str, model: str | None) -> None:
        await self.session.switch(runtime, model)
        name = f"{self.session.runtime.id}/{self.session.runtime.model}"
        self._ui.view.say(_("Model: {name}", name=name))

    async def close(self) -> None:
        await self._stack.aclose()
        if self.session.conversation.messages and self._options.save:
            self._ui.view.say(_("To go on: soba -s {id}", id=self.session.id))

    async def say(self, text: str) -> None:
        """Start a run, or steer the one that is under way."""
        ui = self._ui
        if not text.strip():
            if not self._at_limit or ui.work:
                return
            text = _GO_ON
        if self.session.steer(text):
            return
        await ui.alone(_("Working"), lambda: self._run(text))

    def listen(self, event: events.Event) -> None:
        self._ui.view.show(event)
        if isinstance(event, events.RunFinished):
            self.last = event.result
        elif isinstance(event, _CHANGE_STATUS):
            self.refresh()

    def refresh(self) -> None:
        session = self.session
        for notice in session.take_notices():
            self._ui.view.show(notice)
        name = f"{session.runtime.id}/{session.runtime.model}"
        self._ui.status = Status(name, session.standing(), session.cost, session.permissions)
        self._ui.terminal.repaint()

    async def _open(self, options: SessionOptions) -> None:
        stack = contextlib.AsyncExitStack()
        self.session = await stack.enter_async_context(open_local(self._ui.config, options))
        stack, self._stack = self._stack, stack
        self._ui.live.queued = self.session.conversation.steering
        await stack.aclose()

    def _welcome(self) -> None:
        self._ui.view.replay(self.session.conversation.body)
        self.refresh()
        self._ui.terminal.gap()

    async def _resume_then_work(self) -> None:
        from soba.tui.commands.sessions import resume

        unpicked, task = self.session, self._opening.task
        try:
            await resume(self._ui, "")
        finally:
            if self.session is unpicked:
                self._ui.put_back(commands.as_task(task))
        if self.session is not unpicked:
            await self.say(task)

    async def _run(self, text: str) -> None:
        ui = self._ui
        ui.view.user(text)
        self._at_limit = False
        begun = False

        def listen(event: events.Event) -> None:
            nonlocal begun
            if isinstance(event, events.RunStarted):
                begun, self._opening = True, replace(self._opening, images=())
            self.listen(event)

        # What the model never got goes back to the user.
        refused = []
        try:
            result = await self.session.run(text, listen, self._opening.images)
        except SobaError:
            refused = [] if begun else [text]
            raise
        finally:
            steering = self.session.conversation.steering
            if unheard := [*refused, *steering]:
                ui.put_back(commands.as_task("\n".join(unheard)))
                steering.clear()
        if result.error and result.error.code == "max_turns":
            self._at_limit = True
            ui.live.hint = _("Press Enter to go on.")
        elif result.error and result.error.code == "plan_limit":
            ui.spawn(self._offer_another(result.runtime))

    async def _offer_another(self, spent: str) -> None:
        ui = self._ui
        if not (choice := await ui.alone(_("Working"), self.session.helm.suggestion)):
            return
        name = f"{choice.runtime}/{choice.model or 'auto'}"
        title = _(
            "{runtime} has reached its plan's limit. Go on with {next} ({cost})?",
            runtime=spent,
            next=name,
            cost=choice.cost_class,
        )
        ui.terminal.bell()
        if await ui.ask(Question(title, {"y": _("yes"), "n": _("no")})) == "y":
            await self.switch(choice.runtime, choice.model)
            await self.say(_GO_ON)

    async def _approve(self, request: ApprovalRequest) -> Decision:
        scope = {
            "edit": _("yes, and every edit in this session"),
            "command": _("yes, and this exact command for the rest of the session"),
        }.get(request.kind, _("yes, and this tool for the rest of the session"))
        options = {"y": _("yes, once"), "a": scope, "n": _("no, and tell the model why")}
        answer = await self._ui.ask(Question(_("Allow this?"), options))
        if answer not in ("n", None):
            return answers.decision(answer)
        reason = answer and await self._ui.ask(Line(_("Why not? (Enter skips) ")))
        if reason is None:
            self._ui.cancel()
        return refusal(reason or "")
