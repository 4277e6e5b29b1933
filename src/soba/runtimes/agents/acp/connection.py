"""A JSON-RPC connection to an ACP agent's process."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator
from typing import Any

from soba.core.errors import ModelError
from soba.core.formatting import one_line
from soba.core.version import __version__
from soba.runtimes.agents.acp.agent import AcpAgent, LaunchOptions
from soba.runtimes.agents.acp.error_mapping import to_model_error
from soba.runtimes.agents.driver import AgentExecutable
from soba.runtimes.agents.process import AgentProcess, start_agent_process
from soba.system.files import make_private_dir

Json = dict[str, Any]

NESTED_VARIABLE = "SOBA_ACP_PROCESS"
"""Set in an agent's environment, to the marker by which its processes are found."""
START_SECONDS = 60.0
"""How long an agent may take over a request other than a prompt."""
_PROTOCOL_VERSION = 1


class AcpConnection:
    """Exchanges messages with one agent. Only one task at a time may receive."""

    def __init__(self, agent: AcpAgent, process: AgentProcess, marker: str) -> None:
        self.marker = marker
        """A process with this in its environment is killed when the connection ends."""
        self.capabilities: Json = {}
        self.version: str | None = None
        self.receive = process.receive
        self._agent = agent
        self._process = process
        self._request_ids = itertools.count(1)

    def send(self, **fields: object) -> None:
        """Send a notification or a response."""
        self._process.send({"jsonrpc": "2.0", **fields})

    def send_request(self, method: str, **params: object) -> int:
        """Send a request, and return the id that its response will have."""
        self.send(id=(request_id := next(self._request_ids)), method=method, params=params)
        return request_id

    def refuse(self, message: Json) -> None:
        """If `message` is a request, answer that Soba does not serve it."""
        if "method" in message and "id" in message:
            self.send(id=message["id"], error={"code": -32601, "message": "Method not found"})

    def result_of(self, request_id: int, message: Json) -> Json | None:
        """The result in `message` if that answers the request. Raises ModelError for an error."""
        if "method" in message or message.get("id") != request_id:
            return None
        if error := message.get("error"):
            raise to_model_error(self._agent, error)
        return dict(message.get("result") or {})

    async def call(self, method: str, **params: object) -> Json:
        """Send a request and return its result, ignoring the updates that come meanwhile."""
        request_id = self.send_request(method, **params)
        try:
            async with asyncio.timeout(START_SECONDS):
                while (result := self.result_of(request_id, sent := await self.receive())) is None:
                    self.refuse(sent)
        except TimeoutError:
            message = f"{self._agent.name} did not answer `{method}` in {START_SECONDS:g} s."
            raise ModelError("runtime", message) from None
        return result

    def supports(self, feature: str) -> bool:
        """Whether the agent has one of the optional features of sessions, such as `resume`."""
        return (self.capabilities.get("sessionCapabilities") or {}).get(feature) is not None

    async def initialize(self) -> None:
        """Agree on the protocol. Soba lends the agent neither its files nor its terminal."""
        reply = await self.call(
            "initialize",
            protocolVersion=_PROTOCOL_VERSION,
            clientCapabilities={"session": {"notices": {}}},
            clientInfo={"name": "soba", "version": __version__},
        )
        if (spoken := reply.get("protocolVersion")) != _PROTOCOL_VERSION:
            message = (
                f"{self._agent.name} speaks version {one_line(str(spoken), 20)} of ACP, not 1."
            )
            raise ModelError("runtime", message)
        self.capabilities = reply.get("agentCapabilities") or {}
        version = (reply.get("agentInfo") or {}).get("version")
        self.version = one_line(str(version), 40) if version else None


@contextlib.asynccontextmanager
async def connect(
    agent: AcpAgent, program: AgentExecutable, options: LaunchOptions
) -> AsyncIterator[AcpConnection]:
    """Run the agent until the block ends, and yield an initialized connection.

    All that the agent has started ends with the block, or with Soba. A KeyError, TypeError or
    AttributeError in the block is taken for a message of an unexpected shape.
    """
    try:
        make_private_dir(agent.empty_folder)
        launch = agent.launch(program, options)
    except OSError as error:
        raise ModelError("runtime", f"Cannot start {agent.name}: {error}.") from error
    command, folder = [program.path, *launch.args], agent.empty_folder
    environment = {**program.environment, **launch.variables, "PWD": os.fspath(folder)}
    try:
        starting = start_agent_process(agent.name, command, environment, folder, NESTED_VARIABLE)
        async with starting as process:
            connection = AcpConnection(agent, process, process.marker)
            await connection.initialize()
            yield connection
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        message = (
            f"{agent.name} sent a message that Soba cannot read ({one_line(repr(error), 200)})."
        )
        raise ModelError("runtime", message) from error
