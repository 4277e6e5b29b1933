"""What a session's runs and its sub-agents' have in common: a workspace, a prompt and tools."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from soba.config.loader import Config
from soba.core.messages import UserMessage
from soba.core.protocols import ToolProtocol
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.engine.conversation import Conversation
from soba.engine.run_context import AgentRuntimeContext, RunLimits
from soba.engine.run_environment import RunEnvironment
from soba.session.conversation_tools import ConversationTools
from soba.session.instructions import Instructions
from soba.session.options import SessionOptions
from soba.session.session_log import SessionLog
from soba.session.session_prompt import SessionPrompt


class WorkspaceEnvironment(RunEnvironment):
    """The `RunEnvironment` of one conversation that works in a folder on this machine."""

    def __init__(
        self,
        config: Config,
        options: SessionOptions,
        secrets: Secrets,
        log: SessionLog,
        tools: ConversationTools,
        instructions: Instructions,
        prompt: SessionPrompt,
    ) -> None:
        super().__init__(log.conversation, secrets, RunLimits.from_settings(config.settings))
        if turns := options.max_turns:
            from soba.core.app_options import lowered_turn_limit

            owners = self.limits.turns if options.access else 0
            self.limits = replace(self.limits, turns=lowered_turn_limit(owners, turns))
        self.workspace = replace_surrogates(str(config.workspace))
        self.hooks = options.hooks
        self.permissions = tools.permissions
        self.budget = options.budget
        self.before_step = options.before_step
        self.config = config
        self.options = options
        self._log = log
        self._tools = tools
        self._instructions = instructions
        self._prompt = prompt

    def fit_instructions(self) -> None:
        """Size the instructions for the window, which a new model or a refusal can change."""
        self._prompt.fit(self.runtime.context_window)

    def system_prompt(self, tools: Collection[str]) -> str:
        """Soba's prompt, with the instructions that fit the current window."""
        self.fit_instructions()
        return self._prompt.text(tools)

    async def update_prompt(self, conversation: Conversation, tools: Collection[str]) -> None:
        """Fix the prompt at the first request, and from then on add notes on what changes."""
        self.fit_instructions()
        # A model that cannot call tools has none, but the next one may.
        await self._prompt.prepare(self._tool_names())
        if note := self._prompt.note(conversation.messages, tools):
            conversation.add(note)

    def tools(self) -> Sequence[ToolProtocol]:
        """The built-in tools of the current mode, the app's, and those of MCP servers."""
        runtime = self.runtime
        return self._tools.loop_tools(runtime.context_window, runtime.edit_tool)

    def agent_context(self) -> AgentRuntimeContext:
        """The permissions, instructions and added tools, for an agent runtime."""
        self.fit_instructions()
        return AgentRuntimeContext(
            permissions=self._tools.permissions,
            instructions=self.secrets.scrub(self._instructions.for_agent(self.runtime.id)),
            command_environment=self._tools.shell.command_environment(),
            system=self._prompt.for_agent(),
            tool_selection=self._tools.selection,
            tools=lambda: self._tools.added_tools(self.runtime.id),
            note_after_call=self._instructions.note_for_agent,
            note_after_compaction=self._prompt.note_after_agent_compaction,
            rewritten_files=self._rewritten_files,
        )

    async def prepare(self) -> None:
        """Wait for the MCP servers, whose instructions are part of the prompt."""
        if self._tools.mcp:
            await self._tools.mcp.ready()
            self._prompt.set_servers(self._tools.mcp.instructions())

    def tell_of_jobs(self, conversation: Conversation, window: int) -> None:
        """Add to `conversation` notes on the jobs that this environment keeps, if it keeps any."""
        return

    def _rewritten_files(self) -> dict[str, int]:
        messages = self.conversation.messages
        if not any(isinstance(message, UserMessage) and message.versions for message in messages):
            return {}
        from soba.session.hooks.rewrites import unchanged_since_hooks

        return unchanged_since_hooks(messages, self._tools.permissions)

    def _tool_names(self) -> list[str]:
        return [tool.spec.name for tool in self.tools()]
