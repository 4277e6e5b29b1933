"""Signalling every process that a command has started."""

import os
import signal
from contextlib import suppress

from soba.system.process import send_signal

MARKER_VARIABLE = "SOBA_COMMAND"
"""Its value identifies a command's process even after that has left the group."""
_MAX_KILL_ROUNDS = 10


class ProcessTree:
    """A process group, and the processes that leave it. Create it before the leader starts any."""

    def __init__(self, group: int, marker: str, *, group_kill_ends_all: bool) -> None:
        self._group, self._marker = group, marker
        self._earlier_pids = None if group_kill_ends_all else _process_ids()

    def signal(self, number: int) -> None:
        """Signal the process group, and the processes that have left it."""
        # A process may fork between being found and being killed.
        for _ in range(_MAX_KILL_ROUNDS if number == signal.SIGKILL else 1):
            send_signal(self._group, number, group=True)
            if not self._signal_escaped(number):
                break

    def _signal_escaped(self, number: int) -> bool:
        """Signal the processes that left the group, and return whether there were any."""
        group, found = self._group, False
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
