"""A session on this machine: configuration, runtime, tools and log, wired together."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from soba.config.credentials import known_secrets
from soba.config.hook_settings import HookSettings
from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.core.accounting import UsageTotals
from soba.core.builtin_tools import TASK
from soba.core.capsule import CompactionCapsule
from soba.core.errors import ConfigError
from soba.core.events import Emit, Event, HostContacted, Notice
from soba.core.images import Image
from soba.core.messages import Message, UserMessage
from soba.core.models import CostClass, Reasoning
from soba.core.offers import RuntimeChoice
from soba.core.results import Result
from soba.core.run_inputs import NO_INPUTS, RunInputs
from soba.core.text import replace_surrogates
from soba.engine.approvals import UnaskedQuestion
from soba.engine.conversation import pair_tool_results
from soba.engine.environment_notes import was_offered_editing
from soba.engine.run import stopped
from soba.engine.run_environment import RunCheck
from soba.engine.runner import Runner
from soba.engine.runtime import RuntimeStatus
from soba.session.branch_controls import BranchControls
from soba.session.choice_controls import ChoiceControls
from soba.session.folder_controls import FolderControls
from soba.session.instructions import Instructions
from soba.session.local_environment import LocalRunEnvironment
from soba.session.options import SessionOptions
from soba.session.plan_controls import PlanControls
from soba.session.prompt_sources import has_command_folders
from soba.session.queue_controls import QueueControls
from soba.session.review_controls import ReviewControls
from soba.session.session_log import SessionLog
from soba.session.session_prompt import SessionPrompt
from soba.session.session_tools import SessionTools
from soba.session.skills import Skills
from soba.session.subagents.definitions import BUILT_IN, SubagentCatalogue
from soba.session.subagents.discovery import find_subagents
from soba.session.subagents.task_tool import TaskTool
from soba.session.workspace_controls import WorkspaceControls

if TYPE_CHECKING:
    from soba.core.missed_runs import MissedRuns
    from soba.session.hooks.session_hooks import SessionHooks
    from soba.session.prompt_commands import PromptCommands
    from soba.session.runtime_selector import RuntimeSelector
    from soba.session.setup_report import SetupReport
    from soba.store.last_run import LastRun
    from soba.store.log_entries import Entry


@contextlib.asynccontextmanager
async def open_local(
    config: Config,
    options: SessionOptions,
    inherit_from: "LocalSession | None" = None,
    *,
    is_fork: bool = False,
) -> AsyncIterator["LocalSession"]:
    """Open a session for an `async with` block. Raises a SobaError if it cannot be used.

    It starts with the model, reasoning and permission mode of `inherit_from`, if that is given.
    It replaces that session, unless it `is_fork` of it.
    """
    async with contextlib.AsyncExitStack() as stack:
        session = LocalSession(config)
        try:
            await session._open(options, inherit_from, stack, is_fork)
        except ConfigError as error:
            error.args = (session.secrets.scrub(str(error)),)
            raise
        yield session


class LocalSession(
    WorkspaceControls,
    BranchControls,
    ChoiceControls,
    FolderControls,
    PlanControls,
    QueueControls,
    ReviewControls,
):
    """One conversation on this machine. Front ends use its public members and its events only."""

    _selector: "RuntimeSelector"
    _environment: LocalRunEnvironment
    _runner: Runner
    _check_command: str | None

    def __init__(self, config: Config) -> None:
        self.config = config
        self.secrets = known_secrets(config)
        self._is_open = False
        self._hooks: SessionHooks | None = None
        self.on_change: Callable[[], None] = lambda: None
        """Called when a job starts or ends, and when `take_notices` has a new notice."""
        self._pending_notices: list[Event] = [
            Notice(code="config", message=warning, level="warning") for warning in config.warnings
        ]

    async def _open(
        self,
        options: SessionOptions,
        inherit_from: "LocalSession | None",
        stack: contextlib.AsyncExitStack,
        is_fork: bool,
    ) -> None:
        config, secrets, notify = self.config, self.secrets, self._notify
        self._options, self._check_command = options, options.check
        self._log = log = SessionLog(config, options.resume, options.save, notify, options.name)
        stack.callback(log.close)
        if inherit_from and is_fork and not options.resume:
            log.start_as_fork_of(inherit_from._log)
        history = log.conversation.messages
        self._session_tools = session_tools = SessionTools(
            config,
            secrets,
            options.added,
            options.tools,
            history,
            notify,
            options.access,
            options.ask_user,
            options.builtin_tools,
        )
        stack.push_async_callback(session_tools.aclose)
        session_tools.tracker.log = log
        session_tools.jobs.on_change = lambda: self.on_change()
        if log.prompt_state:
            session_tools.offers_editing = was_offered_editing(log.prompt_state, history)
        chosen = self._restore_choices(options, inherit_from)
        self._warn_of_rewound_files()
        self.planning = options.plan
        settings = config.settings
        self._skills = skills = Skills(session_tools.workspace, session_tools.skill_folders, notify)
        self._instructions = instructions = Instructions(
            config, session_tools.workspace, skills, log, notify, options
        )
        self._subagents = self._offer_subagents() if options.has_files else SubagentCatalogue({})
        hooks = options.hooks
        options = replace(options, hooks=replace(hooks, before=(skills.check_call, *hooks.before)))
        if options.access is None and (options.hook_functions or settings.hooks != HookSettings()):
            from soba.session.hooks.session_hooks import SessionHooks

            self._hooks = SessionHooks(config, options, log, session_tools, secrets, notify)
            if options.approve:
                options = replace(options, approve=self._hooks.notifying(options.approve))
        self._prompt = prompt = SessionPrompt(
            settings, options, secrets, log, session_tools.permissions, instructions
        )
        stack.push_async_callback(prompt.aclose)
        session_tools.prompt_has_ask_user = prompt.has_ask_user
        # The survey runs while the runtime's modules load and it opens. An agent has no use for it.
        named = options.choice.runtime if options.choice else settings.runtime
        if named not in runtime_entries(settings):
            prompt.start_survey()
        from soba.session.runtime_selector import RuntimeSelector

        self._selector = selector = RuntimeSelector(
            config, options.requirements, options.fallback, options.offers, options.stream, notify
        )
        selector.given = options.runtime
        selector.starts_as_configured = options.starts_as_configured
        earlier = inherit_from._selector if inherit_from else None
        await selector.start(log.served_by, earlier, options.handoff, options.choice, chosen)
        stack.push_async_callback(selector.aclose)
        self._environment = LocalRunEnvironment(
            config,
            options,
            secrets,
            log,
            session_tools,
            selector,
            instructions,
            prompt,
            self._pending_notices,
            self._subagents.agents,
        )
        self._environment.fit_instructions()
        if self._hooks:
            self._environment.user_hooks = self._hooks
            replaced = None if is_fork else inherit_from
            source = "resume" if log.has_begun else "clear" if replaced else "startup"
            self._hooks.start(source, replaced._hooks if replaced else None)
            stack.push_async_callback(self._hooks.aclose)
        self._runner = Runner(self._environment)
        stack.push_async_callback(self._runner.aclose)
        self._is_open = True

    # Runs

    async def run(
        self,
        prompt: str,
        listener: Emit | None = None,
        images: Sequence[Image] = (),
        check: str | None = None,
        inputs: RunInputs = NO_INPUTS,
    ) -> Result:
        """Work on `prompt`. Even if the caller is cancelled, the run ends with `run_finished`.

        `check` is the command that verifies this run, in place of the session's.
        """
        if not isinstance(prompt, str) or not prompt.strip():
            raise ConfigError("The task is empty.")
        if images and not (self.running or self._options.choice):
            may_move = self._options.handoff or not self._log.has_begun
            await self._selector.match_for_images(may_move=may_move)
        self.require_usable(images)
        task = UserMessage(replace_surrogates(self.secrets.scrub(prompt)), images=tuple(images))
        run_check = self._run_check(check or self._check_command)
        self._refuse_during_rewind()
        self._tell_empty_conversation_of_files()
        self._save_choices()
        try:
            return await self._runner.run(task, listener, run_check, inputs)
        finally:
            if not self.running:
                self._skills.run_ended()
                if self._hooks:
                    self._hooks.run_ended()

    def catch_up(self, missed: "MissedRuns | None") -> None:
        """Have the next run first add these runs, which a hub has served elsewhere."""
        self._environment.missed_runs = missed

    def require_usable(self, images: Sequence[Image]) -> None:
        """Raise ConfigError if there are `images`, and the model cannot see them."""
        if images and not self._selector.runtime.supports_images:
            raise ConfigError(f"{self.model} cannot see images. Choose a model that can.")

    async def compact(self, listener: Emit | None = None, focus: str = "") -> Result:
        """Compact the conversation now. `focus` says what the capsule must keep."""
        self._refuse_during_rewind()
        with self._keeping_read_only_note():
            return await self._runner.compact(listener, focus)

    @property
    def running(self) -> bool:
        """Whether a run is under way."""
        return self._runner.current is not None

    def cancel(self) -> None:
        """End the current run, if there is one, from any thread."""
        self._runner.stop()

    def stop_at_limit(self, code: str, message: str) -> None:
        """End the current run with the status `limit`, for a limit that the caller keeps."""
        self._runner.stop(stopped("limit", code, message))

    @property
    def unasked_questions(self) -> Sequence[UnaskedQuestion]:
        """The approval requests that were denied because the session has no approver."""
        return self._environment.approvals.unasked

    def take_notices(self) -> list[Event]:
        """Withdraw and return the notices that would otherwise open the next run."""
        notices, self._pending_notices[:] = self._pending_notices[:], []
        for notice in notices:
            if isinstance(notice, Notice):
                notice.message = self.secrets.scrub(notice.message)
        return notices

    # The conversation

    @contextlib.asynccontextmanager
    async def open_fork(self) -> AsyncIterator["LocalSession"]:
        """Open a copy of this session beside it. The copy is saved if this session is."""
        from soba.store.forks import deleted_on_failure

        await self._wait_until_idle()
        options = replace(
            self._options,
            resume=await self.save_fork() if self._log.is_saved and self._log.has_begun else None,
            name=None,
            plan=self.planning,
            added=self._session_tools.workspace.added,
        )
        async with contextlib.AsyncExitStack() as stack:
            if options.resume:
                stack.enter_context(deleted_on_failure(self.config.session_folder, options.resume))
            opening = open_local(self.config, options, self, is_fork=True)
            yield await stack.enter_async_context(opening)

    @property
    def id(self) -> str:
        """The id by which the session is resumed."""
        return self._log.id

    @property
    def log_path(self) -> Path:
        """The session's log file, which exists from the first run on if the session is saved."""
        return self._log.path

    @property
    def messages(self) -> Sequence[Message]:
        """All that is in the model's window. If there is a capsule, the first is its text."""
        return self._log.conversation.messages

    def logged_messages(self) -> list[Message]:
        """Every message of the session, including those that compaction has removed."""
        return pair_tool_results(self._log.messages())

    def last_run(self) -> "LastRun | None":
        """The latest run as the log has it, with its result. Compaction does not change it."""
        from soba.store.last_run import read_last_run

        return read_last_run(self._log.lines_from_end())

    def entries_from_end(self) -> "Iterator[Entry]":
        """The log's messages, and the starts and ends of its runs, the newest first."""
        from soba.store.last_run import entries_from_end

        return entries_from_end(self._log.lines_from_end())

    @property
    def capsule(self) -> CompactionCapsule | None:
        """The summary that stands in for compacted history, if there is one."""
        return self._log.conversation.capsule

    @property
    def totals(self) -> UsageTotals:
        """The tokens and the cost of the runs that have ended since the session was opened."""
        return self._runner.totals

    @property
    def cost(self) -> float | None:
        """The cost since the session was opened, the current run included. None is unknown."""
        current = self._runner.current
        costs = [self.totals.cost, current.totals.cost if current else 0]
        return None if None in costs else sum(filter(None, costs))

    @property
    def cost_estimated(self) -> bool:
        """Whether part of `cost` is an estimate."""
        current = self._runner.current
        return self.totals.estimated or bool(current and current.totals.estimated)

    # The runtime and its settings

    @property
    def runtime_id(self) -> str:
        """The id of the runtime that serves the next run."""
        return self._selector.runtime.id

    @property
    def model(self) -> str:
        """The model that serves the next run, or `auto` if an agent chooses."""
        return self._selector.runtime.model

    @property
    def cost_class(self) -> CostClass:
        """Who pays for the next run."""
        return self._selector.runtime.cost_class

    @property
    def context_window(self) -> int:
        """The model's context window, in tokens."""
        return self._selector.runtime.context_window

    def runtime_status(self) -> RuntimeStatus:
        """How the next request would be made: its reasoning, size and limits."""
        return self._runner.runtime_status()

    async def switch(self, runtime_id: str, model: str | None) -> None:
        """Continue under another runtime or model. If that cannot be opened, nothing changes."""
        self._runner.require_idle()
        await self._selector.switch(runtime_id, model)
        self._keep_chosen_model()
        self._environment.fit_instructions()

    async def suggest_runtime(self) -> RuntimeChoice | None:
        """The best replacement for a runtime that has just failed, for a person to confirm."""
        return await self._selector.suggestion()

    def request_reasoning(self, requested: Reasoning) -> None:
        """Set the reasoning from the next request on."""
        self._selector.request_reasoning(requested)

    @property
    def auto_compact(self) -> bool:
        """Whether Soba compacts before the window is full."""
        return self._selector.runtime.auto_compact

    @auto_compact.setter
    def auto_compact(self, enabled: bool) -> None:
        self._selector.runtime.auto_compact = enabled

    def chosen_settings(self) -> dict[str, Any]:
        """The settings that can be changed inside a session, as they stand, by dotted key."""
        chosen: dict[str, Any] = {"permissions": self.permissions}
        if self.runtime_status().limits:  # an agent compacts by itself
            chosen["compaction.auto"] = self.auto_compact
        if self._selector.reasoning:
            chosen["reasoning"] = msgspec.to_builtins(self._selector.reasoning)
        if self._selector.switched:
            chosen |= {"runtime": self.runtime_id, "model": self.model}
        return chosen

    # The set-up

    @cached_property
    def commands(self) -> "PromptCommands":
        """The slash commands that expand to a prompt."""
        from soba.session.prompt_commands import PromptCommands

        return PromptCommands(self.config, self._session_tools, self._skills)

    def report_setup(self, *, only_in_repository: bool = False) -> "SetupReport":
        """Say what is in force and what is not imported. See `setup_report.report_setup`."""
        from soba.session.setup_report import report_setup

        files = [*self._instructions.files(), *self._skills.files(), *self._subagents.files]
        if has_command_folders(self.config.home, self._session_tools.workspace):
            files += self.commands.files()
        return report_setup(self.config, files, only_in_repository=only_in_repository)

    def _offer_subagents(self) -> SubagentCatalogue:
        """Find the sub-agents and add the `task` tool, unless the app has left that out."""
        tools = self._session_tools
        if not tools.is_offered(TASK):
            return SubagentCatalogue({})
        found = find_subagents(self.config.home, tools.workspace)
        tools.task = TaskTool(found.agents, tools.permissions)
        tools.task_is_wanted |= found.agents != BUILT_IN
        for warning in found.warnings:
            self._notify(Notice(code="agent", message=warning, level="warning"))
        return found

    def _run_check(self, given: str | None) -> RunCheck | None:
        """The check of a run: the `given` command, or else the setting's, if there is either."""
        settings = self.config.settings
        command = given or settings.check_command
        if not command or self._session_tools.permissions.read_only_for:
            return None
        return RunCheck(
            command=command,
            always=bool(given),
            attempts=settings.check_attempts,
            timeout_seconds=settings.bash_max_timeout_seconds,
            shell=self._session_tools.shell,
        )

    def _notify(self, event: Event) -> None:
        """Emit in the current run, or else at the start of the next."""
        if self._is_open and self._runner.current:
            self._runner.current.emit(event)
        elif isinstance(event, HostContacted) and self._is_open:  # there may be no next run
            self._environment.record_late_contact(event)
        else:
            self._pending_notices.append(event)
            self.on_change()
