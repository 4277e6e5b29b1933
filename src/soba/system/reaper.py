"""A small process that ends commands and agents if Soba dies and so cannot."""

import os
import signal
import subprocess
from contextlib import suppress

from soba.system.process import signal_child

# Each line lists the process groups that are running. The input ends when Soba does.
_SCRIPT = """while read -r line; do groups=$line; done
if [ "$1" != 0 ] && [ -n "$groups" ]; then
  for group in $groups; do kill -TERM "-$group"; done; sleep "$1"
fi
for group in $groups; do kill -KILL "-$group"; done
for file in $(grep -lsF "$0" /proc/[0-9]*/environ); do
  file=${file#/proc/}; kill -KILL "${file%/*}"
done"""


class OrphanReaper:
    """A helper process that kills the watched process groups if Soba dies."""

    def __init__(self, grace_seconds: int = 0) -> None:
        """With `grace_seconds`, the groups first get TERM, and that long to act on it."""
        self.token = os.urandom(12).hex()
        """Any process with this in its environment is killed too, even outside those groups."""
        self._groups: set[int] = set()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, self.token, str(grace_seconds)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": "/usr/bin:/bin:/run/current-system/sw/bin"},
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        """Whether the helper process is still running."""
        return self._process.poll() is None

    def new_marker(self) -> str:
        """Make a value for one command's environment, by which its processes can be found."""
        return f"{self.token}-{os.urandom(6).hex()}"

    def watch(self, group: int) -> None:
        """Add a process group to those that are killed if Soba dies."""
        self._groups.add(group)
        self._send_groups()

    def forget(self, group: int) -> None:
        """Stop watching a process group that has been ended."""
        self._groups.discard(group)
        self._send_groups()

    def close(self) -> None:
        """End the helper process, and leave the watched groups alone."""
        with self._process:
            signal_child(self._process, signal.SIGKILL)

    def kill_all(self) -> None:
        """Kill all that would be killed if Soba died, and end the helper process. It blocks."""
        with suppress(BrokenPipeError):
            self._process.communicate()

    def _send_groups(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # it was killed, or is closed
            self._process.stdin.write(" ".join(map(str, self._groups)).encode() + b"\n")
