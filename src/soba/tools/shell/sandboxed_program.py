"""A program that Soba talks to through pipes, in the sandbox of the session's commands."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from soba.system.process import finishes_within, stop_process
from soba.tools.shell.launcher import PipedProcess

_POLL_SECONDS = 0.1
# How long a server has to exit after its input ends, after TERM, and after KILL.
EXIT_SECONDS, TERM_SECONDS, KILL_SECONDS = 0.5, 1.0, 2.0


class SandboxedProgram:
    """A running program with all three of its streams piped. Its owner must call `aclose`.

    What it starts ends with it. Soba kills it if its sandbox can no longer hold it.
    """

    def __init__(
        self,
        piped: PipedProcess,
        resources: AsyncExitStack,
        *,
        find_stop_reason: Callable[[], str],
        is_current: Callable[[], bool],
        network_notes: Sequence[str],
    ) -> None:
        """`resources` are closed when its processes have ended."""
        self.process = piped.process
        self.stop_reason = ""
        """Why Soba ended it, if it did, in words that follow "it was stopped: "."""
        self.network_notes = network_notes
        """Sentences on what it could not reach, for the report of a failure. They grow."""
        self.unenforced_paths = piped.unenforced_paths
        """The protected paths that it can change, and that Soba restores while it runs."""
        self._tree = piped.tree
        self._find_stop_reason, self._is_current = find_stop_reason, is_current
        self._killed = asyncio.Event()
        self.ended = asyncio.create_task(self._supervise(resources))
        """Done when its processes have ended, and their sandbox has been cleaned up after."""

    def is_current(self) -> bool:
        """Whether it is running, in the sandbox that it would get now. If not, start it again."""
        if self._killed.is_set() or self.process.returncode is not None:
            return False
        if reason := self._find_stop_reason():
            self.kill(reason)
        return not reason and self._is_current()

    def kill(self, reason: str = "") -> None:
        """Kill the program and all that it started, unless that has been done."""
        if not self._killed.is_set():
            self.stop_reason = reason
            self._killed.set()
            self._tree.signal(signal.SIGKILL)

    async def stop(self) -> bool:
        """End a server: by closing its input, then TERM, then KILL.

        Returns whether the first was enough.
        """
        assert self.process.stdin
        self.process.stdin.close()
        exited = await stop_process(
            self._signal, self.process.wait, exit_timeout=EXIT_SECONDS, term_timeout=TERM_SECONDS
        )
        await asyncio.wait([self.ended])
        return exited

    async def aclose(self) -> None:
        """Kill the program and all that it started, and clean up after its sandbox.

        A cancel only skips the wait.
        """
        self.kill()
        # A pipe with unread output stays open otherwise, and Process has no public way to close it.
        transport = self.process._transport  # type: ignore[attr-defined]
        self.ended.add_done_callback(lambda _: transport.close())
        await asyncio.wait([self.ended])

    def _signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.kill()
        elif not self._killed.is_set():
            self._tree.signal(number)

    async def _supervise(self, resources: AsyncExitStack) -> None:
        # `process.wait` also waits for the pipes, which a process that was left behind holds open.
        async with resources:
            try:
                while not await finishes_within(self._killed.wait, _POLL_SECONDS):
                    if self.process.returncode is not None:
                        break
                    if reason := self._find_stop_reason():
                        self.kill(reason)
            finally:
                self.kill()
            for _ in range(round(KILL_SECONDS / _POLL_SECONDS)):
                await finishes_within(self.process.wait, _POLL_SECONDS)
                if self.process.returncode is not None:
                    break
