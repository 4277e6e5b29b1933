"""Checks that this machine has the disk space and memory for a model."""

import os
import shutil
from pathlib import Path

from soba.core.errors import ModelError

# The engine's code and its working buffers.
_ENGINE_BYTES = 300_000_000


def require_disk(name: str, folder: Path, needed: int) -> None:
    """Raise ModelError unless `folder` has `needed` bytes free for the model `name`."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ModelError(
            "disk",
            f"{name} needs {_format_size(needed)} of free disk space in {folder.parent}, which has "
            f"{_format_size(free)}. Free some, or make that folder a link to a larger disk.",
        )


def require_memory(name: str, model_bytes: int) -> None:
    """Raise ModelError if the model cannot fit in this machine's or container's memory.

    The limit is total memory, not free memory: that changes, and the system can free more.
    """
    needed = model_bytes + _ENGINE_BYTES
    limit = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()])
    if needed > limit:
        raise ModelError(
            "memory",
            f"{name} needs at least {_format_size(needed)} of memory, and this machine allows "
            f"{_format_size(limit)}. Choose a smaller model or context window, "
            "or another provider.",
        )


def _cgroup_limits() -> list[int]:
    """Read a container's memory limit, from either version of Linux's control groups."""
    paths = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(limit) for limit in limits if limit != "max"]


def _format_size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
