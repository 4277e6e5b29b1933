"""A command that is a child process of Soba's, in a sandbox of its own or in none."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from soba.system.reaper import OrphanReaper
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.process_tree import ProcessTree
from soba.tools.shell.waiting_shell import WaitingShell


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
        self._tree = ProcessTree(
            shell.leader.pid, shell.marker, group_kill_ends_all=shell.launch.group_kill_ends_all
        )
        self._leader = shell.leader
        self.pid = shell.leader.pid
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
        self._tree.signal(number)
