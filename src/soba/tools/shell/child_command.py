"""A command that is a child process of Soba's, in a sandbox of its own or in none."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from soba.system.process import send_signal
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.reaper import OrphanReaper
from soba.tools.shell.waiting_shell import WaitingShell

_MAX_KILL_ROUNDS = 10


class ChildCommand(CommandProcess):
    """A command that takes the place of a waiting shell, and so leads its process group."""

    def __init__(
        self,
        shell: WaitingShell,
        argv: Sequence[str],
        on_output: Callable[[bytes], None],
        reaper: OrphanReaper,
        *,
        has_input: bool,
    ) -> None:
        self._reaper = reaper
        self._earlier_pids = None if shell.launch.group_kill_ends_all else _process_ids()
        self._leader, self._marker = shell.leader, shell.marker
        reaper.watch(self._leader.pid)
        try:
            input_pipe = shell.execute(argv, has_input=has_input)
        except BaseException:
            reaper.forget(self._leader.pid)
            raise
        self._forward_output = on_output
        self._awaiting_start = has_input
        super().__init__(shell.output, self._take_output, input_pipe, shell.mount_identities)
        self._pidfd: int | None = None
        try:
            self._pidfd = os.pidfd_open(self._leader.pid)
            self._loop.add_reader(self._pidfd, self._on_exit)
        except (AttributeError, OSError):  # macOS, and Linux before 5.3
            threading.Thread(target=self._reap, daemon=True).start()

    def _take_output(self, chunk: bytes) -> None:
        if self._awaiting_start:
            self._awaiting_start, chunk = False, chunk.removeprefix(b"\0")
            if self._input:
                self._loop.add_writer(self._input, self._write)
        self._forward_output(chunk)

    def _write(self) -> None:
        assert self._input
        if self._awaiting_start:  # the waiting shell would read it
            self._loop.remove_writer(self._input)
        else:
            super()._write()

    def _release(self) -> None:
        self._reaper.forget(self._leader.pid)
        if self._pidfd is not None:  # the loop may close before the shell has died
            self._close_pidfd()
            threading.Thread(target=self._reap, daemon=True).start()

    def _on_exit(self) -> None:
        self._close_pidfd()
        self._set_exited(self._leader.wait())

    def _close_pidfd(self) -> None:
        assert self._pidfd is not None
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        self._pidfd = None

    def _reap(self) -> None:
        code = self._leader.wait()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._set_exited, code)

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
