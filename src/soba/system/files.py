"""Paths, private folders, atomic writes, birth times, and finding a log by its id."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from soba.core.errors import SessionError

TEMPORARY_FILE_GLOB = ".soba-????????????.tmp"
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute, expanding `~` and resolving symbolic links.

    If a link cannot be read, as some in /proc cannot, or starts an endless chain, the path is left
    unresolved. The system cannot open it either.
    """
    path = os.path.expanduser(path)
    try:
        return Path(os.path.realpath(path))
    except (OSError, RecursionError):
        return Path(path).absolute()


def temporary_file_name() -> str:
    """A new name for the file that a file tool writes, and then renames over its target."""
    return TEMPORARY_FILE_GLOB.replace("?" * 12, os.urandom(6).hex())


def make_private_dir(folder: Path) -> None:
    """Create `folder` and any missing parent, each for its owner only."""
    if not folder.is_dir():
        make_private_dir(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def replace_file(path: Path, content: str | bytes, *, sync: bool = True) -> None:
    """Write `content` atomically. A symbolic link, as dotfile managers make, stays a link."""
    import tempfile

    target = resolve_path(path)
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )
            file.flush()
            if sync:
                os.fsync(descriptor)
        os.replace(temporary, target)
    except BaseException:
        os.unlink(temporary)
        raise


def link_or_copy(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Make a hard link to a file, or a copy where that is not possible. No link is followed."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        import shutil

        shutil.copy2(source, target, follow_symlinks=False)


def birth_time_ns(path: str | os.PathLike[str]) -> int | None:
    """Return when a file was created, from Linux's statx(2), which `os` lacks.

    A symbolic link is not followed. The result is None on another system, for a missing file, and
    on a file system that keeps no such time.
    """
    if sys.platform != "linux" or not (statx := _statx()):
        return None
    import ctypes
    import struct

    status = ctypes.create_string_buffer(256)  # struct statx
    if statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, status):
        return None
    mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", status)
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else None


@cache
def _statx() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), "statx", None)


def newest_first(folder: Path, suffix: str = ".jsonl") -> list[Path]:
    """List the files in `folder` that end in `suffix`, most recently modified first."""
    dated = []
    for path in folder.glob(f"*{suffix}"):
        with suppress(OSError):
            dated.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(dated, reverse=True)]


def find_by_id(
    folder: Path, id_or_prefix: str, kind: str = "session", suffix: str = ".jsonl"
) -> Path:
    """Find the log with this id, or the only one whose id or random part has this prefix.

    Raises SessionError, which calls the log a `kind`, if none or several match.
    """
    paths = sorted(folder.glob(f"*{suffix}")) if id_or_prefix else []
    matches = [path for path in paths if path.stem == id_or_prefix] or [
        path
        for path in paths
        if path.stem.startswith(id_or_prefix)
        or path.stem.partition("-")[2].startswith(id_or_prefix)
    ]
    if not matches:
        raise SessionError(f"There is no {kind} `{id_or_prefix}` in {folder}.")
    if len(matches) > 1:
        some = ", ".join(path.stem for path in matches[-5:])
        raise SessionError(f"`{id_or_prefix}` matches {len(matches)} {kind}s, such as {some}.")
    return matches[0]
