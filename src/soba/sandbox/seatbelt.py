"""The Seatbelt back end, for macOS. It has not been run on a Mac."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from soba.sandbox.backend import (
    FOLDER_MODES_GAP,
    NEW_REPOSITORIES_GAP,
    SHARED_SERVERS_GAP,
    Gap,
    Localhost,
    SandboxLaunchSpec,
    SandboxUnavailable,
)
from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import Access, SandboxProfile

# Java and V8 each write one sysctl to learn of the processor.
_BASE = """(version 1)
(deny default)
(allow process-exec process-fork sysctl-read ipc-posix-sem ipc-posix-shm file-read-metadata)
(allow signal (target same-sandbox))
(allow process-info* (target same-sandbox))
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.PowerManagement.control")
  (global-name "com.apple.bsd.dirhelper"))
(allow user-preference-read)
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow sysctl-write (sysctl-name "kern.grade_cputype") (sysctl-name "kern.tcsm_enable"))
(allow file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
"""
# Apple's git, clang and python3 keep this cache in the user's own temp folder, whatever TMPDIR is.
# The rest of that folder stays read-only, as it holds other programs' and other sessions' files.
_XCRUN_CACHE = '(allow file-write* (regex #"^/private/var/folders/[^/]+/[^/]+/T/xcrun_db[^/]*$"))'
_RULES: dict[Access, str] = {
    "write": "(allow file-read* file-write* {0})",
    "read": "(allow file-read* {0}) (deny file-write* {0})",
    "none": "(deny file-read-data file-read-xattr file-write* {0})",
}


class Seatbelt:
    """The macOS back end, which runs each command under `sandbox-exec`."""

    name = "seatbelt"
    detail = "untested"
    can_protect_subpaths = True
    can_confine_reads = False
    needs_placeholders = False
    can_reuse = False
    has_tmp = False
    localhost: Localhost = "shared"
    limits: tuple[str, ...] = (
        "Write to $TMPDIR, as /tmp is read-only.",
        "No server can listen, and only the listed ports of localhost can be reached.",
        "There is no Unix socket and no pseudo-terminal.",
    )

    @contextmanager
    def launch_spec(
        self, profile: SandboxProfile, argv: Sequence[str], *, as_init: bool = False
    ) -> Iterator[SandboxLaunchSpec]:
        """Wrap `argv` in a `sandbox-exec` command line with a rule for each path of `profile`."""
        # Paths go in as parameters, so that no name can be read as part of the rules.
        parameters: list[str] = []

        def parameter(path: Path | str) -> str:
            parameters.append(f"-DP{len(parameters)}={path}")
            return f'(param "P{len(parameters) - 1}")'

        # The last rule that matches decides, and a folder sorts before what is in it.
        entries = sorted(profile.entries.items())
        rules = [_RULES[access].format(f"(subpath {parameter(path)})") for path, access in entries]
        # Renaming a folder above a restricted path would move that path out from under its rule.
        restricted = (*profile.protected, *profile.installed, *profile.hidden)
        for parent in {p for path in restricted for p in path.parents}:
            rules.append(f"(deny file-write-unlink (literal {parameter(parent)}))")
        # A link, or a folder that is moved into place, would lead to files that no rule covers.
        for path in profile.pinned:
            rules.append(f"(deny file-write-create file-write-unlink (literal {parameter(path)}))")
        if profile.writable != (profile.temp,):
            rules.append(_XCRUN_CACHE)
        for port in profile.local_ports:
            rules.append(f'(allow network-outbound (remote ip "localhost:{port:d}"))')
        yield SandboxLaunchSpec(
            ["/usr/bin/sandbox-exec", "-p", _BASE + "\n".join(rules), *parameters, *argv]
        )

    def create_network(self, profile: SandboxProfile) -> NetworkNamespace:
        """Raise SandboxUnavailable."""
        raise SandboxUnavailable("macOS has no network namespaces")

    def gaps(self) -> list[Gap]:
        """List what the Seatbelt rules do not enforce."""
        return [
            ("writes", "Shared memory is writable."),
            ("writes", "So is xcrun's cache, from which Apple's tools learn which program to run."),
            SHARED_SERVERS_GAP,
            ("network", "While a command runs, other programs can use its proxy."),
            ("network", "Connections to the listed ports of localhost are not recorded."),
            FOLDER_MODES_GAP,
            ("processes", "Their command lines and environment may be readable through sysctl."),
            NEW_REPOSITORIES_GAP,
            ("ending", "One that leaves the command's process group stays."),
        ]
