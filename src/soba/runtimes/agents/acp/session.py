"""Running one task in an ACP agent's process."""

import asyncio
import contextlib
import zlib
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.events import Notice
from soba.core.formatting import one_line
from soba.core.offers import METERED
from soba.engine.run import RunOutcome, stopped
from soba.runtimes.agents.acp import command_gate, session_options, tool_server
from soba.runtimes.agents.acp.agent import AcpAgent, LaunchOptions
from soba.runtimes.agents.acp.connection import NESTED_VARIABLE, AcpConnection, Json, connect
from soba.runtimes.agents.acp.detection import takes_images
from soba.runtimes.agents.acp.local_socket import serve_socket
from soba.runtimes.agents.acp.permissions import enabled_tools
from soba.runtimes.agents.acp.prompt_turns import PromptTurns
from soba.runtimes.agents.acp.usage_tracker import AcpUsageTracker
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.driver import AgentDriverInput, AgentExecutable
from soba.runtimes.agents.socket_folder import socket_folder

_MARKER_VARIABLE = f"{NESTED_VARIABLE}_COMMAND"
_LIMITS = {
    "max_tokens": ("output_limit", "reached its limit on tokens"),
    "max_turn_requests": ("max_turns", "reached its own limit on turns"),
}


async def run(
    agent: AcpAgent, program: AgentExecutable, task: AgentDriverInput, bridge: AgentBridge
) -> RunOutcome:
    """Start the agent, resuming the bridge's thread if it has one, and do the task."""
    if reason := await asyncio.to_thread(agent.why_workspace_is_unsafe, bridge.workspace.root):
        return stopped("failed", "config", reason)
    program = program.without_path_entries(bridge.workspace.added)
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(socket_folder()))
        tools_socket, shell_socket, shell = scratch / "mcp", scratch / "sh", None
        if agent.uses_command_gate:
            search_path = program.environment["PATH"]
            shell = command_gate.write_shell(scratch / "bin", shell_socket, search_path)
            program = replace(
                program, environment={**program.environment, **command_gate.GATE_VARIABLES}
            )
        tools, confined = enabled_tools(bridge), bridge.workspace.confined
        options = LaunchOptions(scratch, shell, tools, task.command_timeout_ms, confined)
        connection = await stack.enter_async_context(connect(agent, program, options))
        session = AcpSession(agent, connection, task, bridge)
        turns, servers = session.turns, []
        if shell:
            environment = bridge.command_environment | {_MARKER_VARIABLE: connection.marker}
            serve = partial(command_gate.serve_shell, turns.held_calls.admit_command, environment)
            await stack.enter_async_context(serve_socket(shell_socket, serve))
        if bridge.tools() and agent.takes_mcp_servers:
            flush = partial(turns.translator.flush_message, final=False)
            server = tool_server.ToolServer(bridge, flush)
            await stack.enter_async_context(serve_socket(tools_socket, server.serve))
            servers.append(tool_server.server_entry(tools_socket))
        return await session.run(servers)


