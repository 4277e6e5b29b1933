"""Choosing the back end."""

import os
import subprocess
import sys

from msgspec import Struct

from soba.core.errors import ConfigError
from soba.sandbox.backend import ATTEMPTS, SandboxBackend, SandboxUnavailable
from soba.sandbox.profile import SandboxProfile

_PLATFORMS = {"bubblewrap": "linux", "landlock": "linux", "seatbelt": "darwin"}


class BackendSelection(Struct, frozen=True):
    backend: SandboxBackend | None
    others: dict[str, str]
    """Why each other back end is not in force."""


def requested_backend() -> str | None:
    """The back end that SOBA_SANDBOX names, if it is set."""
    name = os.environ.get("SOBA_SANDBOX") or None
    if name not in (None, "none", *_PLATFORMS):
        raise ConfigError(f"SOBA_SANDBOX is `{name}`. Use {', '.join(_PLATFORMS)} or none.")
    return name


def select_backend(policy: SandboxProfile, wanted: str | None) -> BackendSelection:
    """The first back end that works. If the `wanted` one does not, no other stands in for it."""
    chosen, others = None, {}
    for name, platform in _PLATFORMS.items():
        if sys.platform != platform:
            others[name] = f"it needs {'macOS' if platform == 'darwin' else 'Linux'}"
        elif wanted not in (None, name):
            others[name] = f"SOBA_SANDBOX is {wanted}"
        elif chosen:
            others[name] = f"{chosen.name} comes first"
        else:
            try:
                backend = _load(name, policy)
                _try_out(backend, policy)
                chosen = backend
            except SandboxUnavailable as reason:
                others[name] = str(reason)
    return BackendSelection(chosen, others)


def _load(name: str, policy: SandboxProfile) -> SandboxBackend:
    if name == "bubblewrap":
        from soba.sandbox.bubblewrap import Bubblewrap

        return Bubblewrap(policy)
    if name == "landlock":
        from soba.sandbox.landlock import Landlock

        return Landlock()
    from soba.sandbox.seatbelt import Seatbelt

    return Seatbelt()


def _try_out(backend: SandboxBackend, policy: SandboxProfile) -> None:
    """Run a command, since being installed proves little: containers often forbid a back end."""
    complaints: list[str] = []
    while len(complaints) < ATTEMPTS:
        try:
            with backend.launch(policy, ["/bin/sh", "-c", ":"]) as launch:
                done = subprocess.run(
                    launch.argv,
                    pass_fds=launch.descriptors,
                    preexec_fn=launch.prepare,
                    env={},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=10,
                )
        except (OSError, subprocess.SubprocessError) as error:
            raise SandboxUnavailable(f"it cannot start a command: {error}") from error
        if not done.returncode:
            return
        said = done.stderr.decode(errors="replace").strip() or f"exit code {done.returncode}"
        if said in complaints:  # so it was no accident
            break
        complaints.append(said)
    raise SandboxUnavailable(f"it cannot start a command: {said}")
