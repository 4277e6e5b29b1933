"""A program that Soba talks to through pipes, in the sandbox of the session's commands."""

import asyncio
import signal

from soba.system.process import send_signal


class SandboxedProgram:
    """A running program with all three of its streams piped. Its owner must call `aclose`."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process

    async def aclose(self) -> None:
        """Kill the program and all that it started, and clean up after its sandbox."""
        send_signal(self.process.pid, signal.SIGKILL, group=True)
        await self.process.wait()
