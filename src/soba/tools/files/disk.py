"""Opening and replacing files at resolved paths.

No link is followed here. Access is checked on the resolved path, so a link on it now was put there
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
"""How much of a file `FileVersion.of` must be given."""

# Unlike O_RDONLY, these two pass through a folder that may be entered but not listed.
_TRAVERSE_FLAG = getattr(os, "O_PATH", getattr(os, "O_SEARCH", os.O_RDONLY))


class FileVersion(NamedTuple):
    """A fingerprint of a file's content. For a small file, `touch` and `chmod` do not change it."""

    size: int
    digest: int
    modified: int

    @classmethod
    def of(cls, data: bytes, status: os.stat_result) -> "FileVersion":
        """Fingerprint a file from its status and at least its first `HEAD_BYTES` bytes."""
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
def _open_folder(folder: Path, *, create: bool = False) -> Iterator[int]:
    flags = _TRAVERSE_FLAG | os.O_DIRECTORY | os.O_NOFOLLOW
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
    with _open_folder(target.parent) as folder:
        name = target.name or "."
        mode = os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb")


def list_folder(target: Path) -> Iterator[bytes]:
    """Yield the names in a folder, in no order. A subfolder's name ends in a slash."""
    with _open_folder(target) as folder:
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


def write_atomically(target: Path, data: bytes, original: os.stat_result | None) -> FileVersion:
    """Write a file atomically, creating its folders, with the mode and owner of `original`."""
    temporary = f".soba-{os.urandom(6).hex()}.tmp"
    with _open_folder(target.parent, create=True) as folder:
        # A rename needs only the folder's permission, and would ignore the file's own.
        if original and not os.access(target.name, os.W_OK, dir_fd=folder):
            raise PermissionError(errno.EACCES, "the file is read-only")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(temporary, flags, 0o600 if original else 0o666, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                if original:
                    _copy_owner_and_mode(descriptor, original)
                os.fsync(descriptor)
                status = os.fstat(descriptor)
            os.replace(temporary, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=folder)
            raise
    return FileVersion.of(data, status)


def _copy_owner_and_mode(descriptor: int, original: os.stat_result) -> None:
    # Any member may set the group but only root the owner, and some file systems have neither
    # owners nor modes. The mode comes last because a change of owner clears its set-id bits.
    for owner, group in ((-1, original.st_gid), (original.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(original.st_mode))
