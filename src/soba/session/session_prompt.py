"""A session's system prompt, which stays as it was first sent, and the notes that update it."""

import asyncio
import datetime
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from soba.config.settings import Settings
from soba.core.messages import Message, UserMessage
from soba.core.questions import ASK_USER
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.engine.environment_facts import DESCRIBED_TOOLS
from soba.engine.environment_notes import environment_note
from soba.engine.read_only_notes import read_only_note
from soba.engine.system_prompt import agent_system_prompt, servers_section, system_prompt
from soba.policy.permissions import Permissions
from soba.session.instructions import Instructions, room_for
from soba.session.options import SessionOptions
from soba.session.session_log import SessionLog
from soba.session.workspace_survey import WorkspaceSurvey
from soba.store.prompt_state import PromptState, Situation, WorkspaceOverview


class SessionPrompt:
    """The system prompt of a session's requests under Soba's own loop.

    The first request fixes it, and the log keeps it for whoever resumes the session. It changes
    only where the provider's cache is lost anyway: at a compaction, or with another window size,
    workspace or list of tools. Another `system` brings a compaction that keeps every message. In
    each method, `tools` names the tools of the model that is asked.
    """

    def __init__(
        self,
        settings: Settings,
        options: SessionOptions,
        secrets: Secrets,
        log: SessionLog,
        permissions: Permissions,
        instructions: Instructions,
    ) -> None:
        self._secrets = secrets
        self._log = log
        self._permissions = permissions
        self._instructions = instructions
        self._app_tools = {tool.spec.name for tool in options.tools}
        self._selection = options.tool_selection
        self._system = options.system and self._clean(options.system)
        workspace, has_files = permissions.workspace, options.has_files
        self._root = self._clean(str(workspace.root)) if has_files else ""
        self._survey = (
            WorkspaceSurvey(workspace, permissions.command_view, secrets) if has_files else None
        )
        longest = settings.bash_max_timeout_seconds
        self._timeouts = min(settings.limits.command_timeout_ms / 1000, longest), longest
        self._window = 0
        self._sections: dict[str, str] = {} if settings.mcp_servers else {"servers": ""}
        """Those that are known so far."""
        self._rendered: tuple[PromptState, str] | None = None
        self.reload()

    def reload(self) -> None:
        """Take the prompt that the log has, as after a rewind."""
        self._rewrites, stored = self._log.conversation.rewrites, self._log.prompt_state
        confined = self._permissions.workspace.confined
        if stored and (stored.workspace, stored.confined) != (self._root, confined):
            stored = None
        # An earlier release's log lacks this section, which must not count as a change.
        self._state = stored and replace(stored, sections={"app": ""} | stored.sections)

    def has_ask_user(self) -> bool | None:
        """Whether this prompt was sent with Soba's `ask_user`. None if the next one will be new."""
        if not self._state or self._is_outdated():
            return None
        return ASK_USER in self._state.situation.tools

    def start_survey(self) -> None:
        """Begin the slow part of the first request's prompt in the background."""
        if self._survey and not self._state:
            self._survey.start_overview()
        if self._survey and self._needs_probe(DESCRIBED_TOOLS):
            self._survey.start_probe()

    def fit(self, window: int) -> None:
        """Size the instructions for the window, which a new model or a refusal can change."""
        self._window = window
        if self._instructions.fit(window):
            self._sections |= {k: self._clean(v) for k, v in self._instructions.sections().items()}
        if self._state and room_for(self._state.window) != room_for(window):
            sections = self._state.sections | self._sections
            self._keep(replace(self._state, window=window, sections=sections))

    def set_servers(self, servers: Sequence[tuple[str, str]]) -> None:
        """Take what each MCP server says of itself."""
        self._sections["servers"] = self._clean(servers_section(servers))

    def text(self, tools: Collection[str]) -> str:
        """The prompt. Before the first request, this is a draft that is good for its size."""
        state = _narrowed(self._state or self._current(tools), tools)
        if not self._rendered or self._rendered[0] != state:
            self._rendered = state, self._secrets.scrub(system_prompt(state))
        return self._rendered[1]

    async def prepare(self, tools: Collection[str]) -> None:
        """Get the prompt ready for a request."""
        survey, overview = self._survey, None
        if survey and not self._state:
            self.start_survey()
            overview = await survey.overview()
        if survey and survey.sandboxed is None and self._needs_probe(tools):
            await asyncio.shield(survey.start_probe())
        if self._state and self._state.system != self._system:
            self._log.conversation.drop_environment_notes()
        # A rewrite drops the notes from the history, so the prompt takes over what they said.
        rewrites = self._log.conversation.rewrites
        if not self._state or rewrites != self._rewrites:
            self._rewrites, state = rewrites, self._current(tools)
            self._keep(replace(state, overview=overview) if overview else state)

    def note(self, messages: Sequence[Message], tools: Collection[str]) -> UserMessage | None:
        """A note on what has changed since the prompt and the notes in `messages`, if anything."""
        if not self._state or self._is_outdated():
            return None  # `prepare` is about to write a prompt that is up to date
        current, news = self._current(tools), None
        if current.situation.sandboxed is not None or not self._needs_probe(tools):
            news = environment_note(_narrowed(self._state, tools), messages, current)
        if not (self._root and (files := self._instructions.note(messages))):
            return news
        text, facts = self._clean(files.text), files.facts
        if news:
            text, facts = f"{news.text}\n\n{text}", (*news.facts, *facts)
        return replace(files, text=text, facts=facts)

    def for_agent(self) -> str | None:
        """What replaces an agent runtime's own prompt, or None if that stays."""
        return agent_system_prompt(self._system, self._root)

    def note_after_agent_compaction(self) -> str:
        """What an agent must be told again, as its own compaction may have dropped it."""
        read_only = read_only_note(self._permissions.read_only_for)
        return "\n\n".join(filter(None, [read_only, self._instructions.note_after_compaction()]))

    def locate_repository(self) -> None:
        """Look for the workspace's repository again, which is too slow to do on every turn."""
        if self._survey:
            self._survey.locate_repository()

    async def aclose(self) -> None:
        """Wait for the work in the background."""
        if self._survey:
            await self._survey.aclose()

    def _is_outdated(self) -> bool:
        has_other_system = self._state is not None and self._state.system != self._system
        return has_other_system or self._rewrites != self._log.conversation.rewrites

    def _needs_probe(self, tools: Collection[str]) -> bool:
        has_shell = "bash" in tools and "bash" in self._selection and "bash" not in self._app_tools
        return bool(self._survey) and has_shell and self._permissions.chosen_level.restricted

    def _current(self, tools: Collection[str]) -> PromptState:
        survey, earlier, permissions = self._survey, self._state, self._permissions
        sandboxed = survey.sandboxed if survey else None
        has_proxy = permissions.command_view.expects_proxy
        if sandboxed is None and earlier:
            sandboxed, has_proxy = earlier.situation.sandboxed, earlier.situation.has_proxy
        described = tuple(name for name in DESCRIBED_TOOLS if name in tools)
        asking = (ASK_USER,) if ASK_USER in tools and ASK_USER not in self._app_tools else ()
        situation = Situation(
            mode=permissions.mode if permissions.chosen_level.can_write else "read-only",
            date=str(datetime.date.today()),
            sandboxed=sandboxed,
            has_proxy=has_proxy,
            timeouts=self._timeouts,
            head=survey.describe_head() if survey else "",
            added=tuple(self._clean(str(one)) for one in permissions.workspace.added),
            tools=(*described, *asking),
            replaced=tuple(name for name in described if name in self._app_tools),
        )
        return PromptState(
            workspace=self._root,
            confined=permissions.workspace.confined,
            window=self._window,
            situation=situation,
            overview=earlier.overview if earlier else WorkspaceOverview(),
            sections=dict(self._sections),
            system=self._system,
        )

    def _keep(self, state: PromptState) -> None:
        self._state = state
        self._log.keep_prompt_state(state)

    def _clean(self, text: str) -> str:
        return replace_surrogates(self._secrets.scrub(text))


def _narrowed(state: PromptState, tools: Collection[str]) -> PromptState:
    """`state` without the tools that the model lacks, as one that can call none does."""
    situation = state.situation
    kept = tuple(name for name in situation.tools if name in tools)
    if kept == situation.tools:
        return state
    replaced = tuple(name for name in situation.replaced if name in tools)
    return replace(state, situation=replace(situation, tools=kept, replaced=replaced))
