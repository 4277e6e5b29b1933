"""The interface of a sandbox back end, and the guarantees that each one should give."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import SandboxProfile

Guarantee = Literal[
    "writes",
    "network",
    "sockets",
    "credentials",
    "authority",
    "processes",
    "controls",
    "soba",
    "ending",
]

GUARANTEES: dict[Guarantee, str] = {
    "writes": "Writes stay in the workspace, its git folder, added folders and the temp folder",
    "network": "Only the hosts and the local ports that you allow can be reached",
    "sockets": "Other programs' Unix sockets are out of reach",
    "credentials": "Soba's home and the usual credential folders cannot be read",
    "authority": "Your settings, keys, grants and skills cannot be created, changed or redirected",
    "processes": "Other processes and their environment are out of reach",
    "controls": ".git/hooks, .git/config and .soba/ are read-only",
    "soba": "What Soba itself runs and imports cannot be changed",
    "ending": "Every process of a command ends with it, and with Soba",
}


Localhost = Literal["private", "shared", "none"]

Gap = tuple[Guarantee, str]
"""A guarantee, and one way in which a back end falls short of it."""

NEW_REPOSITORIES_GAP: Gap = (
    "controls",
    "A repository nested in the workspace is not covered, nor one that was made after a "
    "command started, from that command.",
)

MISSING_CREDENTIALS_GAP: Gap = (
    "credentials",
    "Another program's can be created, in a writable folder that holds none of your settings.",
)
SHARED_SERVERS_GAP: Gap = (
    "network",
    "Encrypted traffic is not read, so other sites on an allowed host's server can be reached.",
)
FOLDER_MODES_GAP: Gap = (
    "authority",
    "A command can make them unreadable to Soba, by changing the mode of a folder above them.",
)

MAX_SETUP_ATTEMPTS = 10
"""How often to try setting up a sandbox, which fails if a mount point vanishes meanwhile."""
SET_UP_SECONDS = 30
"""How long one attempt may take."""


class SandboxUnavailable(Exception):
    """A back end does not work on this machine. The message says why."""


class SandboxLaunchSpec(Struct, frozen=True):
    """The command line and process options that start a command inside a sandbox."""

    argv: Sequence[str]
    pass_fds: tuple[int, ...] = ()
    """Open files that the new process needs."""
    confine_thread: Callable[[], None] | None = None
    """Permanently confines the thread that calls it, and every process that thread starts."""
    group_kill_ends_all: bool = False
    """Whether killing the process group ends even the processes that have left it."""
    unenforced_paths: Sequence[Path] = ()
    """The protected paths that the back end cannot stop the command from changing."""
    mount_points: Sequence[str] = ()
    """Setup fails if one of these goes away first, and a mount is lost if its path is replaced."""
    fingerprint: Sequence[str] = ()
    """All of the sandbox's options, for comparing the launches of a back end that `can_reuse`."""


class SandboxBackend(Protocol):
    """An operating system mechanism that confines commands.

    Constructing one raises SandboxUnavailable if the machine lacks that mechanism.
    """

    name: str
    detail: str
    """What `soba doctor` shows beside the name, such as a path or a version."""
    can_protect_subpaths: bool
    """Whether it can keep part of a writable folder read-only."""
    can_confine_reads: bool
    """Whether it is trusted to keep a command's reads inside a confined workspace."""
    needs_placeholders: bool
    """Whether it can protect a missing path only if something stands in for it."""
    can_reuse: bool
    """Whether a sandbox has its own process 1, which can tell that a command has left nothing."""
    has_tmp: bool
    """Whether a command can write to /tmp."""
    localhost: Localhost
    """What a command has, and so where Soba's proxy can listen for it.

    `shared` is the machine's own localhost, of which only a profile's `local_ports` are open.
    """
    limits: tuple[str, ...]
    """Harmless things that it stops too, as sentences for the user and the model."""

    def launch_spec(
        self, profile: SandboxProfile, argv: Sequence[str], *, as_init: bool = False
    ) -> AbstractContextManager[SandboxLaunchSpec]:
        """Describe how to run `argv` under `profile`. The result is valid until the context ends.

        With `as_init`, a back end that `can_reuse` makes `argv` process 1.
        """

    def create_network(self, profile: SandboxProfile) -> NetworkNamespace:
        """Create a private network for commands to share. Raises SandboxUnavailable."""

    def gaps(self) -> list[Gap]:
        """List the ways in which this back end falls short of the sandbox's guarantees."""


class Sandbox(Struct, frozen=True):
    """The back end and the profile that confine one command."""

    backend: SandboxBackend
    profile: SandboxProfile
