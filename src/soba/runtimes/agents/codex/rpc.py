"""A JSON-RPC connection to `codex app-server`, which omits the `jsonrpc` field."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from soba.core.errors import ModelError
from soba.core.version import __version__
from soba.runtimes.agents.driver import AgentExecutable
from soba.runtimes.agents.process import AgentProcess, start_agent_process

Json = dict[str, Any]

# By default Codex fetches plugins at start, delaying its exit, and retries connections for ever.
_SERVER_ARGUMENTS = (
    "app-server",
    "--disable",
    "plugins",
    "--disable",
    "unbounded_connection_retries",
)


class CodexRpcError(ModelError):
    """Codex answered a request with an error."""


class CodexAppServerClient:
    """Sends requests to Codex, and queues its notifications and requests in `inbox`."""

    def __init__(self, process: AgentProcess) -> None:
        self.inbox: asyncio.Queue[Json | BaseException] = asyncio.Queue()
        """Codex's notifications and requests in order, followed by the error that ended it."""
        self.server_info: Json = {}
        self.send = process.send
        self._process = process
        self._request_ids = itertools.count(1)
        self._pending_replies: dict[object, asyncio.Future[Json]] = {}
        self.reader_task = asyncio.create_task(self._read_messages())

    async def call(self, method: str, **params: object) -> Json:
        """Send a request and return its result.

        Raises CodexRpcError if Codex refuses it, and ModelError if Codex ends first.
        """
        request_id = next(self._request_ids)
        reply = self._pending_replies[request_id] = asyncio.get_running_loop().create_future()
        self.send({"id": request_id, "method": method, "params": params})
        reply_or_exit: list[asyncio.Future[Any]] = [reply, self.reader_task]
        await asyncio.wait(reply_or_exit, return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise self.reader_task.result()
        if error := reply.result().get("error"):
            raise CodexRpcError("runtime", f"Codex refused {method}: {error.get('message')}")
        return reply.result().get("result") or {}

    async def _read_messages(self) -> ModelError:
        try:
            while True:
                message = await self._process.receive()
                if "method" in message:  # first, as Codex's own request ids overlap ours
                    self.inbox.put_nowait(message)
                elif reply := self._pending_replies.pop(message.get("id"), None):
                    reply.set_result(message)
        except ModelError as error:
            self.inbox.put_nowait(error)
            return error


@contextlib.asynccontextmanager
async def connect(program: AgentExecutable, *flags: str) -> AsyncIterator[CodexAppServerClient]:
    """Run `codex app-server` until the block ends, and yield an initialized connection.

    A KeyError, TypeError or AttributeError in the block is taken for a message of an unexpected
    shape, and raised as ModelError.
    """
    # Started in a folder that the user trusts, Codex would load that folder's configuration.
    command = [program.path, *_SERVER_ARGUMENTS, *flags]
    async with start_agent_process("Codex", command, program.environment, Path("/")) as process:
        codex = CodexAppServerClient(process)
        try:
            codex.server_info = await codex.call(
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
            codex.reader_task.cancel()
            await asyncio.wait([codex.reader_task])
