"""The bubblewrap back end: namespaces, and a view of the file system built from mounts."""

import os
import stat
from collections.abc import Collection, Iterator, Sequence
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
from soba.sandbox.mount_pins import pinning_mounts
from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import SandboxProfile, parents
from soba.system.programs import trusted_program

_Mounts = dict[str, tuple[str, ...]]
"""For each mount point, the option that goes before it."""


class Bubblewrap:
    """The Linux back end that runs each command under `bwrap`, in namespaces of its own."""

    name = "bubblewrap"
    can_protect_subpaths = True
    can_confine_reads = True
    needs_placeholders = True
    can_reuse = True
    has_tmp = True
    localhost: Localhost = "private"
    limits: tuple[str, ...] = (
        "/tmp is the session's own temp folder.",
        "localhost is the sandbox's own, not the user's.",
        "Making a file beside the user's settings or credentials, or a link to them, can fail.",
    )

    def __init__(self, profile: SandboxProfile) -> None:
        program = trusted_program("bwrap", profile.writable)
        if program is None:
            raise SandboxUnavailable("bwrap is not installed (its package is called bubblewrap)")
        self._program = self.detail = program
        # A network namespace holds these families. It does not hold a virtual machine's vsock.
        self._filter = seccomp.build_filter(
            [seccomp.UNIX, seccomp.INET, seccomp.INET6, seccomp.NETLINK]
        )

    @contextmanager
    def launch_spec(
        self, profile: SandboxProfile, argv: Sequence[str], *, as_init: bool = False
    ) -> Iterator[SandboxLaunchSpec]:
        """Wrap `argv` in a `bwrap` command line, which reads its seccomp filter from a pipe."""
        # No --new-session or --die-with-parent: the command has no terminal anyway, and the
        # namespace's first process must stay in the process group, whose end is then its own.
        options = ["--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"]
        if not profile.network:
            options.append("--unshare-net")
        if as_init:
            options.append("--as-pid-1")
        if profile.needs_dac_override():  # in a user namespace this would not reach others' files
            options += ["--cap-add", "CAP_DAC_OVERRIDE"]
        else:
            options.append("--unshare-user-try")
        mounts = _plan_mounts(profile)
        covered = _covered_mounts(profile, mounts)
        for point in sorted(mounts):  # a folder sorts before what is in it
            options += [*mounts[point], point]
            if point in covered:
                for folder in (*covered[point], point):
                    options += ["--bind", folder, folder]
        for point, option in sorted(mounts.items()):  # last, as mount points may be made inside
            if option[-1] == "--tmpfs":
                options += ["--remount-ro", point]
        options += ["--chdir", str(profile.folder)]

        source, sink = os.pipe()
        try:
            with open(sink, "wb") as pipe:
                pipe.write(self._filter)
            wrapped = [self._program, *options, "--seccomp", str(source), *argv]
            network = profile.network
            yield SandboxLaunchSpec(
                network.joining(wrapped) if network else wrapped,
                pass_fds=(source, *(network.descriptors if network else ())),
                group_kill_ends_all=True,
                unenforced_paths=[
                    path for path in profile.protected if not _is_read_only(str(path), mounts)
                ],
                mount_points=[
                    *mounts,
                    *(folder for folders in covered.values() for folder in folders),
                    *_mount_points_in_temp(mounts, profile),
                ],
                fingerprint=options,
            )
        finally:
            os.close(source)

    def create_network(self, profile: SandboxProfile) -> NetworkNamespace:
        """Create a network namespace, inside a user namespace unless commands must have none."""
        if profile.exposes_python():  # it joins the network from outside the sandbox
            raise SandboxUnavailable("Soba's Python is in a writable folder")
        user = [] if profile.needs_dac_override() else ["--unshare-user-try"]
        try:
            return NetworkNamespace([self._program, *user, "--unshare-net", "--ro-bind", "/", "/"])
        except OSError as error:
            raise SandboxUnavailable(str(error)) from error

    def gaps(self) -> list[Gap]:
        """List what mounts, which are fixed when a command starts, cannot enforce."""
        return [
            ("writes", "A file system that is mounted while a command runs can be open to it."),
            ("credentials", "One that is made or replaced while a command runs is open to it."),
            MISSING_CREDENTIALS_GAP,
            FOLDER_MODES_GAP,
            (
                "authority",
                "One in a writable folder that you replace while a command runs is open to that "
                "command. Soba stops a background command when that happens.",
            ),
            (
                "sockets",
                "Outside /run and /tmp, a socket is reachable if it was opened after the command "
                "started, by a relative path, or from another network namespace.",
            ),
            (
                "controls",
                "One that is missing or is a symbolic link can be made or replaced. Soba undoes "
                "that when the command ends, and before another starts.",
            ),
            NEW_REPOSITORIES_GAP,
        ]


def _mount_points_in_temp(mounts: _Mounts, profile: SandboxProfile) -> list[str]:
    """Where the mount points below a replaced /tmp really are."""
    if mounts.get("/tmp") != ("--bind", str(profile.temp)):
        return []
    return [f"{profile.temp}{point[4:]}" for point in mounts if os.path.dirname(point) == "/tmp"]


def _is_read_only(path: str, mounts: _Mounts) -> bool:
    return path in mounts and mounts[path][0] in ("--ro-bind", "--tmpfs")


def _is_mountable(path: str) -> bool:
    """Whether a path exists and is no link.

    Mounting on a missing path would leave the mount point behind in the user's folder.
    """
    return os.access(path, os.F_OK) and not os.path.islink(path)


