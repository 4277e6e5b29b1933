"""A sandbox that runs one foreground command after another.

Setting bubblewrap up takes several times as long as a short command. So a sandbox is used again,
but only if a new one would be the same: nothing that it was built from has changed, and the last
command left no process or other trace in it.
"""

import asyncio
import marshal
import os
import re
import select
import signal
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Self

from soba.sandbox.backend import SET_UP_SECONDS, SandboxLaunchSpec
from soba.sandbox.file_identity import file_identities
from soba.system.process import signal_child
from soba.system.python import isolated_python
from soba.system.reaper import OrphanReaper
from soba.system.timeouts import running_timeout
from soba.tools.shell.process import CommandProcess

_REPLY = struct.Struct("=h?")
"""A command's return code, and whether the sandbox is as it was before the command."""

# This is process 1, so no signal from inside can stop it and every orphan becomes its child. It is
# not dumpable, so a command can neither trace it nor take its socket. A request is a length, with
# the command's output attached, and then the command's arguments and variables.
_INIT = """
import _signal, _socket, ctypes, marshal, os, struct

def read(path):
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None

def state():
    paths = ("self/limits", "self/oom_score_adj", "sysvipc/msg", "sysvipc/sem", "sysvipc/shm")
    return (
        [read(f"/proc/{path}") for path in paths],
        [(os.stat(path).st_ctime_ns, os.listdir(path)) for path in ("/dev", "/dev/shm")],
        [os.stat(path).st_mode for path in ("/dev/pts", "/dev/pts/ptmx")],
        libc.syscall(IOPRIO_GET, 1, 0),
        (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0), os.sched_getaffinity(0)),
    )

def is_clean():
    try:
        while os.waitpid(-1, os.WNOHANG | WALL)[0]:
            pass
    except ChildProcessError:
        try:
            return state() == original
        except OSError:
            pass
    return False

def run(argv, variables, sink):
    streams = [(os.POSIX_SPAWN_DUP2, sink, 1), (os.POSIX_SPAWN_DUP2, sink, 2)]
    streams.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    ignored = (_signal.SIGPIPE, _signal.SIGXFSZ)
    try:
        shell = os.posix_spawn(argv[0], argv, variables, file_actions=streams, setsigdef=ignored)
    except OSError as error:
        os.write(sink, argv[0] + f": {error.strerror}\\n".encode())
        return 127
    finally:
        os.close(sink)
    while (ended := os.waitpid(-1, WALL))[0] != shell:
        pass
    return os.waitstatus_to_exitcode(ended[1])

WALL, SET_DUMPABLE, SET_NAME, NAME = 0x40000000, 4, 15, b"soba-sandbox"
IOPRIO_GET = 252 if os.uname().machine == "x86_64" else 31  # AArch64 and RISC-V
libc = ctypes.CDLL(None)
assert os.getpid() == 1 and libc.prctl(SET_DUMPABLE, ctypes.c_ulong(0)) == 0
_signal.signal(_signal.SIGINT, _signal.SIG_DFL)
# Under its own name and arguments, `pgrep python` or `pgrep -f` would find it.
start, end = map(int, read("/proc/self/stat").rpartition(b")")[2].split()[45:47])
ctypes.memmove(start, NAME.ljust(end - start, b"\\0"), end - start)
libc.prctl(SET_NAME, NAME)

requests, original = _socket.socket(fileno=0), state()
requests.send(b"\\0")
while (received := requests.recvmsg(4, _socket.CMSG_LEN(4), _socket.MSG_CMSG_CLOEXEC))[0]:
    request = marshal.loads(requests.recv(*struct.unpack("I", received[0]), _socket.MSG_WAITALL))
    code = run(*request, *struct.unpack("i", received[1][0][2]))
    requests.send(struct.pack("=h?", code, clean := is_clean()))
    if not clean:  # exiting now would kill what is left before it has had time to finish
        requests.recv(1)
        break
"""


def init_program() -> list[str]:
    """The program that a `ReusableSandbox`'s launch must run as process 1. Raises OSError."""
    return isolated_python(_INIT)


