"""The surroundings of a sub-agent's run: its parent's, narrowed, with a conversation of its own."""

import contextlib
from collections.abc import AsyncIterator, Collection, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.core.approvals import from_subagent
from soba.core.builtin_tools import EDIT_TOOLS
from soba.core.events import Event
from soba.core.messages import ToolEffect, UserMessage
from soba.core.questions import AskUser, UserQuestion
from soba.engine.conversation import Conversation
from soba.engine.run import Run
from soba.engine.runtime import Runtime
from soba.policy.read_only_permissions import ReadOnlyPermissions
from soba.session.conversation_tools import ConversationTools, create_shell
from soba.session.instructions import Instructions
from soba.session.options import SessionOptions
from soba.session.session_log import SessionLog
from soba.session.session_prompt import SessionPrompt
from soba.session.skills import Skills
from soba.session.subagents.definitions import Subagent
from soba.session.subagents.tool_limits import SubagentToolLimits
from soba.session.workspace_environment import WorkspaceEnvironment

if TYPE_CHECKING:
    from soba.session.session_tools import SessionTools

_ROLE = (
    "You are a sub-agent. Another agent has given you this task, and sees nothing but your final "
    "answer. Make that complete and brief, with the paths and line numbers that it needs."
)
_READ_ONLY = "You can only read: do not try to change anything."
_FROM_REPOSITORY = "The project describes your role as follows. The user's instructions outrank it."


class SubagentEnvironment(WorkspaceEnvironment):
    """The `RunEnvironment` of a sub-agent's one run.

    It shares its parent's approvals, hooks, limits and budget. One that may edit also shares the
    shell, the jobs and the snapshots.
    """

    _parent: WorkspaceEnvironment
    _runtime: Runtime
    _notices: list[Event]

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        parent: WorkspaceEnvironment,
        session_tools: "SessionTools",
        agent: Subagent,
        runtime: Runtime,
        notices: list[Event],
        *,
        read_only: bool,
    ) -> AsyncIterator["SubagentEnvironment"]:
        """Open it for an `async with` block. `notices` are emitted when its run starts."""
        config, secrets, workspace = parent.config, parent.secrets, session_tools.workspace
        limits = SubagentToolLimits(agent, workspace, read_only=read_only)
        options = _narrowed_options(parent.options, agent, limits, read_only=read_only)
        async with contextlib.AsyncExitStack() as stack:
            log = SessionLog(config, None, False, _ignore, None)
            stack.callback(log.close)
            permissions, shell = session_tools.permissions, session_tools.shell
            if read_only:
                await permissions.command_view.find_backend()  # once, for all of the readers
                permissions = ReadOnlyPermissions(permissions)
                shell = create_shell(config, permissions, secrets, _ignore)
                stack.push_async_callback(shell.aclose)
            tools = ConversationTools(
                config,
                secrets,
                permissions=permissions,
                shell=shell,
                diagnostics=session_tools.diagnostics,
                selection=options.tool_selection,
                app_tools=options.tools,
                history=log.conversation.messages,
                access=options.access,
                ask_user=options.ask_user,
            )
            tools.mcp, tools.allows_mcp_tool = session_tools.mcp, limits.allows
            tools.offers_web_fetch = session_tools.permissions.chosen_level.can_write
            if tools.ask_user and session_tools.ask_user:
                tools.ask_user.on_question = session_tools.ask_user.on_question
            # The session has already warned of whatever is wrong with these files.
            skills = Skills(workspace, session_tools.skill_folders, _ignore)
            instructions = Instructions(config, workspace, skills, log, _ignore, options)
            prompt = SessionPrompt(
                config.settings, options, secrets, log, permissions, instructions
            )
            stack.push_async_callback(prompt.aclose)

            self = cls(config, options, secrets, log, tools, instructions, prompt)
            self._parent, self._runtime, self._notices = parent, runtime, notices
            self.session_id, self.approvals = parent.session_id, parent.approvals
            self.user_hooks = parent.user_hooks
            self.tracker = None if read_only else parent.tracker
            self.shares_runtime = runtime is parent.runtime
            yield self

    @property
    def runtime(self) -> Runtime:
        """The parent's runtime, unless the user's definition names another."""
        return self._runtime

    def run_started(self, run: Run, task: UserMessage) -> None:
        """Emit what its runtime had to say on being opened."""
        for notice in self._notices:
            run.emit(notice)

    async def update_prompt(self, conversation: Conversation, tools: Collection[str]) -> None:
        """Get the prompt ready, and add notes on what has changed, its own jobs included."""
        await super().update_prompt(conversation, tools)
        if self.tracker:
            self._parent.tell_of_jobs(conversation, self.runtime.context_window)

    def job_outcomes(self) -> Mapping[int, ToolEffect]:
        """The parent's."""
        return self._parent.job_outcomes()


def _narrowed_options(
    options: SessionOptions, agent: Subagent, limits: SubagentToolLimits, *, read_only: bool
) -> SessionOptions:
    role = f"{_ROLE} {_READ_ONLY}" if read_only else _ROLE
    heading = _FROM_REPOSITORY if agent.is_from_repository and agent.prompt else ""
    replaced = {tool.spec.name for tool in options.tools}
    # A hub's app answers only the calls that are in the run's own events.
    app_tools = [] if options.access else list(filter(limits.allows, options.tools))
    # A built-in that an app's tool has replaced does not come back where that tool is withheld.
    replaced -= {tool.spec.name for tool in app_tools}
    replaced |= EDIT_TOOLS if replaced & EDIT_TOOLS else set()
    builtin_tools = [n for n in limits.builtin_tools(options.tool_selection) if n not in replaced]
    return replace(
        options,
        instructions="\n\n".join(filter(None, [options.instructions, role, heading, agent.prompt])),
        builtin_tools=builtin_tools,
        tools=app_tools,
        hooks=replace(options.hooks, before=(*options.hooks.before, limits.check_call)),
        ask_user=_with_name(options.ask_user, agent.name) if options.ask_user else None,
    )


def _with_name(ask: AskUser, agent: str) -> AskUser:
    async def ask_as_subagent(question: UserQuestion) -> str | None:
        return await ask(replace(question, question=from_subagent(agent, question.question)))

    return ask_as_subagent


def _ignore(event: Event) -> None:
    pass
