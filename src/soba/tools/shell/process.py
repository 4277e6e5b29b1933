"""One command's processes: letting them start, reading them, and ending every one."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from soba.system.process import finishes_within, send_signal, stop_process
from soba.tools.shell.pending_process import PendingProcess
from soba.tools.shell.reaper import OrphanReaper

_DRAIN_SECONDS = 0.1
_GRACE_SECONDS = 0.08
_MAX_KILL_ROUNDS = 10
_CHUNK_BYTES = 65536


class CommandProcess:
    """Starts at once, with no terminal and empty input. Its owner must call `end`."""

    def __init__(
        self,
        gate: PendingProcess,
        argv: Sequence[str],
        sink: Callable[[bytes], None],
        watcher: OrphanReaper,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sink = sink
        self._watcher = watcher
        self._exited, self._drained = asyncio.Event(), asyncio.Event()
        self._older = None if gate.launch.contained else _process_ids()
        self._leader, self._pipe, self._mark = gate.leader, gate.output, gate.mark
        self.anchors = gate.anchors
        watcher.watch(self._leader.pid)
        try:
            gate.open(argv)
        except BaseException:
            watcher.forget(self._leader.pid)
            raise
        self._loop.add_reader(self._pipe, self._read)
        self._exit_file: int | None = None
        try:
            self._exit_file = os.pidfd_open(self._leader.pid)
            self._loop.add_reader(self._exit_file, self._on_exit)
        except (AttributeError, OSError):  # macOS, and Linux before 5.3
            threading.Thread(target=self._reap, daemon=True).start()

    async def wait(self, seconds: float) -> int | None:
        """The shell's exit code, or None if it is still running after `seconds`."""
        await finishes_within(self._exited.wait, seconds)
        if not self._exited.is_set():
            return None
        # A child that was left running holds the pipe open for as long as it likes.
        if not self._drained.is_set():
            await finishes_within(self._drained.wait, _DRAIN_SECONDS)
        code = self._leader.returncode
        return code if code >= 0 else 128 - code

    async def end(self) -> None:
        """End whatever is left: by TERM, then by KILL. Cancelling this only skips the wait."""
        finished = self._exited.is_set() and self._drained.is_set()
        try:
            await stop_process(
                self._signal, self._drained.wait, term_timeout=0 if finished else _GRACE_SECONDS
            )
        finally:
            self._read()
            self._loop.remove_reader(self._pipe)
            self._pipe.close()
            self._watcher.forget(self._leader.pid)
            if self._exit_file is not None:  # the loop may close before the shell has died
                self._close_exit_file()
                threading.Thread(target=self._reap, daemon=True).start()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if chunk := os.read(self._pipe.fileno(), _CHUNK_BYTES):
                self._sink(chunk)
            else:
                self._loop.remove_reader(self._pipe)
                self._drained.set()

    def _on_exit(self) -> None:
        self._close_exit_file()
        self._leader.wait()
        self._exited.set()

    def _close_exit_file(self) -> None:
        assert self._exit_file is not None
        self._loop.remove_reader(self._exit_file)
        os.close(self._exit_file)
        self._exit_file = None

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
        for pid in () if self._older is None else _process_ids() - self._older:
            with suppress(OSError):
                if os.getpgid(pid) != group and (os.getsid(pid) == group or self._marked(pid)):
                    found |= send_signal(pid, number)
        return found

    def _marked(self, pid: int) -> bool:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return self._mark.encode() in file.read()


def _process_ids() -> set[int]:
    try:
        return {int(name) for name in os.listdir("/proc") if name.isdigit()}
    except OSError:  # macOS, where the process group is all that there is to go by
        return set()
