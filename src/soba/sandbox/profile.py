"""What a sandboxed command may touch. It never has the network, so that needs no field."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from soba.sandbox.git_repository import repository_of
from soba.sandbox.workspace import Workspace

Access = Literal["none", "read", "write"]

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/nix/store")
# Only root can read these, but a worker may be root.
_SYSTEM_SECRETS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private")


def parents(path: str) -> Iterator[str]:
    """The folders above an absolute path, nearest first.

    Back ends handle paths as strings: with pathlib, this work doubled the time of a short command.
    """
    while path != "/":
        yield (path := path.rpartition("/")[0] or "/")


class SandboxProfile(Struct, frozen=True, kw_only=True, dict=True):
    """The nearest entry above a path decides for it, and between equals the strictest."""

    folder: Path
    """Where the command starts."""
    temp: Path
    readable: tuple[Path, ...]
    writable: tuple[Path, ...]
    protected: tuple[Path, ...] = ()
    """Read-only, though inside a writable folder. One may be missing, or a symbolic link."""
    installed: tuple[Path, ...] = ()
    """Read-only too, but too large to put back where a back end cannot close it."""
    hidden: tuple[Path, ...] = ()
    partial_tree: bool = False
    """It can write the history of the workspace's repository, but not all of its files."""

    @cached_property
    def entries(self) -> dict[str, Access]:
        groups: list[tuple[tuple[Path, ...], Access]] = [
            (self.readable, "read"),
            (self.writable, "write"),
            (self.protected, "read"),
            (self.installed, "read"),
            (self.hidden, "none"),
        ]
        return {str(path): access for paths, access in groups for path in paths}

    def access(self, path: Path | str) -> Access:
        nearest = next(filter(self.entries.__contains__, (str(path), *parents(str(path)))), None)
        return self.entries[nearest] if nearest else "none"

    def overrides_owner(self) -> bool:
        """Whether root works in someone else's folder, as in a container, and so needs
        CAP_DAC_OVERRIDE. That capability gets past neither a read-only mount nor Landlock.
        """
        return os.geteuid() == 0 and self.folder.stat().st_uid != 0


def profile_for(workspace: Workspace, *, read_only: bool = False) -> SandboxProfile:
    """The policy for the workspace as it is now: a command may have made a repository in it."""
    system = _SYSTEM if workspace.confined else ("/",)
    outside = (*map(Path, system), *workspace.shown)
    policy = SandboxProfile(
        folder=workspace.root,
        temp=workspace.temp,
        readable=(*outside, *workspace.folders),
        writable=(workspace.temp,),
        hidden=(*workspace.hidden, *map(Path, _SYSTEM_SECRETS * workspace.confined)),
    )
    folders, controls = list(workspace.folders), list(workspace.locked)
    top = workspace.root
    for folder in (workspace.root, *workspace.added):
        controls.append(folder / ".soba")
        if repository := repository_of(folder):
            controls += repository.controls
            if (
                repository.store
                and not workspace.confined
                and policy.access(repository.store) != "none"
            ):
                folders.append(repository.store)
                top = repository.top if folder == workspace.root else top
    if read_only:
        return structs.replace(policy, readable=(*outside, *folders))

    policy = structs.replace(policy, writable=tuple(folders))
    controls += [Path(os.path.realpath(path)) for path in controls if os.path.islink(path)]
    controls += filter(Path.is_symlink, workspace.installed)
    # Listing a path that is not writable anyway could only open it up: a link can lead anywhere.
    protected = [path for path in dict.fromkeys(controls) if policy.access(path) == "write"]
    installed = [path for path in workspace.installed if policy.access(path) == "write"]
    return structs.replace(
        policy,
        protected=tuple(protected),
        installed=tuple(installed),
        partial_tree=policy.access(top) != "write",
    )
