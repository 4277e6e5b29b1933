"""Opening and replacing files at resolved paths.

No link is followed here. A path is judged once it is resolved, so a link on it now was put there
since, perhaps by a background command, and could lead anywhere.
"""

import errno
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from soba.core.errors import ToolError

HEAD_BYTES = 1 << 20
"""How much of a file `Version.of` must be given."""

# Unlike O_RDONLY, these two pass through a folder that may be entered but not listed.
_ENTER = getattr(os, "O_PATH", getattr(os, "O_SEARCH", os.O_RDONLY))


class FileVersion(NamedTuple):
    """Tells a file's contents apart. A small file stays the same through `touch` and `chmod`."""

    size: int
    digest: int
    modified: int

    @classmethod
    def of(cls, data: bytes, status: os.stat_result) -> "FileVersion":
        modified = status.st_mtime_ns if status.st_size > HEAD_BYTES else 0
        return cls(status.st_size, zlib.crc32(data[:HEAD_BYTES]), modified)


SeenFiles = dict[Path, FileVersion]
"""Each file as the model last read or wrote it."""


@contextmanager
def translate_os_errors(action: str, path: str) -> Iterator[None]:
    """Turn the system's refusals into errors that the model can act on."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"{path} does not exist.") from None
    except NotADirectoryError:
        raise ToolError(f"Cannot {action} {path}: part of that path is not a folder.") from None
    except OSError as error:
        kept = "" if action == "read" else " Nothing was changed."
        raise ToolError(f"Cannot {action} {path}: {error.strerror or error}.{kept}") from None


@contextmanager
def _entered(folder: Path, *, create: bool = False) -> Iterator[int]:
    flags = _ENTER | os.O_DIRECTORY | os.O_NOFOLLOW
    current = os.open(folder.anchor, flags)
    try:
        for name in folder.parts[1:]:
            try:
                inner = os.open(name, flags, dir_fd=current)
            except FileNotFoundError:
                if not create:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=current)
                inner = os.open(name, flags, dir_fd=current)
            os.close(current)
            current = inner
        yield current
    finally:
        os.close(current)


def open_file(target: Path) -> BinaryIO:
    """Open a regular file to read. Anything else could block, or act on being opened."""
    with _entered(target.parent) as folder:
        name = target.name or "."
        mode = os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb")


def entries(target: Path) -> Iterator[bytes]:
    """The names in a folder, in no order. A folder's name ends in a slash."""
    with _entered(target) as folder:
        listed = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        with os.scandir(listed) as found:
            for entry in found:
                try:
                    mark = b"/" if entry.is_dir() else b""
                except OSError:  # a link that loops, or that leads somewhere closed
                    mark = b""
                yield os.fsencode(entry.name) + mark
    finally:
        os.close(listed)


def store(target: Path, data: bytes, like: os.stat_result | None) -> FileVersion:
    """Put all of `data` at `target`, or nothing, with the mode and the owner of `like`."""
    draft = f".soba-{os.urandom(6).hex()}.tmp"
    with _entered(target.parent, create=True) as folder:
        # A rename needs only the folder's permission, and would ignore the file's own.
        if like and not os.access(target.name, os.W_OK, dir_fd=folder):
            raise PermissionError(errno.EACCES, "the file is read-only")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(draft, flags, 0o600 if like else 0o666, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                if like:
                    _inherit(descriptor, like)
                os.fsync(descriptor)
                status = os.fstat(descriptor)
            os.replace(draft, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise
    return FileVersion.of(data, status)


def _inherit(descriptor: int, like: os.stat_result) -> None:
    # Any member may set the group but only root the owner, and some file systems have neither
    # owners nor modes. The mode comes last because a change of owner clears its set-id bits.
    for owner, group in ((-1, like.st_gid), (like.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(like.st_mode))
