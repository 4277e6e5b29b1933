"""A local session that behaves, to the app, as one through a hub does."""

from collections.abc import Sequence
from typing import Any, NoReturn

from soba.core.errors import ConfigError
from soba.core.events import ToolRequested
from soba.core.hub_protocol import RunRequest
from soba.core.protocols import ToolContext, ToolProtocol, ToolResult
from soba.core.results import Result
from soba.session.local import LocalSession
from soba.session.options import SessionOptions
from soba.testing.script import Script


def options_for(request: RunRequest, tools: Sequence[ToolProtocol]) -> SessionOptions:
    """The options that a worker would open `request` with, under a grant that may write."""
    return SessionOptions(
        tools=[_RequestedTool(tool) for tool in tools],
        resume=request.session,
        check=request.check,
        requirements=request.requirements,
        access="write",
        system=request.system,
        instructions=request.instructions,
        builtin_tools=request.builtin_tools,
        max_turns=request.max_turns,
        messages=request.messages or (),
    )


class ScriptedHubSession:
    """Wraps a `LocalSession` without being one, so that the API refuses what a hub cannot do."""

    def __init__(self, local: LocalSession, script: Script) -> None:
        self._local = local
        self._script = script
        local.stop_jobs_with_each_run()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local, name)

    async def run(self, *arguments: Any, **keywords: Any) -> Result:
        """Do a run, unless the script has the hub refuse it."""
        self._script.raise_if_refused()
        return await self._local.run(*arguments, **keywords)

    def _refuse_hub_client(self, *arguments: Any) -> NoReturn:
        raise ConfigError("A ScriptedModel does not stand in for `soba.Hub`, which needs a hub.")

    # `soba.Hub` calls these, for runs that outlive their session and for routes.
    start = request = _refuse_hub_client


class _RequestedTool:
    """An app's tool whose calls are announced, and made one at a time, as through a hub."""

    read_only = False

    def __init__(self, tool: ToolProtocol) -> None:
        self.spec = tool.spec
        self._tool = tool

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        name = self.spec.name
        context.emit(ToolRequested(call_id=context.call_id, name=name, arguments=arguments))
        return await self._tool.run(arguments, context)
