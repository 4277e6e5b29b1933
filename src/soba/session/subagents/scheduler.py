"""Starting a session's sub-agents: on which runtime, and how many at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from soba.core.errors import SobaError, ToolError
from soba.core.events import Event
from soba.core.offers import METERED
from soba.session.runtime_selector import RuntimeSelector
from soba.session.session_tools import SessionTools
from soba.session.subagents.definitions import Subagent
from soba.session.subagents.environment import SubagentEnvironment
from soba.session.workspace_environment import WorkspaceEnvironment

MAX_CONCURRENT = 10


class SubagentScheduler:
    """Opens the environments of one session's sub-agents, each when it may run."""

    def __init__(
        self,
        agents: Mapping[str, Subagent],
        parent: WorkspaceEnvironment,
        session_tools: SessionTools,
        selector: RuntimeSelector,
    ) -> None:
        self._agents = agents
        self._parent = parent
        self._session_tools = session_tools
        self._selector = selector
        self._slots = asyncio.Semaphore(MAX_CONCURRENT)
        self._alone = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def open(self, name: str) -> AsyncIterator[SubagentEnvironment]:
        """Wait for a sub-agent's turn, and open its environment. Raises ToolError."""
        agent, parent, tools = self._agents[name], self._parent, self._session_tools
        read_only = agent.read_only or not tools.permissions.level.can_write
        async with self._slots, contextlib.AsyncExitStack() as stack:
            runtime, notices = parent.runtime, list[Event]()
            if agent.runtime or agent.model:
                try:
                    runtime = await self._selector.open_beside(
                        agent.runtime, agent.model, notices.append
                    )
                except SobaError as error:
                    raise ToolError(f"The sub-agent `{name}` cannot run. {error}") from None
                stack.push_async_callback(runtime.aclose)
            # A limit on cost is checked between requests, so each one in flight may pass it. And a
            # run from a hub has one of the owner's slots, which is one request at a time.
            is_limited = parent.limits.cost and runtime.cost_class in METERED
            if is_limited or parent.options.access or not read_only:
                await stack.enter_async_context(self._alone)
            yield await stack.enter_async_context(
                SubagentEnvironment.open(
                    parent, tools, agent, runtime, notices, read_only=read_only
                )
            )