class AcpSession:
    """Opens the agent's session, and prompts it until the task is done."""

    def __init__(
        self,
        agent: AcpAgent,
        connection: AcpConnection,
        task: AgentDriverInput,
        bridge: AgentBridge,
    ) -> None:
        self._usage = AcpUsageTracker(bridge, metered=task.offer.cost_class in METERED)
        self.turns = PromptTurns(agent, connection, bridge, self._usage)
        self._agent = agent
        self._connection = connection
        self._task = task
        self._bridge = bridge
        self._instructions = "\n\n".join(filter(None, [bridge.system, bridge.instructions]))
        self._checksums = {"instructions": zlib.crc32(self._instructions.encode(errors="replace"))}

    async def run(self, mcp_servers: list[Json]) -> RunOutcome:
        """Follow the task to its outcome. Raises ModelError."""
        bridge, turns = self._bridge, self.turns
        session_id = await self._open(mcp_servers)
        self._warn_of_missing_tools()
        texts, images = [*self._new_instructions(), self._task.prompt], self._images()

        def keep_thread() -> None:
            totals = {"cost": self._usage.thread_cost}
            bridge.keep_thread(session_id, totals=totals, checksums=self._checksums)

        while True:
            await bridge.before_step()
            prompt = [_text_block([bridge.take_notes(), *texts]), *images]
            stop_reason = await turns.prompt(session_id, prompt, keep_thread)
            if outcome := turns.limit_outcome or self._outcome_of(stop_reason):
                return outcome
            if outcome := bridge.turn_ended():
                return outcome if turns.interruptions else RunOutcome("completed")
            steering = await bridge.steering(turn_follows=bool(turns.interruptions))
            if not (texts := [*turns.interruptions, *steering]):
                return RunOutcome("completed")
            images = []

    async def _open(self, mcp_servers: list[Json]) -> str:
        """Open or resume the session, with the model that is wanted, and return its id."""
        connection, task, thread = self._connection, self._task, self._bridge.thread
        workspace = self._bridge.workspace
        params: Json = {"cwd": str(workspace.root), "mcpServers": mcp_servers}
        if workspace.added and connection.supports("additionalDirectories"):
            params["additionalDirectories"] = list(map(str, workspace.added))
        model = task.model
        if thread:
            opened, session_id = await self._resume(sessionId=thread.id, **params), thread.id
            # It would keep a model that an earlier run chose.
            if not model and task.offer.models and session_options.find_option(opened, "model"):
                model = task.offer.models[0].id
        else:
            opened = await connection.call("session/new", **params)
            session_id = str(opened["sessionId"])
        model = await session_options.choose(connection, session_id, opened, model, task.effort)
        if model and any(model == offered.id for offered in task.offer.models):
            self._bridge.answered_by(model)
        return session_id

    async def _resume(self, **params: object) -> Json:
        connection = self._connection
        if not (connection.supports("resume") or connection.capabilities.get("loadSession")):
            raise ModelError("no_thread", f"{self._agent.name} cannot resume a session.")
        method = "session/resume" if connection.supports("resume") else "session/load"
        try:
            return await connection.call(method, **params)
        except ModelError as error:  # any lasting failure comes again with a new session
            raise ModelError("no_thread", str(error)) from error

    def _new_instructions(self) -> list[str]:
        """The instructions, unless the thread has them. The protocol has no system prompt."""
        thread = self._bridge.thread
        if not self._instructions or (thread and thread.checksums == self._checksums):
            return []
        return [f"<instructions>\n{self._instructions}\n</instructions>"]

    def _images(self) -> list[Json]:
        if self._task.images and not takes_images(self._connection):
            raise ModelError("config", f"{self._agent.name} does not take images.")
        return [
            {"type": "image", "data": image.base64, "mimeType": image.media_type}
            for image in self._task.images
        ]

    def _warn_of_missing_tools(self) -> None:
        names = [tool.spec.name for tool in self._bridge.tools()]
        missing = [name for name in names if name not in ("ask_user", "recall", "task")]
        if missing and not self._agent.takes_mcp_servers:
            message = f"{self._agent.name} cannot be given these tools: {', '.join(missing)}."
            self._bridge.emit(Notice(code="tools", message=message, level="warning"))

    def _outcome_of(self, stop_reason: str) -> RunOutcome | None:
        """The outcome of a turn that the agent itself has cut short."""
        if stop_reason == "end_turn" or self.turns.interruptions:
            return None
        if stop_reason in _LIMITS:
            code, what = _LIMITS[stop_reason]
            return stopped("limit", code, f"{self._agent.name} {what}.")
        message = f"{self._agent.name} stopped early ({one_line(stop_reason, 40)})."
        return stopped("failed", "runtime", message)


def _text_block(texts: list[str]) -> Json:
    text = "\n\n".join(filter(None, texts))
    # An agent would take it for one of its own commands, some of which install programs.
    if text.lstrip().startswith(("/", "$", "!")):
        text = f"Message:\n{text}"
    return {"type": "text", "text": text}
