"""A shell that is started inside a sandbox, and waits there for the command to run."""

import asyncio
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from soba.sandbox.backend import SET_UP_SECONDS, SandboxLaunchSpec
from soba.sandbox.file_identity import file_identities
from soba.system.process import signal_child
from soba.system.timeouts import running_timeout
from soba.tools.shell.process_tree import MARKER_VARIABLE

WAITING_SHELL = ("/bin/sh", "-s")
"""The program that a waiting shell's `SandboxLaunchSpec` must run."""


class WaitingShell:
    """A shell that waits on its input for a command, until its sandbox is known to be set up.

    It runs in a new session, with one pipe for all output. Its owner must call `execute` or
    `discard`.
    """

    def __init__(
        self, launch: SandboxLaunchSpec, folder: Path, variables: dict[str, str], marker: str
    ) -> None:
        self.launch = launch
        self._variables = variables
        self.marker = marker
        self.mount_identities = file_identities(launch.mount_points)
        self.startup_output = b""
        """What the process printed before it was ready, which explains a failed start."""

        def start() -> subprocess.Popen[bytes]:
            early = {
                name: value for name, value in variables.items() if not _is_loader_variable(name)
            }
            return subprocess.Popen(
                launch.argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=early | {MARKER_VARIABLE: self.marker},
                pass_fds=launch.pass_fds,
                start_new_session=True,
            )

        self.leader = (
            _start_confined(launch.confine_thread, start) if launch.confine_thread else start()
        )
        assert self.leader.stdin and self.leader.stdout
        self._input, self.output = self.leader.stdin, self.leader.stdout
        os.set_blocking(self.output.fileno(), False)
        with suppress(BrokenPipeError):
            os.write(self._input.fileno(), b"printf '\\0'\n")

    async def wait_ready(self) -> bool:
        """Wait for the sandbox to be set up, and return whether that succeeded. Call it once."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.output, readable.set)
        try:
            async with running_timeout(SET_UP_SECONDS):
                while True:
                    try:
                        chunk = os.read(self.output.fileno(), 4096)
                    except BlockingIOError:
                        readable.clear()
                        await readable.wait()
                        continue
                    if not chunk or chunk.endswith(b"\0"):
                        return bool(chunk) and self.leader.poll() is None
                    self.startup_output += chunk
        except TimeoutError:
            raise TimeoutError(f"its sandbox was not ready after {SET_UP_SECONDS} s") from None
        finally:
            loop.remove_reader(self.output)

    def execute(self, argv: Sequence[str], *, has_input: bool) -> IO[bytes] | None:
        """Replace the waiting shell with `argv`. With `has_input`, the caller gets its input.

        The output then starts with an added NUL. Input that is sent before that may be lost, as
        the waiting shell reads ahead.
        """
        if not has_input:
            with self._input:
                self._send(f"exec {shlex.join(argv)} </dev/null")
            return None
        self._send(f"printf '\\0'; exec {shlex.join(argv)}")
        os.set_blocking(self._input.fileno(), False)
        return self._input

    def _send(self, statements: str) -> None:
        late = (
            f"{name}={value}"
            for name, value in self._variables.items()
            if _is_loader_variable(name)
        )
        exports = "".join(f"export {shlex.quote(pair)}; " for pair in late)
        # In braces, so that a line that was cut short runs no part of the command.
        self._input.write(os.fsencode(f"{{ {exports}{statements}; }}\n"))
        self._input.flush()

    def discard(self) -> None:
        """Kill and reap the unused process, and close its pipes."""
        signal_child(self.leader, signal.SIGKILL, group=True)
        with suppress(BrokenPipeError):
            self._input.close()
        self.output.close()
        self.leader.wait()


def _is_loader_variable(name: str) -> bool:
    """Whether a variable could make bwrap, or the waiting shell, load a workspace's library."""
    return name.startswith(("LD_", "DYLD_"))


def _start_confined(
    confine_thread: Callable[[], None], start: Callable[[], subprocess.Popen[bytes]]
) -> subprocess.Popen[bytes]:
    """Start a confined process without forking Soba, which would copy its page tables.

    Landlock, seccomp and capabilities belong to a thread and pass to what it starts, so a thread
    of its own can confine itself and use vfork. But that thread shares Soba's memory and is inside
    the sandbox, where a command could trace it. So this returns only once the thread is gone.
    """
    outcome: list[subprocess.Popen[bytes] | Exception] = []

    def work() -> None:
        try:
            confine_thread()
            outcome.append(start())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert thread.native_id
    with suppress(ProcessLookupError):  # `join` returns a moment before the kernel ends the thread
        while True:
            os.getsid(thread.native_id)
            os.sched_yield()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
