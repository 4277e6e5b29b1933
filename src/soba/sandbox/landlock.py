"""The Landlock back end, which needs no program and no privilege.

Landlock can only grant, and a grant covers all that lies below it. So a folder that holds a
hidden or pinned path is granted entry by entry, and nothing can be created in it. That price is too
high for git's control files, which are in every project and so are not kept read-only at all.
"""

import ctypes
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from soba.sandbox import seccomp
from soba.sandbox.backend import (
    FOLDER_MODES_GAP,
    MISSING_CREDENTIALS_GAP,
    NEW_REPOSITORIES_GAP,
    Gap,
    Localhost,
    SandboxLaunchSpec,
    SandboxUnavailable,
)
from soba.sandbox.case_folding import fold_case
from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import SandboxProfile

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _PATH_BENEATH = 1
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_FILTER = 22, 38, 2
_CAPABILITIES_V3, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICE = 1 << 6 | 1 << 11
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_RIGHTS_SINCE = {1: _REFER - 1, 2: _REFER, 3: _TRUNCATE, 5: _IOCTL_DEV, 9: _RESOLVE_UNIX}
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_SCOPES_SINCE, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 3

# The rest of /dev stays closed: it has the disks, and the user's terminals.
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_SHARED_MEMORY = "/dev/shm"  # locks between processes live there, as for multiprocessing

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def _call_libc(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def kernel_abi() -> int:
    """Return the kernel's Landlock ABI version. Raises SandboxUnavailable if it has none."""
    try:
        return _call_libc("syscall", _CREATE_RULESET, 0, 0, _GET_VERSION)
    except OSError as error:
        raise SandboxUnavailable(f"this kernel does not offer it ({error.strerror})") from error


class Landlock:
    """The Linux back end that confines a command with Landlock rules and a seccomp filter."""

    name = "landlock"
    can_protect_subpaths = False
    can_confine_reads = True
    needs_placeholders = False
    can_reuse = False
    has_tmp = False
    localhost: Localhost = "none"

    def __init__(self) -> None:
        self._abi = kernel_abi()
        self._rights = sum(rights for since, rights in _RIGHTS_SINCE.items() if since <= self._abi)
        self.detail = f"ABI {self._abi}, with seccomp"
        self.limits: tuple[str, ...] = (
            "Write to $TMPDIR, as /tmp is read-only.",
            "There is no localhost and no pseudo-terminal.",
            "No file can be made beside or above the user's settings, skills or credentials, as at "
            "the top of the home folder.",
        )
        families = [seccomp.NETLINK]
        if self._rights & _RESOLVE_UNIX:
            families.append(seccomp.UNIX)
        else:
            self.limits += ("A command cannot open Unix sockets, even its own.",)
        if not self._rights & _REFER:
            self.limits += ("A file can be copied to another folder, but not renamed into it.",)
        self._filter = ctypes.create_string_buffer(seccomp.build_filter(families))

    @contextmanager
    def launch_spec(
        self, profile: SandboxProfile, argv: Sequence[str], *, as_init: bool = False
    ) -> Iterator[SandboxLaunchSpec]:
        """Build a ruleset for `profile`, which the thread that starts `argv` applies to itself."""
        scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if self._abi >= _SCOPES_SINCE else 0
        handled = struct.pack("QQQ", self._rights, 0, scopes)
        kept = _CAP_DAC_OVERRIDE if profile.needs_dac_override() else 0
        capabilities = struct.pack("6I", kept, kept, 0, 0, 0, 0)
        header = struct.pack("Ii", _CAPABILITIES_V3, 0)
        program = struct.pack("HP", len(self._filter) // 8, ctypes.addressof(self._filter))
        ruleset = _call_libc("syscall", _CREATE_RULESET, handled, len(handled), 0)

        # The arguments are built above, so that a forked process has only system calls to make.
        def confine_thread() -> None:
            _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            _call_libc("capset", header, capabilities)
            _call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
            _call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_FILTER, program, 0, 0)

        try:
            for path, rights in _rules(profile):
                _add_rule(ruleset, path, rights & self._rights)
            yield SandboxLaunchSpec(
                argv, confine_thread=confine_thread, unenforced_paths=profile.protected
            )
        finally:
            os.close(ruleset)

    def create_network(self, profile: SandboxProfile) -> NetworkNamespace:
        """Raise SandboxUnavailable."""
        raise SandboxUnavailable("Landlock has no network namespaces")

    def gaps(self) -> list[Gap]:
        """List what Landlock cannot enforce, which depends on the kernel's version."""
        gaps: list[Gap] = [
            ("writes", "The mode and times of the user's files can be changed anywhere."),
            ("writes", f"Shared memory, {_SHARED_MEMORY} included, is writable."),
            ("credentials", "The names of the files in them can be listed."),
            MISSING_CREDENTIALS_GAP,
            FOLDER_MODES_GAP,
            ("processes", "Their command lines can be read, and their priority and limits set."),
            (
                "controls",
                "Landlock cannot close part of a writable folder. Soba undoes a change when the "
                "command ends, and before another starts.",
            ),
            NEW_REPOSITORIES_GAP,
            ("ending", "One that leaves the command's session and clears its environment stays."),
        ]
        if not self._rights & _TRUNCATE:
            gaps.append(("writes", "Before Linux 6.2, any of the user's files can be emptied."))
        if self._abi < _SCOPES_SINCE:
            gaps.append(("processes", "Before Linux 6.12, they can be sent signals."))
        if self._rights & _RESOLVE_UNIX:
            gaps.append(("sockets", "One inside a writable folder is reachable."))
        return gaps


def _rules(profile: SandboxProfile) -> Iterator[tuple[str, int]]:
    read, write = _EXECUTE | _READ_FILE, ~_MAKE_DEVICE
    hidden = list(map(str, profile.hidden))
    for folder in profile.readable:
        yield str(folder), _READ_DIR
        yield from ((path, read) for path in _paths_excluding(str(folder), [*hidden, "/dev"]))
    # The folders above a path are kept as they are by leaving that path out.
    above = set(map(os.path.dirname, profile.pinned))
    closed = [
        path for path in profile.pinned if path not in above or profile.access(path) != "write"
    ]
    closed += (path for path in hidden if os.access(path, os.F_OK))
    # Other programs' shared memory is no part of the system that a confined command may read.
    shared = [_SHARED_MEMORY] if profile.access("/") != "none" else []
    for name in (*map(str, profile.writable), *shared):
        yield from ((path, write) for path in _paths_excluding(name, closed))
    yield from ((device, _FILE_RIGHTS) for device in _DEVICES)


def _paths_excluding(folder: str, excluded: Sequence[str]) -> Iterator[str]:
    """Yield the fewest paths that cover all of `folder` but `excluded`."""
    if folder in excluded:
        return
    prefix = os.path.join(folder, "")
    inside = [path for path in excluded if path.startswith(prefix)]
    if not inside:
        yield folder
    elif not os.path.islink(folder):
        leading = {path.removeprefix(prefix).partition("/")[0] for path in inside}
        with suppress(OSError):
            for name in _list_folder(prefix, leading):
                yield from (
                    _paths_excluding(prefix + name, inside) if name in leading else [prefix + name]
                )


def _list_folder(prefix: str, expected: set[str]) -> list[str]:
    """List a folder. Where it ignores case, an entry that is in `expected` gets that spelling."""
    names = os.listdir(prefix)
    unlisted = {fold_case(name): name for name in expected.difference(names)}
    for index, name in enumerate(names if unlisted else ()):
        if (other := unlisted.get(fold_case(name))) and os.path.lexists(prefix + other):
            names[index] = other
    return names


def _add_rule(ruleset: int, path: str, rights: int) -> None:
    """Grant rights on a path. A missing path or a link is skipped: a link's target decides."""
    with suppress(OSError):
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            mode = os.fstat(target).st_mode
            if not stat.S_ISLNK(mode):
                rule = struct.pack(
                    "=Qi", rights & (-1 if stat.S_ISDIR(mode) else _FILE_RIGHTS), target
                )
                _call_libc("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        finally:
            os.close(target)