class ReusableSandbox:
    """A running sandbox whose first process starts commands. Its owner must call `close`."""

    def __init__(self, launch: SandboxLaunchSpec, folder: Path, reaper: OrphanReaper) -> None:
        self.unenforced_paths = launch.unenforced_paths
        self.mount_identities = file_identities(launch.mount_points)
        self._fingerprint = launch.fingerprint
        self._inherited_state = _inherited_process_state()
        self._reaper = reaper
        self._mount_table = open("/proc/self/mountinfo", "rb", buffering=0)  # noqa: SIM115
        self.requests, theirs = socket.socketpair()
        try:
            with theirs:
                self._leader = subprocess.Popen(
                    launch.argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd=folder,
                    env={},
                    pass_fds=launch.pass_fds,
                    start_new_session=True,
                )
        except BaseException:
            self._mount_table.close()
            self.requests.close()
            raise
        self.requests.setblocking(False)
        reaper.watch(self._leader.pid)

    async def wait_ready(self) -> bool:
        """Wait for the sandbox to be set up, and return whether that succeeded. Call it once."""
        try:
            async with running_timeout(SET_UP_SECONDS):
                return bool(await asyncio.get_running_loop().sock_recv(self.requests, 1))
        except OSError:
            return False

    def is_same_as(self, launch: SandboxLaunchSpec) -> bool:
        """Whether this idle sandbox is what `launch` would build now. If not, it must be closed."""
        # A file system that is mounted later shows in the sandbox, and is writable there.
        changes = select.poll()
        changes.register(self._mount_table, select.POLLPRI)
        changes.register(self.requests, select.POLLIN)  # its first process has been killed
        return (
            not changes.poll(0)
            and self._reaper.alive
            and launch.fingerprint == self._fingerprint
            and launch.unenforced_paths == self.unenforced_paths
            and file_identities(launch.mount_points) == self.mount_identities
            and _inherited_process_state() == self._inherited_state
        )

    async def send_command(self, argv: Sequence[str], variables: dict[str, str], sink: int) -> None:
        """Have a command started, with the descriptor `sink` as its output."""
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        request = marshal.dumps((list(map(os.fsencode, argv)), encoded))
        socket.send_fds(self.requests, [struct.pack("I", len(request))], [sink])
        await asyncio.get_running_loop().sock_sendall(self.requests, request)

    def signal(self, number: int) -> None:
        """Signal the sandbox's process group. KILL ends every process in the sandbox."""
        signal_child(self._leader, number, group=True)

    def close(self) -> None:
        """Kill every process in the sandbox."""
        self.signal(signal.SIGKILL)
        self._reaper.forget(self._leader.pid)
        self._mount_table.close()
        self.requests.close()
        threading.Thread(target=self._leader.wait, daemon=True).start()


class ReusableSandboxCommand(CommandProcess):
    """A command that runs in a `ReusableSandbox`, and owns that sandbox until it ends."""

    @classmethod
    async def start(
        cls,
        sandbox: ReusableSandbox,
        argv: Sequence[str],
        variables: dict[str, str],
        on_output: Callable[[bytes], None],
        on_reusable: Callable[[ReusableSandbox], None],
    ) -> Self:
        """Start `argv` with empty input. `on_reusable` gets the sandbox if it is left as it was."""
        output, sink = os.pipe()
        try:
            await sandbox.send_command(argv, variables, sink)
        except BaseException:
            os.close(output)
            raise
        finally:
            os.close(sink)
        os.set_blocking(output, False)
        return cls(sandbox, os.fdopen(output, "rb", buffering=0), on_output, on_reusable)

    def __init__(
        self,
        sandbox: ReusableSandbox,
        output: IO[bytes],
        on_output: Callable[[bytes], None],
        on_reusable: Callable[[ReusableSandbox], None],
    ) -> None:
        super().__init__(output, on_output, None, sandbox.mount_identities)
        self._sandbox, self._on_reusable = sandbox, on_reusable
        self._is_clean = self._was_signalled = False
        self._loop.add_reader(sandbox.requests, self._on_reply)

    def _on_reply(self) -> None:
        self._loop.remove_reader(self._sandbox.requests)
        try:
            code, self._is_clean = _REPLY.unpack(self._sandbox.requests.recv(_REPLY.size))
        except (OSError, struct.error):  # the sandbox has been killed
            code = -signal.SIGKILL
        self._set_exited(code)

    def _signal(self, number: int) -> None:
        if self._was_signalled or not self._is_clean:
            self._was_signalled = True
            self._sandbox.signal(number)

    def _release(self) -> None:
        self._loop.remove_reader(self._sandbox.requests)
        if self._was_signalled:
            self._sandbox.close()
        else:
            self._on_reusable(self._sandbox)


def _inherited_process_state() -> object:
    """Read the umask, ids and limits that a child inherits, which an embedding app may change."""
    status, limits = (Path("/proc/self", name).read_bytes() for name in ("status", "limits"))
    return re.findall(rb"\n(?:Umask|Uid|Gid|Groups):.*", status), limits