def _plan_mounts(profile: SandboxProfile) -> _Mounts:
    mounts: _Mounts = {}
    entries = {path: access for path, access in profile.entries.items() if _is_mountable(path)}
    for path, access in entries.items():
        if access != "none":
            mounts[path] = ("--bind" if access == "write" else "--ro-bind", path)
        elif profile.access(os.path.dirname(path)) == "none":
            continue
        elif os.path.isdir(path):
            mounts[path] = ("--tmpfs",)
        else:
            mounts[path] = ("--ro-bind", os.devnull)
    if profile.locks_private_folders():
        folders = (path for path in map(str, profile.private) if mounts.get(path) == ("--tmpfs",))
        mounts |= dict.fromkeys(folders, ("--perms", "0", "--tmpfs"))
    else:
        mounts |= dict.fromkeys(profile.tracked_in_private, ("--ro-bind", os.devnull))
    # A mount point cannot be renamed. Any other folder above a restricted path could be, and the
    # next command would find that path open under its new name.
    restricted = {path for path, access in entries.items() if access != "write"}
    restricted -= set(map(str, profile.private))  # see `_covered_mounts`
    for parent in {parent for path in restricted for parent in parents(path)}:
        if parent not in mounts and profile.access(parent) == "write":
            mounts[parent] = ("--bind", parent)
    for path, access in pinning_mounts(profile.pinned, profile.access).items():
        mounts[path] = ("--bind" if access == "write" else "--ro-bind", path)

    for path, access in profile.entries.items():  # such as /bin, where all of / is not there
        if (
            access == "read"
            and os.path.islink(path)
            and profile.access(os.path.dirname(path)) == "none"
        ):
            mounts[path] = ("--symlink", os.readlink(path))
    mounts |= {"/dev": ("--dev",), "/proc": ("--proc",)}
    # Root needs no capability to change the kernel's settings, and bubblewrap leaves them open.
    if os.geteuid() == 0 and _is_mountable("/proc/sys"):
        mounts["/proc/sys"] = ("--ro-bind", "/proc/sys")
    # These two hold most sockets, and many programs write to /tmp whatever TMPDIR says.
    for shared, option in (("/tmp", ("--bind", str(profile.temp))), ("/run", ("--tmpfs",))):
        if shared not in mounts and _is_mountable(shared) and profile.access(shared) != "write":
            mounts[shared] = option
            for branch in _entries_to_keep(shared, profile):
                mounts.setdefault(branch, ("--ro-bind", branch))

    for socket in _unix_sockets():
        above = next(filter(mounts.__contains__, parents(socket)), None)
        if above and mounts[above][1:] == (above,):  # the real folder shows there
            mounts[socket] = ("--ro-bind", os.devnull)
    return {point: mounts[point] for point in _reachable(mounts, profile)}


def _reachable(paths: Collection[str], profile: SandboxProfile) -> list[str]:
    """Leave out the paths in other users' closed folders, which only root's Soba can see.

    A command cannot enter those folders, and bubblewrap fails if it is to mount in one.
    """
    if os.geteuid() != 0 or profile.needs_dac_override():
        return list(paths)
    above = {parent for path in paths for parent in parents(path)}
    # A command starts in the workspace, and so need not enter the folders above that.
    closed = set(filter(_is_closed_to_root, above.difference(parents(str(profile.folder)))))
    return [path for path in paths if not closed or closed.isdisjoint(parents(path))]


def _is_closed_to_root(folder: str) -> bool:
    """Whether root surely cannot enter a folder without its capabilities."""
    try:
        status = os.stat(folder)
        is_member = status.st_gid in (os.getegid(), *os.getgroups())
        if status.st_uid == 0 or status.st_mode & (stat.S_IXGRP if is_member else stat.S_IXOTH):
            return False
        return "system.posix_acl_access" not in os.listxattr(folder)
    except OSError:
        return False


def _covered_mounts(profile: SandboxProfile, mounts: _Mounts) -> dict[str, list[str]]:
    """List the folders above private files, by the writable mount that they are in.

    They must be mount points, so that they cannot be renamed. But nothing can be renamed from one
    mount into another, which `git mv` needs. So the outer mount is made again on top of them: the
    kernel protects a mount point even where it is covered.
    """
    above = {up for path in (*profile.private, *profile.private_links) for up in parents(str(path))}
    covered: dict[str, list[str]] = {}
    # The deepest comes first, as an outer one would cover the rest.
    for folder in sorted(_reachable(above - mounts.keys(), profile), reverse=True):
        outer = next(filter(mounts.__contains__, parents(folder)), None)
        if outer and mounts[outer] == ("--bind", outer):
            covered.setdefault(outer, []).append(folder)
    return covered


def _entries_to_keep(shared: str, profile: SandboxProfile) -> set[str]:
    """List the entries of a replaced folder that hold the workspace, the home or programs."""
    needed = [*profile.readable, *profile.writable, os.path.expanduser("~"), *os.get_exec_path()]
    inside = [
        path for path in map(os.path.normpath, map(str, needed)) if path.startswith(f"{shared}/")
    ]
    branches = {"/".join(path.split("/")[:3]) for path in inside}
    return {path for path in branches if os.path.exists(path) and profile.access(path) != "none"}


def _unix_sockets() -> set[str]:
    """The Unix sockets in use. A read-only mount does not stop a connection to one."""
    names, found = set(), set()
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        names = {line[line.index(b" /") + 1 : -1] for line in table if b" /" in line}
    for name in names:
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(name).st_mode):
                found.add(os.path.realpath(os.fsdecode(name)))
    return found
