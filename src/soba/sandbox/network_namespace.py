"""A network namespace that a session's commands share, and that Soba can open sockets in.

Soba keeps the namespace by two descriptors, so it goes when Soba and its commands do. Only a
process with one thread can join a user namespace, so small Python programs do that for Soba.
"""

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from soba.system.python import isolated_python

_TIMEOUT_SECONDS = 10

# The first argument lists the descriptors of the namespaces, in the order in which to join them.
_JOIN = """
import ctypes, os, sys
for descriptor in map(int, sys.argv[1].split(",")):
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
        sys.exit(f"cannot join the session's network: {os.strerror(ctypes.get_errno())}")
    os.close(descriptor)
"""
# Python ignores two signals and may add a locale variable. The program must inherit neither.
_EXECUTE = """
import _signal
for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(number, _signal.SIG_DFL)
with open("/proc/self/environ", "rb") as file:
    variables = dict(pair.split(b"=", 1) for pair in file.read().split(b"\\0")[:-1])
os.execve(sys.argv[2], sys.argv[2:], variables)
"""
# A request is one byte, the address family. The reply is a socket, or one byte, the error's number.
_MAKE_SOCKETS = """
import _socket
requests = _socket.socket(fileno=0)
while family := requests.recv(1):
    try:
        made = _socket.socket(family[0])
    except OSError as error:
        requests.send(bytes([error.errno]))
        continue
    descriptor = made.fileno().to_bytes(4, sys.byteorder)
    requests.sendmsg([b"\\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
    made.close()
"""


class NetworkNamespace:
    """A private network with only a loopback interface. Its owner must call `close`."""

    def __init__(self, unshare: Sequence[str]) -> None:
        """`unshare` starts a command line that runs a program in a new network namespace.

        Raises OSError if there can be none.
        """
        self._join_and_execute = isolated_python(_JOIN + _EXECUTE)
        self._join_and_make_sockets = isolated_python(_JOIN + _MAKE_SOCKETS)
        self.descriptors = _hold_namespaces(unshare)
        """The open files that a process from `joining` needs."""
        self._socket_maker: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def joining(self, argv: Sequence[str]) -> list[str]:
        """Wrap `argv`, whose program is an absolute path, so that it runs in this network."""
        return [*self._join_and_execute, self._listed_descriptors(), *argv]

    def prepare_sockets(self) -> None:
        """Start the helper of `open_socket`, whose first call would else block until it is up."""
        with suppress(OSError):  # `open_socket` reports it
            self._running_socket_maker()

    def open_socket(self, family: socket.AddressFamily = socket.AF_INET) -> socket.socket:
        """Make a non-blocking TCP socket in this network, to bind or connect. Raises OSError."""
        requests = self._running_socket_maker()[1]
        try:
            requests.send(bytes([family]))
            error, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
            if not error:
                raise OSError("the session's network cannot be reached")
        except OSError:
            self._stop_socket_maker()
            raise
        if not descriptors:
            raise OSError(error[0], os.strerror(error[0]) if error[0] else "Too many open files")
        made = socket.socket(fileno=descriptors[0])
        made.set_inheritable(False)
        made.setblocking(False)
        return made

    def proc_folder(self) -> Path:
        """The folder that is this network's /proc/net. Raises OSError."""
        self.open_socket().close()  # the helper has then joined the network
        return Path(f"/proc/{self._running_socket_maker()[0].pid}/net")

    def close(self) -> None:
        """Let go of the network. It lasts until its last process and socket have gone."""
        self._stop_socket_maker()
        descriptors, self.descriptors = self.descriptors, ()
        for descriptor in descriptors:
            os.close(descriptor)

    def _listed_descriptors(self) -> str:
        if not self.descriptors:
            raise OSError("the session's network has been closed")
        return ",".join(map(str, self.descriptors))

    def _running_socket_maker(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        if self._socket_maker and self._socket_maker[0].poll() is not None:
            self._stop_socket_maker()
        if not self._socket_maker:
            argv = [*self._join_and_make_sockets, self._listed_descriptors()]
            ours, theirs = socket.socketpair()
            ours.settimeout(_TIMEOUT_SECONDS)
            with theirs:
                try:
                    process = subprocess.Popen(
                        argv,
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        pass_fds=self.descriptors,
                        cwd="/",
                        env={},
                        start_new_session=True,
                    )
                except BaseException:
                    ours.close()
                    raise
            self._socket_maker = process, ours
        return self._socket_maker

    def _stop_socket_maker(self) -> None:
        if self._socket_maker:
            (process, requests), self._socket_maker = self._socket_maker, None
            requests.close()
            process.kill()
            process.wait()


def _hold_namespaces(unshare: Sequence[str]) -> tuple[int, ...]:
    """Create the namespaces, and open the user namespace, if it is new, and the network's."""
    with subprocess.Popen(
        [*unshare, "/bin/sh", "-c", "echo $$; read -r line"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd="/",
        env={},
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout and process.stderr
        if not (pid := process.stdout.readline()):
            raise OSError(process.stderr.read().decode(errors="replace").strip())
        try:
            return _open_new_namespaces(int(pid))
        finally:
            # Closing its input would not end it, if an embedding app had forked meanwhile.
            os.write(process.stdin.fileno(), b"\n")


def _open_new_namespaces(pid: int) -> tuple[int, ...]:
    new = {
        kind: path
        for kind in ("user", "net")
        if not os.path.samefile(path := f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}")
    }
    if "net" not in new:
        raise OSError("no network namespace was created")
    return tuple(os.open(path, os.O_RDONLY) for path in new.values())
