"""Choosing the sandbox back end that works on this machine."""

import os
import subprocess
import sys

from msgspec import Struct
from msgspec.structs import replace

from soba.core.errors import ConfigError
from soba.sandbox.backend import MAX_SETUP_ATTEMPTS, SandboxBackend, SandboxUnavailable
from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import SandboxProfile

_PLATFORMS = {"bubblewrap": "linux", "landlock": "linux", "seatbelt": "darwin"}

_working_networks: set[tuple[str, int, bool]] = set()
"""The program, user and privilege with which a command has run in a private network."""


class BackendSelection(Struct, frozen=True):
    """The back end that was chosen, if any, and why the others were not."""

    backend: SandboxBackend | None
    others: dict[str, str]
    """Why each other back end is not in force."""


def requested_backend() -> str | None:
    """Return the back end that SOBA_SANDBOX names, if set. Raises ConfigError for a bad name."""
    name = os.environ.get("SOBA_SANDBOX") or None
    if name not in (None, "none", *_PLATFORMS):
        raise ConfigError(f"SOBA_SANDBOX is `{name}`. Use {', '.join(_PLATFORMS)} or none.")
    return name


def select_backend(profile: SandboxProfile, requested: str | None) -> BackendSelection:
    """Choose the first back end that works. If one is `requested`, no other is tried."""
    chosen, others = None, {}
    for name, platform in _PLATFORMS.items():
        if sys.platform != platform:
            others[name] = f"it needs {'macOS' if platform == 'darwin' else 'Linux'}"
        elif requested not in (None, name):
            others[name] = f"SOBA_SANDBOX is {requested}"
        elif chosen:
            others[name] = f"{chosen.name} comes first"
        else:
            try:
                backend = _create_backend(name, profile)
                _probe(backend, profile)
                chosen = backend
            except SandboxUnavailable as reason:
                others[name] = str(reason)
    return BackendSelection(chosen, others)


def create_network(backend: SandboxBackend, profile: SandboxProfile) -> NetworkNamespace:
    """Create a private network that commands can run in. Raises SandboxUnavailable.

    Whether they can depends on the machine, so once one has, later sessions do not try again.
    """
    network = backend.create_network(profile)
    try:
        if not profile.is_confined:  # a confined command has no proxy and no ports
            network.prepare_sockets()
        kind = backend.detail, os.geteuid(), profile.needs_dac_override()
        if kind not in _working_networks:
            _probe(backend, replace(profile, network=network))
            _working_networks.add(kind)
    except BaseException:
        network.close()
        raise
    return network


def _create_backend(name: str, profile: SandboxProfile) -> SandboxBackend:
    if name == "bubblewrap":
        from soba.sandbox.bubblewrap import Bubblewrap

        return Bubblewrap(profile)
    if name == "landlock":
        from soba.sandbox.landlock import Landlock

        return Landlock()
    from soba.sandbox.seatbelt import Seatbelt

    return Seatbelt()


def _probe(backend: SandboxBackend, profile: SandboxProfile) -> None:
    """Run a command, since being installed proves little: containers often forbid a back end."""
    errors: list[str] = []
    while len(errors) < MAX_SETUP_ATTEMPTS:
        try:
            with backend.launch_spec(profile, ["/bin/sh", "-c", ":"]) as launch:
                done = subprocess.run(
                    launch.argv,
                    pass_fds=launch.pass_fds,
                    preexec_fn=launch.confine_thread,
                    env={},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=10,
                )
        except (OSError, subprocess.SubprocessError) as error:
            raise SandboxUnavailable(f"it cannot start a command: {error}") from error
        if not done.returncode:
            return
        message = done.stderr.decode(errors="replace").strip() or f"exit code {done.returncode}"
        if message in errors:  # a repeated error is no race with another program
            break
        errors.append(message)
    raise SandboxUnavailable(f"it cannot start a command: {message}")
