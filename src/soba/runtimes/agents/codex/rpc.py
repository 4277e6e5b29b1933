"""A connection to `codex app-server`: JSON-RPC, less the `jsonrpc` field."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from soba.core.errors import ModelError
from soba.core.version import __version__
from soba.runtimes.agents.driver import AgentProgram
from soba.runtimes.agents.process import AgentProcess, start_agent_process

Json = dict[str, Any]

# Plugins are fetched at start, which holds up the exit. Connections are retried for ever.
_COMMAND = ("app-server", "--disable", "plugins", "--disable", "unbounded_connection_retries")


class CodexRpcError(ModelError):
    """Codex answered a request with an error."""


class CodexConnection:
    def __init__(self, child: AgentProcess) -> None:
        self.inbox: asyncio.Queue[Json | BaseException] = asyncio.Queue()
        """Codex's notifications and requests in order, and last the reason that it ended."""
        self.greeting: Json = {}
        self.send = child.send
        self._child = child
        self._ids = itertools.count(1)
        self._waiting: dict[object, asyncio.Future[Json]] = {}
        self.reader = asyncio.create_task(self._read())

    async def call(self, method: str, **params: object) -> Json:
        number = next(self._ids)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        self.send({"id": number, "method": method, "params": params})
        either: list[asyncio.Future[Any]] = [reply, self.reader]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise self.reader.result()
        if error := reply.result().get("error"):
            raise CodexRpcError("runtime", f"Codex refused {method}: {error.get('message')}")
        return reply.result().get("result") or {}

    async def _read(self) -> ModelError:
        try:
            while True:
                message = await self._child.receive()
                if "method" in message:  # first, as Codex's own request ids overlap ours
                    self.inbox.put_nowait(message)
                elif reply := self._waiting.pop(message.get("id"), None):
                    reply.set_result(message)
        except ModelError as error:
            self.inbox.put_nowait(error)
            return error


@contextlib.asynccontextmanager
async def connected(program: AgentProgram, *flags: str) -> AsyncIterator[CodexConnection]:
    # Started in a folder that its owner trusts, Codex would load that folder's configuration.
    command = [program.path, *_COMMAND, *flags]
    async with start_agent_process("Codex", command, program.environment, Path("/")) as child:
        codex = CodexConnection(child)
        try:
            codex.greeting = await codex.call(
                "initialize",
                clientInfo={"name": "soba", "version": __version__},
                capabilities={"experimentalApi": True},
            )
            codex.send({"method": "initialized"})
            yield codex
        except (KeyError, TypeError, AttributeError) as error:
            message = f"This version of Codex sent a message that Soba cannot read ({error!r})."
            raise ModelError("runtime", message) from error
        finally:
            codex.reader.cancel()
            await asyncio.wait([codex.reader])
