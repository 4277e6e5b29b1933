"""Telling when the sandbox is the likely reason that a command failed."""

import os
import re
import signal

from soba.sandbox.profile import SandboxProfile

# These count even with exit code 0, which a pipe into `tail` gives to any failure.
_CERTAIN_ERRORS = (
    r"Read-only file system|Network is unreachable|Could not resolve host"
    r"|Temporary failure in name resolution|Failed to establish a new connection"
    r"|could not write config file|unable to unlink|PermissionError: \[Errno 13\]"
)
_LIKELY_ERRORS = (
    r"(?i)permission denied|operation not permitted|resource busy|cross-device link"
    r"|connection refused|(could not|couldn't|failed to|unable to|cannot) (connect|resolve)"
    r"|name or service not known|nodename nor servname|dns error|out of pty devices"
    r"|\b(EROFS|EACCES|EPERM|EAI_AGAIN|ENOTFOUND|ENETUNREACH|ECONNREFUSED)\b|^bwrap: "
)
_NETWORK_CLIENTS = r"\b(curl|wget|nc|ping|ssh)\s"
_NOT_EXECUTABLE = 126


def sandbox_is_likely_cause(
    command: str, output: str, code: int | None, profile: SandboxProfile
) -> bool:
    """Guess from a command's text, output and exit code whether the sandbox made it fail."""
    if re.search(_CERTAIN_ERRORS, output):
        return True
    if code in (0, _NOT_EXECUTABLE):
        return False
    if code == 128 + signal.SIGSYS or re.search(_LIKELY_ERRORS, output, re.MULTILINE):
        return True
    if re.search(_NETWORK_CLIENTS, command):
        return True
    # What the sandbox hides looks missing from inside it.
    missing = "\n".join([line for line in output.split("\n") if "No such file" in line][:20])
    hidden = ("/tmp/", "/run/", *(f"{path}/" for path in profile.hidden))
    names = re.findall(r"(?<![\w.])/[^\s'\":]+", missing.replace(str(profile.folder), "."))
    return any(name.startswith(hidden) and os.path.exists(name) for name in names)
