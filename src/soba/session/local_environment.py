"""The surroundings of runs on this machine: a workspace, a session log and run records."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.config.loader import Config
from soba.core.clock import now
from soba.core.errors import ModelError
from soba.core.events import Emit, Event, HostContacted, Notice
from soba.core.messages import ToolEffect, UserMessage
from soba.core.results import Result, set_file_reader
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.engine.approvals import Approvals
from soba.engine.conversation import Conversation
from soba.engine.read_only_notes import add_read_only_note
from soba.engine.run import Run
from soba.engine.run_environment import RunEnvironment
from soba.engine.runtime import Runtime
from soba.routing.failover import may_fail_over
from soba.session.instructions import Instructions
from soba.session.options import SessionOptions
from soba.session.session_log import SessionLog
from soba.session.session_prompt import SessionPrompt
from soba.session.session_tools import SessionTools
from soba.session.subagents.definitions import Subagent
from soba.session.workspace_environment import WorkspaceEnvironment
from soba.store.log_entries import RunEndLogEntry, RunStartLogEntry
from soba.store.run_records import RunRecorder

if TYPE_CHECKING:
    from soba.core.missed_runs import MissedRuns
    from soba.core.planned_input import InputDestination
    from soba.session.job_notes import JobNotes
    from soba.session.runtime_selector import RuntimeSelector
    from soba.session.subagents.scheduler import SubagentScheduler


class LocalRunEnvironment(WorkspaceEnvironment):
    """The `RunEnvironment` of a session on this machine."""

    def __init__(
        self,
        config: Config,
        options: SessionOptions,
        secrets: Secrets,
        log: SessionLog,
        session_tools: SessionTools,
        selector: "RuntimeSelector",
        instructions: Instructions,
        prompt: SessionPrompt,
        pending_notices: list[Event],
        agents: Mapping[str, Subagent],
    ) -> None:
        """Whatever is in `pending_notices` when a run starts is taken out and emitted."""
        super().__init__(config, options, secrets, log, session_tools, instructions, prompt)
        self.session_id = log.id
        self.approvals = Approvals(options.approve)
        self.tracker = session_tools.tracker
        self.missed_runs: MissedRuns | None = None
        """The runs that took place elsewhere, which the next run adds before its task."""
        self._session_tools = session_tools
        self._selector = selector
        self._pending_notices = pending_notices
        self._agents = agents
        self._recorder: RunRecorder | None = None
        self._first_run = False
        self._job_notes = self._create_job_notes() if log.conversation.messages else None
        self._reported_gaps: set[str] = set()

    @property
    def runtime(self) -> Runtime:
        """The session's current runtime."""
        return self._selector.runtime

    async def update_prompt(self, conversation: Conversation, tools: Collection[str]) -> None:
        """Get the prompt ready, and add notes on what has changed, the jobs included."""
        await super().update_prompt(conversation, tools)
        self.tell_of_jobs(conversation, self.runtime.context_window)
        add_read_only_note(conversation, self._session_tools.permissions.read_only_for)

    def input_destination(self) -> "InputDestination | None":
        """The workspace, unless the mode is read-only."""
        from soba.tools.files.input_folder import InputFolder

        permissions = self._session_tools.permissions
        return InputFolder(permissions) if permissions.level.can_write else None

    def model_can_read_files(self) -> bool:
        """Whether the model can call tools, and the app has left it `read` or `bash`."""
        from soba.runtimes.model_runtime import ModelRuntime

        if isinstance(self.runtime, ModelRuntime) and not self.runtime.request_settings.tools:
            return False
        allowed = self.options.builtin_tools
        return allowed is None or not {"read", "bash"}.isdisjoint(allowed)

    def open_record(self, run: Run, task: UserMessage) -> Emit | None:
        """Start the run's file among the run records, unless the session keeps none."""
        if not self.options.record:
            return None
        full = self.config.settings.logging == "full"
        labels = {name: run.mask(value) for name, value in run.inputs.metadata.items()}
        self._recorder = RunRecorder(
            self.config.home.runs, run.id, task.text, full=full, labels=labels
        )
        return self._recorder.write

    def record_late_contact(self, contact: HostContacted) -> None:
        """Add a host that was contacted between runs to the record of the latest."""
        if self._recorder:
            contact.host = self.secrets.scrub(contact.host)
            self._recorder.write_late(contact)

    def run_started(self, run: Run, task: UserMessage) -> None:
        """Emit the waiting notices, log the run's start, and tell the model what has changed."""
        runtime = self.runtime
        if self._selector.requirements:
            run.emit(self._selector.routed_event())
        while self._pending_notices:
            run.emit(self._pending_notices.pop(0))
        self._warn_of_exposed_private_files(run)
        self._session_tools.tracker.keeps_files = run.inputs.keep_files
        began = RunStartLogEntry(run.id, now(), runtime.id, runtime.model, runtime.cost_class)
        self._first_run = not self.conversation.messages
        opening = []
        if self.options.messages and not self._log.has_begun:
            from soba.core.app_messages import opening_messages

            opening = opening_messages(self.options.messages, run.mask)
        self._log.begin_run(task.text, began, opening)
        if not self._first_run:
            for note in self._session_tools.tracker.undo_notes(self.session_id):
                self.conversation.add(note)
            # A note that is known by now goes first, so that the task is the last thing said.
            self._prompt.locate_repository()
            if news := self._prompt.note(self.conversation.messages, self._tool_names()):
                self.conversation.add(news)
            self.tell_of_jobs(self.conversation, runtime.context_window)
        if missed := self.missed_runs:
            from soba.session.missed_runs import catch_up

            self.missed_runs = None
            catch_up(self._log, missed, run.mask)
        purpose = self._session_tools.permissions.read_only_for
        add_read_only_note(self.conversation, purpose, repeat=True)

    async def prepare(self) -> None:
        """Wait for the MCP servers, and let the runtimes that failed earlier be tried again."""
        await super().prepare()
        self._selector.forget_failures()

    def job_outcomes(self) -> Mapping[int, ToolEffect]:
        """How the session's jobs have ended."""
        return self._session_tools.jobs.outcomes()

    async def fail_over(self, run: Run, error: ModelError) -> bool:
        """Move to the next match, if the run may."""
        # A hub that has chosen the runtime also chooses the next, perhaps on another machine.
        is_named = self.options.choice or self.options.starts_as_configured
        matched_here = bool(self._selector.requirements) and not is_named
        allowed = may_fail_over(
            error.code,
            has_acted=run.has_acted,
            new_session=self._first_run and matched_here,
            handoff=self.options.handoff,
        )
        why = f"{self.runtime.id} failed: {error}"
        return allowed and await self._selector.fail_over(why)

    @property
    def may_hand_off(self) -> bool:
        """Whether the session has `handoff`."""
        return self.options.handoff

    async def hand_off(self, why: str) -> bool:
        """Move to the next match, if there is one."""
        return await self._selector.fail_over(f"{why}.")

    def open_child(self, agent: str) -> AbstractAsyncContextManager[RunEnvironment]:
        """Wait until one of the session's sub-agents may run, and open its environment."""
        return self._scheduler.open(agent)

    @cached_property
    def _scheduler(self) -> "SubagentScheduler":
        from soba.session.subagents.scheduler import SubagentScheduler

        return SubagentScheduler(self._agents, self, self._session_tools, self._selector)

    async def run_ended(self, run: Run, result: Result) -> None:
        """Log the result, and warn if the run's record could not be written."""
        if self._job_notes:
            self._job_notes.observe()
        if (jobs := self._session_tools.jobs).end_with_run and jobs.running:
            await run.wait_uncancellable(asyncio.create_task(jobs.stop_all("the run ended")))
        set_file_reader(result, None)
        if run.inputs.keep_files:
            from soba.session.kept_files import keep_files

            await keep_files(self.config.home.state, self._session_tools.tracker, run, result)
        requested = None if self.runtime.model == result.model else self.runtime.model
        self._log.end_run(RunEndLogEntry(run.id, result, requested))
        if self._recorder and (failure := self._recorder.journal.failure):
            folder = self.config.home.runs
            message = f"Cannot save the run's record in {folder}: {failure.strerror}."
            run.emit(Notice(code="storage", message=message, level="warning"))

    def _create_job_notes(self) -> "JobNotes":
        from soba.session.job_notes import JobNotes

        # An after-hook may be there to withhold output, and it does not see a note.
        show_output = not self.hooks.after
        return JobNotes(self._session_tools.jobs, self.conversation, show_output=show_output)

    def tell_of_jobs(self, conversation: Conversation, window: int) -> None:
        """Add to the session's conversation, or a child's, notes on its jobs and their ports."""
        if not self._job_notes and self._session_tools.jobs.started:
            self._job_notes = self._create_job_notes()
        if self._job_notes and (note := self._job_notes.note(conversation, window)):
            conversation.add(replace(note, text=replace_surrogates(self.secrets.scrub(note.text))))
        shell = self._session_tools.shell
        if shell.has_background and (note := shell.ports.note(conversation.messages)):
            conversation.add(note)

    def _warn_of_exposed_private_files(self, run: Run) -> None:
        if (settings := self.config.settings).deny_paths:
            from soba.policy.private_file_gaps import session_gaps

            level = self._session_tools.permissions.level
            for gap in session_gaps(settings, level, self.runtime.id):
                if gap not in self._reported_gaps:
                    self._reported_gaps.add(gap)
                    run.emit(Notice(code="private_files", message=gap, level="warning"))
