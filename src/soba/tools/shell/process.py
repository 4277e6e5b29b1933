"""A running shell command: reading its output, waiting for it, and ending all of its processes."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

from soba.system.process import send_signal, stop_process
from soba.tools.shell.reaper import OrphanReaper
from soba.tools.shell.waiting_shell import WaitingShell

_DRAIN_SECONDS = 0.1
_GRACE_SECONDS = 0.08
_MAX_KILL_ROUNDS = 10
_CHUNK_BYTES = 65536


class CommandProcess:
    """A running command, with every process that it starts.

    It starts at once, with no terminal and with `stdin` as its input. Its owner must call `end`.
    """

    def __init__(
        self,
        pending: WaitingShell,
        argv: Sequence[str],
        on_output: Callable[[bytes], None],
        reaper: OrphanReaper,
        stdin: bytes = b"",
        *,
        keep_input: bool = False,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_output = on_output
        self._reaper = reaper
        self._exited, self._drained = asyncio.Event(), asyncio.Event()
        self._earlier_pids = None if pending.launch.group_kill_ends_all else _process_ids()
        self._leader, self._pipe, self._marker = pending.leader, pending.output, pending.marker
        self.mount_identities = pending.mount_identities
        self._input: IO[bytes] | None = None
        self._unsent = bytearray(stdin)
        self._keep_input = keep_input
        self._awaiting_start = bool(stdin) or keep_input
        reaper.watch(self._leader.pid)
        try:
            if self._awaiting_start:
                self._input = pending.execute_with_input(argv)
            else:
                pending.execute(argv)
        except BaseException:
            reaper.forget(self._leader.pid)
            raise
        self._loop.add_reader(self._pipe, self._read)
        self._pidfd: int | None = None
        try:
            self._pidfd = os.pidfd_open(self._leader.pid)
            self._loop.add_reader(self._pidfd, self._on_exit)
        except (AttributeError, OSError):  # macOS, and Linux before 5.3
            threading.Thread(target=self._reap, daemon=True).start()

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
        code = self._leader.returncode
        return code if code >= 0 else 128 - code

    @property
    def unsent_input_bytes(self) -> int:
        """How much input is waiting for the command to read what came before."""
        return len(self._unsent)

    def send_input(self, data: bytes, *, close: bool = False) -> bool:
        """Queue input, and with `close` its end. Returns False if the input is closed already."""
        if not (self._input and self._keep_input):
            return False
        self._unsent += data
        self._keep_input = not close
        if not self._awaiting_start:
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
            self._read()
            self._close_input()
            self._loop.remove_reader(self._pipe)
            self._pipe.close()
            self._reaper.forget(self._leader.pid)
            if self._pidfd is not None:  # the loop may close before the shell has died
                self._close_pidfd()
                threading.Thread(target=self._reap, daemon=True).start()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if chunk := os.read(self._pipe.fileno(), _CHUNK_BYTES):
                if self._awaiting_start and self._input:
                    self._awaiting_start, chunk = False, chunk.removeprefix(b"\0")
                    self._loop.add_writer(self._input, self._write)
                self._on_output(chunk)
            else:
                self._loop.remove_reader(self._pipe)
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
            if not self._keep_input:
                self._close_input()

    def _close_input(self) -> None:
        if self._input:
            self._loop.remove_writer(self._input)
            self._input.close()
            self._input, self._unsent = None, bytearray()

    def _on_exit(self) -> None:
        self._close_pidfd()
        self._leader.wait()
        self._exited.set()

    def _close_pidfd(self) -> None:
        assert self._pidfd is not None
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        self._pidfd = None

    def _reap(self) -> None:
        self._leader.wait()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited.set)

    def _signal(self, number: int) -> None:
        """Signal the command's process group, and the processes that have left it."""
        # A process may fork between being found and being killed.
        for _ in range(_MAX_KILL_ROUNDS if number == signal.SIGKILL else 1):
            send_signal(self._leader.pid, number, group=True)
            if not self._signal_escaped(number):
                break

    def _signal_escaped(self, number: int) -> bool:
        """Signal the command's processes that left its group, and return whether there were any."""
        group, found = self._leader.pid, False
        for pid in () if self._earlier_pids is None else _process_ids() - self._earlier_pids:
            with suppress(OSError):
                if os.getpgid(pid) != group and (os.getsid(pid) == group or self._has_marker(pid)):
                    found |= send_signal(pid, number)
        return found

    def _has_marker(self, pid: int) -> bool:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return self._marker.encode() in file.read()


def _process_ids() -> set[int]:
    try:
        return {int(name) for name in os.listdir("/proc") if name.isdigit()}
    except OSError:  # macOS, where the process group is all that there is to go by
        return set()
