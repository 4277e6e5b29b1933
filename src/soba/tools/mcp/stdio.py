"""The stdio transport, for an MCP server that runs as a child process.

The SDK's own is not used: it adds to the environment, and leaves a server's children running if the
server itself exits when its input ends.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, cast

import anyio
from anyio.abc import ObjectReceiveStream
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from soba.core.errors import ToolError
from soba.system.process import finishes_within, send_signal, stop_process
from soba.tools.mcp.server_config import McpServerCommand
from soba.tools.shell.reaper import OrphanReaper

_STDERR_BYTES = 1500
# How long a server has to exit after its input ends, after TERM, and after KILL.
_EXIT_SECONDS, _TERM_SECONDS, _KILL_SECONDS = 0.5, 1.0, 2.0
_DRAIN_SECONDS = 0.1


class McpStdioProcess(asyncio.SubprocessProtocol):
    """One run of an MCP server's process, from its start to its exit."""

    def __init__(self, command: McpServerCommand, max_message_bytes: int) -> None:
        self.alive = True
        self._command, self._max_bytes = command, max_message_bytes
        self._line, self._stderr = bytearray(), b""
        self._exited, self._drained = asyncio.Event(), asyncio.Event()
        self._cause = ""
        self._incoming_sender, self._incoming = anyio.create_memory_object_stream[SessionMessage](
            math.inf
        )

    def failure_details(self) -> str:
        """Return text to append to an error: why the server stopped, and its last stderr output."""
        stderr = self._stderr.decode(errors="replace").strip()
        return f"{self._cause} It wrote:\n{stderr}" if stderr else self._cause

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        """Start the server and yield the SDK's message streams. On exit, end its process group."""
        send, outgoing = anyio.create_memory_object_stream[SessionMessage](math.inf)
        with (
            self._incoming_sender,
            self._incoming,
            send,
            outgoing,
            closing(OrphanReaper()) as reaper,
        ):
            with anyio.CancelScope(shield=True):
                process = await self._spawn()
            reaper.watch(process.get_pid())
            stdin = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
            writer = asyncio.create_task(_write_messages(outgoing, stdin))
            try:
                yield self._incoming, send
            finally:
                with anyio.CancelScope(shield=True):
                    send.close()
                    await self._stop(process)
                    await writer

    async def _spawn(self) -> asyncio.SubprocessTransport:
        command, loop = self._command, asyncio.get_running_loop()
        try:
            process, _ = await loop.subprocess_exec(
                lambda: self,
                *command.argv,
                cwd=command.folder,
                env=command.variables,
                start_new_session=True,
            )
        except OSError as error:
            raise ToolError(f"Cannot run {command.argv[0]}: {error.strerror}.") from error
        return process

    async def _stop(self, process: asyncio.SubprocessTransport) -> None:
        try:
            exited_by_itself = await stop_process(
                partial(send_signal, process.get_pid(), group=True),
                self._exited.wait,
                exit_timeout=_EXIT_SECONDS,
                term_timeout=_TERM_SECONDS,
                kill_timeout=_KILL_SECONDS,
            )
            if exited_by_itself and (code := process.get_returncode()):
                self._cause += f" It exited with code {code if code > 0 else 128 - code}."
            await finishes_within(self._drained.wait, _DRAIN_SECONDS)
        finally:
            process.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        """Parse stdout into messages, and keep the end of stderr."""
        if fd == 2:
            self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
            return
        self._line += data
        if b"\n" in data:
            *lines, self._line = self._line.split(b"\n")
            for line in lines:
                # Many servers print a banner or a log line among their messages.
                with suppress(ValueError, anyio.BrokenResourceError, anyio.ClosedResourceError):
                    text = line.decode(errors="replace")
                    message = jsonrpc_message_adapter.validate_json(text, by_name=False)
                    self._incoming_sender.send_nowait(SessionMessage(message))
        if len(self._line) > self._max_bytes:
            self._line.clear()
            self._cause = f" It sent a message of over {self._max_bytes >> 20} MiB."
            self._disconnect()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        """Disconnect when the server closes its stdout."""
        if fd == 1:
            self._disconnect()

    def process_exited(self) -> None:
        """Mark the server as dead, and disconnect once its last output has had time to arrive."""
        self.alive = False
        self._exited.set()
        # Its last message may still be in the pipe, which its own children can hold open for ever.
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._disconnect)

    def connection_lost(self, exc: Exception | None) -> None:
        """Record that the process has exited and all of its pipes are closed."""
        self._drained.set()

    def _disconnect(self) -> None:
        self.alive = False
        self._incoming_sender.close()


async def _write_messages(
    messages: ObjectReceiveStream[SessionMessage], stdin: asyncio.WriteTransport
) -> None:
    with closing(stdin):
        async for sent in messages:
            if not stdin.is_closing():
                line = sent.message.model_dump_json(by_alias=True, exclude_unset=True)
                stdin.write(f"{line}\n".encode())
