"""A session on this machine: configuration, runtime, tools and log, wired together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from soba.config.credentials import known_secrets
from soba.config.loader import Config, StrPath
from soba.config.settings import Mode
from soba.core.errors import ConfigError, ModelError, SessionError
from soba.core.events import Emit, Event, Notice, RunFinished, RunStarted
from soba.core.hub_protocol import Access
from soba.core.images import Image
from soba.core.messages import ToolEffect, UserMessage
from soba.core.models import Reasoning
from soba.core.offers import MachineOffers, RuntimeChoice, RuntimeRequirements
from soba.core.protocols import Approver, ModelRequest, ToolProtocol
from soba.core.results import Result
from soba.core.text import replace_surrogates
from soba.engine.approvals import Approvals
from soba.engine.compaction.handoff import GO_ON
from soba.engine.conversation import Conversation
from soba.engine.run import Run
from soba.engine.run_context import RunContext, RunLimits, RunOutcome, UsageTotals
from soba.engine.run_summary import RunSummary
from soba.runtimes.base import Runtime, RuntimeStatus
from soba.session.agent_context import SessionHost
from soba.session.instructions import Instructions
from soba.session.runtime_selector import SPENT, RuntimeSelector
from soba.session.session_log import SessionLog
from soba.session.toolbox import Toolbox
from soba.snapshots import run_changes
from soba.snapshots.tracker import snapshot_repository
from soba.store.log_entries import RunBegan, RunEnded
from soba.store.run_records import RunRecorder
from soba.store.sessions import new_id, now


class SessionOptions(Struct, frozen=True, kw_only=True):
    """How a session is opened, besides its configuration."""

    tools: Sequence[ToolProtocol] = ()
    approve: Approver | None = None
    resume: str | None = None
    added: Sequence[StrPath] = ()
    save: bool = True
    record: bool = True
    stream: bool = True
    requirements: RuntimeRequirements | None = None
    """With none, the configuration decides the runtime."""
    handoff: bool = False
    fallback: RuntimeRequirements = RuntimeRequirements()
    """With no `wish`, what a hand-off may move to."""
    offers: Callable[[], MachineOffers] | None = None
    """All that may serve, if that is less than what the machine has."""
    choice: RuntimeChoice | None = None
    """The outcome of a match that was made already."""
    name: str | None = None
    """The id of a new session."""
    access: Access | None = None
    """For a routed run: it is confined to the workspace, and has this much of that."""
    like: "LocalSession | None" = None
    """A session whose choices this one starts with: model, reasoning and permission mode."""


@contextlib.asynccontextmanager
async def open_local(config: Config, options: SessionOptions) -> AsyncIterator["LocalSession"]:
    async with contextlib.AsyncExitStack() as stack:
        session = LocalSession(config)
        try:
            await session.open(options, stack)
        except ConfigError as error:
            error.args = (session.secrets.scrub(str(error)),)
            raise
        yield session


class LocalSession:
    toolbox: Toolbox
    transcript: SessionLog
    helm: RuntimeSelector
    conversation: Conversation
    _instructions: Instructions
    _approvals: Approvals
    _options: SessionOptions

    def __init__(self, config: Config) -> None:
        self.config = config
        self.secrets = known_secrets(config)
        self.meter = UsageTotals()
        """The tokens and the cost of the runs that have ended."""
        self.current: Run | None = None
        self._closed = False
        self._steerable = False
        self._unsaid: list[Event] = [
            Notice(code="config", message=warning, level="warning") for warning in config.warnings
        ]

    async def open(self, options: SessionOptions, stack: contextlib.AsyncExitStack) -> None:
        config = self.config
        self._approvals = Approvals(options.approve)
        self._options = replace(options, like=None)
        self.transcript = transcript = SessionLog(
            config, options.resume, options.save, self.notify, options.name
        )
        stack.callback(transcript.close)
        self.conversation = transcript.conversation
        self.toolbox = Toolbox(
            config,
            self.secrets,
            options.added,
            options.tools,
            transcript,
            self.notify,
            options.access,
        )
        stack.push_async_callback(self.toolbox.aclose)
        like = options.like
        self.helm = RuntimeSelector(
            config,
            options.requirements,
            options.fallback,
            options.offers,
            options.stream,
            self.notify,
        )
        await self.helm.start(
            transcript.served_by, like.helm if like else None, options.handoff, options.choice
        )
        stack.push_async_callback(self.helm.aclose)
        if like:
            self.permissions = like.permissions
        workspace, extra = self.toolbox.workspace, config.settings.extra_instructions
        window = self.runtime.context_window
        self._instructions = Instructions(
            workspace, self.toolbox.skills, extra, window, self.notify
        )
        stack.push_async_callback(self._finish)

    @property
    def id(self) -> str:
        return self.transcript.id

    @property
    def runtime(self) -> Runtime:
        return self.helm.runtime

    @property
    def _system(self) -> str:
        servers = self.toolbox.mcp.instructions() if self.toolbox.mcp else ()
        return self.secrets.scrub(self._instructions.prompt(servers))

    @property
    def permissions(self) -> Mode:
        return self.toolbox.permissions.mode

    @permissions.setter
    def permissions(self, mode: Mode) -> None:
        self.toolbox.permissions.mode = mode

    @property
    def cost(self) -> float | None:
        """Of every run since the session was opened, the current one included."""
        costs = [self.meter.cost, self.current.meter.cost if self.current else 0]
        return None if None in costs else sum(filter(None, costs))

    def standing(self) -> RuntimeStatus:
        specs = [tool.spec for tool in self.toolbox.offered()]
        return self.runtime.standing(ModelRequest(self._system, self.conversation.messages, specs))

    def request_reasoning(self, requested: Reasoning) -> None:
        self.helm.request_reasoning(requested)

    async def switch(self, runtime: str, model: str | None) -> None:
        """Go on under another runtime or model. If that cannot be opened, nothing changes."""
        self._require_free()
        await self.helm.switch(runtime, model)

    def steer(self, text: str) -> bool:
        """Give `text` to the current run at its next turn, and say whether there is such a run."""
        if steerable := bool(self._steerable and self.current and not self.current.stopping):
            self.conversation.steering.append(replace_surrogates(self.secrets.scrub(text)))
        return steerable

    def take_notices(self) -> list[Event]:
        """What would otherwise be said at the start of the next run."""
        notices, self._unsaid = self._unsaid, []
        for notice in notices:
            if isinstance(notice, Notice):
                notice.message = self.secrets.scrub(notice.message)
        return notices

    def notify(self, event: Event) -> None:
        """Emit in the current run, or else at the start of the next."""
        (self.current.emit if self.current else self._unsaid.append)(event)

    def cancel(self) -> None:
        if run := self.current:
            run.stop()

    async def run(
        self, prompt: str, listener: Emit | None = None, images: Sequence[Image] = ()
    ) -> Result:
        """If the caller is cancelled, the run still ends in order, with its `run_finished`."""
        if not isinstance(prompt, str) or not prompt.strip():
            raise ConfigError("The task is empty.")
        if images and not self.runtime.supports_images:
            raise ConfigError(f"{self.runtime.model} cannot see images. Choose a model that can.")
        task = UserMessage(replace_surrogates(self.secrets.scrub(prompt)), images=tuple(images))
        return await self._alone(listener, lambda run: self._serve(run, task))

    async def compact(self, listener: Emit | None = None) -> Result:
        async def work(run: Run) -> Result:
            return self._result(
                run, await run.carry_out(self.runtime.compact(self.job(run)), 0), RunSummary()
            )

        return await self._alone(listener, work)

    async def undo(self, *, force: bool = False) -> run_changes.UndoResult:
        shadow = snapshot_repository(self.config, self.toolbox.workspace)
        by = self.id if self.conversation.messages else None
        return await run_changes.undo(shadow, force=force, by=by)

    async def diff(self) -> str:
        return self.secrets.scrub(
            await run_changes.diff(snapshot_repository(self.config, self.toolbox.workspace))
        )

    def _require_free(self) -> None:
        if self._closed:
            raise SessionError("The session is closed.")
        if self.current:
            raise SessionError("The session is busy: wait for its run to end, or cancel it.")

    async def _alone(
        self, listener: Emit | None, work: Callable[[Run], Awaitable[Result]]
    ) -> Result:
        while self.current and self.current.stopping:
            await self.current.over.wait()
        self._require_free()
        run = self.current = Run(listener, self.secrets, new_id())
        caller = asyncio.current_task()
        cancels = caller.cancelling() if caller else 0
        try:
            result = await work(run)
            self.meter.add(result)
        finally:
            self.current = None
            run.over.set()
        if caller and caller.cancelling() > cancels:
            raise asyncio.CancelledError
        if run.listener_error:
            raise run.listener_error
        return result

    async def _serve(self, run: Run, task: UserMessage) -> Result:
        runtime, config, tracker = self.runtime, self.config, self.toolbox.tracker
        receipt, recorder = RunSummary(), None
        if self._options.record:
            full = config.settings.logging == "full"
            recorder = RunRecorder(config.home.runs, run.id, task.text, full=full)
            run.record = recorder.take
        workspace = replace_surrogates(str(config.workspace))
        run.emit(
            RunStarted(
                session_id=self.id, runtime=runtime.id, model=runtime.model, workspace=workspace
            )
        )
        if self.helm.requirements:
            run.emit(self.helm.routed())
        while self._unsaid:
            run.emit(self._unsaid.pop(0))
        self.transcript.on_effect = receipt.note
        began = RunBegan(run.id, now(), runtime.id, runtime.model, runtime.cost_class)
        self.transcript.begin(task.text, began)
        for note in tracker.undo_notes(self.id) if self.conversation.messages else ():
            self.conversation.add(note)
        self.conversation.add(task)
        tracker.begin(run.id, self.id)

        self._steerable = True
        ending = await run.carry_out(self._work(run), config.settings.max_run_minutes)
        self._steerable = False

        await run.outlast(last_look := asyncio.create_task(tracker.end()))
        receipt.note(ToolEffect(changed=last_look.result()))
        result = self._result(run, ending, receipt)
        self.transcript.end(RunEnded(run.id, result))
        if recorder and (failure := recorder.journal.failure):
            message = f"Cannot save the run's record in {config.home.runs}: {failure.strerror}."
            run.emit(Notice(code="storage", message=message, level="warning"))
        run.emit(RunFinished(result=result))
        if recorder:
            recorder.journal.close()
        return result

    async def _work(self, run: Run) -> RunOutcome:
        if self.toolbox.mcp:
            await self.toolbox.mcp.ready()
        self.helm.new_run()
        first = len(self.conversation.messages) == 1
        while True:
            try:
                return await self.runtime.run(self.job(run))
            except ModelError as error:
                # A run that has done something is never started again, only gone on with.
                restart = (
                    not run.has_acted
                    and first
                    and self.helm.requirements
                    and not self._options.choice
                )
                go_on = self._options.handoff and (error.code in SPENT or not run.has_acted)
                if not ((restart or go_on) and await self.helm.move_on(str(error))):
                    raise
            if run.has_acted:
                self.conversation.add(GO_ON)

    def job(self, run: Run) -> RunContext:
        settings = self.config.settings
        for_agent = self.secrets.scrub(self._instructions.for_agent())
        return RunContext(
            system=self._system,
            conversation=self.conversation,
            toolset=self.toolbox.offered,
            approvals=self._approvals,
            bounds=RunLimits(
                settings.max_turns, settings.max_stalled_iterations, settings.max_cost
            ),
            meter=run.meter,
            secrets=self.secrets,
            emit=run.emit,
            host=SessionHost(self.toolbox, self.transcript, for_agent),
        )

    def _result(self, run: Run, ending: RunOutcome, receipt: RunSummary) -> Result:
        changed, checks = receipt.settle(self.toolbox.tracker.without_effect())
        return Result(
            status=ending.status,
            text=run.text,
            error=ending.error,
            usage=run.meter.usage,
            cost=run.meter.cost,
            session_id=self.id,
            runtime=self.runtime.id,
            model=self.runtime.model,
            changed=changed,
            checks=checks,
        )

    async def _finish(self) -> None:
        self._closed = True
        if run := self.current:
            run.stop()
            await run.over.wait()
