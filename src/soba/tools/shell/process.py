"""A running shell command: its input and output, waiting for it, and ending its processes."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from soba.sandbox.file_identity import FileIdentities
from soba.system.process import stop_process

_DRAIN_SECONDS = 0.1
_GRACE_SECONDS = 0.08
_CHUNK_BYTES = 65536


class CommandProcess(ABC):
    """A running command with no terminal, and every process that it starts.

    Its owner must call `end`.
    """

    def __init__(
        self,
        output: IO[bytes],
        on_output: Callable[[bytes], None],
        input_pipe: IO[bytes] | None,
        mount_identities: FileIdentities,
    ) -> None:
        """It takes over both pipes, which must not block."""
        self.mount_identities = mount_identities
        self._loop = asyncio.get_running_loop()
        self._output, self._on_output = output, on_output
        self._input, self._unsent, self._takes_input = input_pipe, bytearray(), bool(input_pipe)
        self._exited, self._drained = asyncio.Event(), asyncio.Event()
        self._exit_code: int | None = None
        self._loop.add_reader(output, self._read)

    async def wait(self, timeout: float) -> int | None:
        """Return the shell's exit code, or None if it is still running after `timeout` seconds."""
        # Not `finishes_within`, whose extra task would slow every command.
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._exited.wait()
        if not self._exited.is_set():
            return None
        # A child that was left running holds the pipe open for as long as it likes.
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await self._drained.wait()
        return self._exit_code

    @property
    def unsent_input_bytes(self) -> int:
        """How much input is waiting for the command to read what came before."""
        return len(self._unsent)

    def send_input(self, data: bytes, *, close: bool = False) -> bool:
        """Queue input, and with `close` its end. Returns False if the input is closed already."""
        if not (self._input and self._takes_input):
            return False
        self._unsent += data
        self._takes_input = not close
        self._loop.add_writer(self._input, self._write)
        return True

    async def end(self) -> None:
        """End all of the command's processes by TERM, then KILL. A cancel only skips the wait."""
        finished = self._exited.is_set() and self._drained.is_set()
        try:
            await stop_process(
                self._signal, self._drained.wait, term_timeout=0 if finished else _GRACE_SECONDS
            )
        finally:
            try:
                self._read()
            finally:
                self._close_input()
                self._loop.remove_reader(self._output)
                self._output.close()
                self._release()

    @abstractmethod
    def _signal(self, number: int) -> None:
        """Signal all of the command's processes."""

    @abstractmethod
    def _release(self) -> None:
        """Free what the command held, after its processes have been killed."""

    def _set_exited(self, return_code: int) -> None:
        """Record the shell's end. `return_code` is negative for a signal."""
        self._exit_code = return_code if return_code >= 0 else 128 - return_code
        self._exited.set()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if chunk := os.read(self._output.fileno(), _CHUNK_BYTES):
                self._on_output(chunk)
            else:
                self._loop.remove_reader(self._output)
                self._drained.set()

    def _write(self) -> None:
        assert self._input
        try:
            del self._unsent[: os.write(self._input.fileno(), self._unsent)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._close_input()
            return
        if not self._unsent:
            self._loop.remove_writer(self._input)
            if not self._takes_input:
                self._close_input()

    def _close_input(self) -> None:
        if self._input:
            self._loop.remove_writer(self._input)
            self._input.close()
            self._input, self._unsent = None, bytearray()
