"""A process that is in a command's sandbox, and waits there to be told the command."""

import asyncio
import os
import re
import select
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from soba.sandbox.backend import Launch
from soba.sandbox.file_identity import file_identities
from soba.system.process import signal_child

WAITER = ("/bin/sh", "-s")
"""What a gate's launch is to run."""

_SET_UP_SECONDS = 30


class PendingProcess:
    """In a new session, with one pipe for all output. Its owner must call `open` or `discard`."""

    def __init__(self, launch: Launch, folder: Path, variables: dict[str, str], token: str) -> None:
        self.launch = launch
        self._variables = variables
        self.mark = f"{token}-{os.urandom(6).hex()}"
        """In a variable, by which a process is known after it has left its group."""
        self.anchors = file_identities(launch.mounts)
        self.complaint = b""
        """What it printed in place of getting ready."""
        self._heritage = _heritage() if launch.plan else None
        self._table = os.open("/proc/self/mountinfo", os.O_RDONLY) if launch.plan else None

        def start() -> subprocess.Popen[bytes]:
            early = {name: value for name, value in variables.items() if not _for_loader(name)}
            return subprocess.Popen(
                launch.argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=early | {"SOBA_COMMAND": self.mark},
                pass_fds=launch.descriptors,
                start_new_session=True,
            )

        try:
            self.leader = _confined(launch.prepare, start) if launch.prepare else start()
        except BaseException:
            self._close_table()
            raise
        assert self.leader.stdin and self.leader.stdout
        self._input, self.output = self.leader.stdin, self.leader.stdout
        os.set_blocking(self.output.fileno(), False)
        with suppress(BrokenPipeError):
            os.write(self._input.fileno(), b"printf '\\0'\n")

    def can_replace(self, new: "PendingProcess") -> bool:
        """Whether a command would find the same behind both. Call it once."""
        if self._table is None:
            return False
        # A file system that is mounted later shows in the sandbox, and is writable there.
        changes = select.poll()
        changes.register(self._table, select.POLLPRI)
        return not changes.poll(0) and self._traits() == new._traits()

    def _traits(self) -> tuple[object, ...]:
        return self.launch.plan, self.launch.exposed, self.anchors, self._variables, self._heritage

    async def ready(self) -> bool:
        """Wait until the sandbox is set up, and say whether it was. Call it once."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.output, readable.set)
        try:
            async with asyncio.timeout(_SET_UP_SECONDS):
                while True:
                    try:
                        chunk = os.read(self.output.fileno(), 4096)
                    except BlockingIOError:
                        readable.clear()
                        await readable.wait()
                        continue
                    if not chunk or chunk.endswith(b"\0"):
                        return bool(chunk) and self.leader.poll() is None
                    self.complaint += chunk
        except TimeoutError:
            raise TimeoutError(f"its sandbox was not ready after {_SET_UP_SECONDS} s") from None
        finally:
            loop.remove_reader(self.output)

    def open(self, argv: Sequence[str]) -> None:
        """Become `argv`, with empty input."""
        late = (f"{name}={value}" for name, value in self._variables.items() if _for_loader(name))
        exports = "".join(f"export {shlex.quote(pair)}; " for pair in late)
        # In braces, so that a line that was cut short runs no part of the command.
        line = os.fsencode(f"{{ {exports}exec {shlex.join(argv)} </dev/null; }}\n")
        self._close_table()
        with self._input:
            self._input.write(line)

    def discard(self) -> None:
        signal_child(self.leader, signal.SIGKILL, group=True)
        self._close_table()
        self._input.close()
        self.output.close()
        self.leader.wait()

    def _close_table(self) -> None:
        if self._table is not None:
            os.close(self._table)
            self._table = None


def _heritage() -> object:
    """What a child gets from Soba's process, and an app that embeds Soba may change."""
    status, limits = (Path("/proc/self", name).read_bytes() for name in ("status", "limits"))
    return re.findall(rb"\n(?:Umask|Uid|Gid|Groups):.*", status), limits


def _for_loader(name: str) -> bool:
    """Such a variable could have bwrap, or the gate, run a library from the workspace."""
    return name.startswith(("LD_", "DYLD_"))


def _confined(
    prepare: Callable[[], None], start: Callable[[], subprocess.Popen[bytes]]
) -> subprocess.Popen[bytes]:
    """Start a confined process without forking Soba, which would copy its page tables.

    Landlock, seccomp and capabilities belong to a thread and pass to what it starts, so a thread
    of its own can confine itself and use vfork. But that thread shares Soba's memory and is inside
    the sandbox, where a command could trace it. So this returns only once the thread is gone.
    """
    outcome: list[subprocess.Popen[bytes] | Exception] = []

    def work() -> None:
        try:
            prepare()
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
