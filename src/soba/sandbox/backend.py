"""What each back end provides, and the promises that it is held to."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from soba.sandbox.profile import SandboxProfile

Promise = Literal[
    "writes", "network", "sockets", "credentials", "processes", "controls", "soba", "ending"
]

PROMISES: dict[Promise, str] = {
    "writes": "Writes stay in the workspace, its git folder, added folders and the temp folder",
    "network": "There is no network",
    "sockets": "Other programs' Unix sockets are out of reach",
    "credentials": "Soba's home and the usual credential folders cannot be read",
    "processes": "Other processes and their environment are out of reach",
    "controls": ".git/hooks, .git/config and .soba/ are read-only",
    "soba": "What Soba itself runs and imports cannot be changed",
    "ending": "Every process of a command ends with it, and with Soba",
}


Gap = tuple[Promise, str]
"""A promise, and one way in which it is not kept."""

NEW_REPOSITORIES: Gap = (
    "controls",
    "A repository nested in the workspace is not covered, nor one that was made after a "
    "command started, from that command.",
)


ATTEMPTS = 10
"""To set a sandbox up while other programs take its mount points away, as by closing a socket."""


class SandboxUnavailable(Exception):
    """A back end does not work on this machine. The message says why."""


class Launch(Struct, frozen=True):
    """How to start a command."""

    argv: Sequence[str]
    descriptors: tuple[int, ...] = ()
    """Open files that the new process needs."""
    prepare: Callable[[], None] | None = None
    """Confines the thread that calls it, for good, and whatever that then starts."""
    contained: bool = False
    """Killing the process group ends even the processes that have left it."""
    exposed: Sequence[Path] = ()
    """The protected paths that it cannot stop the command from changing."""
    mounts: Sequence[str] = ()
    """Its mount points. It fails if one goes away first, and lets go of one that is replaced."""
    plan: Sequence[str] | None = None
    """All that it does, to compare launches by. Only one that has a plan is started ahead."""


class SandboxBackend(Protocol):
    """Constructing one raises Unavailable if the machine lacks what it is built on."""

    name: str
    detail: str
    closes_inside: bool
    """Whether it can keep part of a writable folder read-only."""
    can_confine_reads: bool
    """Whether it is trusted to keep a command's reads inside a confined workspace."""
    has_tmp: bool
    """Whether a command can write to /tmp."""
    limits: tuple[str, ...]
    """Harmless things that it stops too, as sentences for the user and the model."""

    def launch(self, policy: SandboxProfile, argv: Sequence[str]) -> AbstractContextManager[Launch]:
        """A way to run `argv` under `policy`, good until the context ends."""

    def gaps(self) -> list[Gap]: ...
