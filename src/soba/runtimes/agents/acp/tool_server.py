"""An MCP server that offers Soba's and the app's tools to an ACP agent.

Every agent can start a server on standard input and output, so it starts a relay to a socket.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec

from soba.core.protocols import ToolResult
from soba.runtimes.agents.acp.calls import MCP_SERVER_NAME, Json, new_call_id
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.mcp_replies import mcp_reply
from soba.system.python import isolated_python

_RELAY = """\
import os, socket, sys, threading
soba = socket.socket(socket.AF_UNIX)
soba.connect(sys.argv[1])
def send():
    while data := os.read(0, 65536):
        soba.sendall(data)
    os._exit(0)
threading.Thread(target=send, daemon=True).start()
while data := soba.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""


def server_entry(socket: Path) -> Json:
    """The server as a member of a session's `mcpServers`."""
    command, *args = isolated_python(_RELAY)
    return {"name": MCP_SERVER_NAME, "command": command, "args": [*args, str(socket)], "env": []}


class ToolServer:
    """Runs the tools that an agent calls, and reports each call itself."""

    def __init__(self, bridge: AgentBridge, before_call: Callable[[], None]) -> None:
        self._bridge = bridge
        self._before_call = before_call

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one relay's requests, several at a time, until it disconnects."""
        tasks: dict[str, asyncio.Task[None]] = {}

        async def answer(message: Json) -> None:
            reply = await mcp_reply(message, self._bridge.tools, self._call_tool)
            writer.write(msgspec.json.encode(reply) + b"\n")

        try:
            while line := await reader.readline():
                match msgspec.json.decode(line):
                    case {"id": request_id, "method": _} as message:
                        tasks[repr(request_id)] = asyncio.create_task(answer(message))
                    case {"method": "notifications/cancelled", "params": {"requestId": cancelled}}:
                        if task := tasks.get(repr(cancelled)):
                            task.cancel()
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    async def _call_tool(self, name: str, arguments: Json) -> ToolResult:
        self._before_call()
        self._bridge.tool_started(call_id := new_call_id(), name, arguments)
        result = await self._bridge.call_soba_tool(call_id, name, arguments)
        await self._bridge.tool_finished(call_id, result, may_change=True)
        return result
