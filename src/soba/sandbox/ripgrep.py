"""Choosing the ripgrep that Soba runs unsandboxed, before any command can substitute its own."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

from soba.core.errors import ToolError
from soba.system.programs import is_in_writable_folder, trusted_program

_chosen: str | None = None


def ripgrep(writable: tuple[Path, ...] = ()) -> str:
    """The path of ripgrep: the wheel's, which need not be on PATH, or else the system's.

    The choice holds for the process. A session names its `writable` folders as it starts, and if
    ripgrep is in one, every later caller gets a copy that cannot be changed.
    """
    global _chosen
    if _chosen is None:
        _chosen = _beside_python() or trusted_program("rg", writable) or ""
    if not _chosen:
        raise ToolError("ripgrep (rg) is not installed. Reinstall Soba, or put rg on PATH.")
    # Only Linux needs this, for Landlock. Elsewhere the sandbox keeps Soba's environment read-only.
    if sys.platform == "linux" and writable and is_in_writable_folder(_chosen, writable):
        try:
            _chosen = _sealed_copy(_chosen)
        except (OSError, AttributeError):  # some builds of Python have no memfd_create
            _chosen = trusted_program("rg", writable) or ""
        return ripgrep()
    return _chosen


def _beside_python() -> str | None:
    if found := shutil.which("rg", path=os.path.dirname(sys.executable)):
        return found
    import sysconfig

    return shutil.which("rg", path=sysconfig.get_path("scripts"))


def _sealed_copy(program: str) -> str:
    copy = os.memfd_create("rg", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    with open(program, "rb") as source, open(copy, "wb", closefd=False) as sink:
        shutil.copyfileobj(source, sink)
    fcntl.fcntl(
        copy, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK
    )
    return f"/proc/{os.getpid()}/fd/{copy}"
