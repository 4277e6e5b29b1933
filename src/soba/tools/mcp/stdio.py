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
from soba.system.reaper import OrphanReaper
from soba.tools.mcp.message_text import decode_lines
from soba.tools.mcp.server_config import McpServerCommand
from soba.tools.shell.sandboxed_program import (
    EXIT_SECONDS,
    KILL_SECONDS,
    TERM_SECONDS,
    SandboxedProgram,
)

_STDERR_BYTES = 1500
_CHUNK_BYTES = 65536
_DRAIN_SECONDS = 0.1


class McpStdioProcess(asyncio.SubprocessProtocol):
    """One run of an MCP server's process, from its start to its exit."""

    def __init__(self, command: McpServerCommand, max_message_bytes: int) -> None:
        self._is_connected = True
        self._program: SandboxedProgram | None = None
        self._command, self._max_bytes = command, max_message_bytes
        self._line, self._stderr = bytearray(), b""
        self._exited, self._drained = asyncio.Event(), asyncio.Event()
        self._cause = ""
        self._incoming_sender, self._incoming = anyio.create_memory_object_stream[SessionMessage](
            math.inf
        )

    @property
    def alive(self) -> bool:
        """Whether it can take another call. One whose sandbox is out of date cannot."""
        return self._is_connected and (not self._program or self._program.is_current())

    def failure_details(self) -> str:
        """Return text to append to an error: why the server stopped, and its last stderr output."""
        stderr = self._stderr.decode(errors="replace").strip()
        cause = self._cause
        if self._program and self._program.stop_reason:
            cause += f" It was stopped: {self._program.stop_reason}."
        elif self._program:
            cause += " ".join(["", "It runs in the sandbox.", *self._program.network_notes])
        return f"{cause} It wrote:\n{stderr}" if stderr else cause

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        """Start the server and yield the SDK's message streams. On exit, end its processes."""
        send, outgoing = anyio.create_memory_object_stream[SessionMessage](math.inf)
        run = self._run_sandboxed if self._command.start_sandboxed else self._run_unsandboxed
        with self._incoming_sender, self._incoming, send, outgoing:
            async with run(outgoing):
                with send:
                    yield self._incoming, send

    @asynccontextmanager
    async def _run_unsandboxed(
        self, outgoing: ObjectReceiveStream[SessionMessage]
    ) -> AsyncIterator[None]:
        with closing(OrphanReaper()) as reaper:
            with anyio.CancelScope(shield=True):
                process = await self._spawn()
            reaper.watch(process.get_pid())
            stdin = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
            writer = asyncio.create_task(_write_messages(outgoing, stdin))
            try:
                yield
            finally:
                with anyio.CancelScope(shield=True):
                    await self._stop(process)
                    await writer

    @asynccontextmanager
    async def _run_sandboxed(
        self, outgoing: ObjectReceiveStream[SessionMessage]
    ) -> AsyncIterator[None]:
        assert self._command.start_sandboxed
        with anyio.CancelScope(shield=True):
            self._program = program = await self._command.start_sandboxed()
        process = program.process
        assert process.stdin and process.stdout and process.stderr
        program.ended.add_done_callback(lambda _: self.process_exited())
        writer = asyncio.create_task(_write_messages(outgoing, process.stdin.transport))
        readers = asyncio.gather(self._read(1, process.stdout), self._read(2, process.stderr))
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    await writer
                    if await program.stop() and not program.stop_reason:
                        self._note_exit_code(process.returncode)
                finally:
                    await program.aclose()
                    await readers

    async def _read(self, fd: int, stream: asyncio.StreamReader) -> None:
        while data := await stream.read(_CHUNK_BYTES):
            self.pipe_data_received(fd, data)
        self.pipe_connection_lost(fd, None)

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
                exit_timeout=EXIT_SECONDS,
                term_timeout=TERM_SECONDS,
                kill_timeout=KILL_SECONDS,
            )
            if exited_by_itself:
                self._note_exit_code(process.get_returncode())
            await finishes_within(self._drained.wait, _DRAIN_SECONDS)
        finally:
            process.close()

    def _note_exit_code(self, code: int | None) -> None:
        if code:
            self._cause += f" It exited with code {code if code > 0 else 128 - code}."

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
                with suppress(
                    ValueError, RecursionError, anyio.BrokenResourceError, anyio.ClosedResourceError
                ):
                    text = decode_lines(line)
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
        self._is_connected = False
        self._exited.set()
        # Its last message may still be in the pipe, which its own children can hold open for ever.
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._disconnect)

    def connection_lost(self, exc: Exception | None) -> None:
        """Record that the process has exited and all of its pipes are closed."""
        self._drained.set()

    def _disconnect(self) -> None:
        self._is_connected = False
        self._incoming_sender.close()


async def _write_messages(
    messages: ObjectReceiveStream[SessionMessage], stdin: asyncio.WriteTransport
) -> None:
    with closing(stdin):
        async for sent in messages:
            if not stdin.is_closing():
                line = sent.message.model_dump_json(by_alias=True, exclude_unset=True)
                stdin.write(f"{line}\n".encode())
