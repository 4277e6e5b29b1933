"""The folders that the file tools never open, in any mode.

The tools run in Soba's own process, so in /proc they would see its memory and its keys, which a
command does not. The others hold devices, sockets and other programs' secrets.
"""

import os
import re
from contextlib import suppress
from functools import cached_property

from soba.sandbox.workspace import Workspace

_NAMES = ("/proc/", "/sys/", "/dev/", "/run/")
_MAY_HOLD_USER_FILES = ("/dev/", "/run/")


class SystemFolders:
    """/proc, /sys, /dev and /run, less the session's own folders, as in /run/media or /dev/shm."""

    def __init__(self, workspace: Workspace) -> None:
        own = (f"{folder}/" for folder in (*workspace.folders, *workspace.extra_readable))
        self._open = tuple(
            prefix
            for prefix in own
            if prefix.startswith(_MAY_HOLD_USER_FILES)
            if prefix not in _NAMES
        )

    @cached_property
    def prefixes(self) -> tuple[str, ...]:
        """The folders, each with a final slash, and /proc's other mounts, as in a chroot."""
        found = list(_NAMES)
        with suppress(OSError), open("/proc/self/mounts", "rb") as table:
            for _, point, kind, *_ in (line.split(b" ") for line in table):
                if kind == b"proc" and not point.startswith(b"/proc/"):
                    point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)
                    found.append(f"{os.fsdecode(point)}/")
        return tuple(dict.fromkeys(found))

    def holding(self, path: str) -> str | None:
        """The closed folder that an absolute, normalised path is in, if there is one."""
        path += "/"
        for prefix in self.prefixes:
            # Some file systems ignore case.
            if path.startswith(prefix) or path[: len(prefix)].lower() == prefix:
                is_open = prefix in _MAY_HOLD_USER_FILES and path.startswith(self._open)
                if not is_open:
                    return prefix.removesuffix("/")
        return None
