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
from soba.system.files import temporary_file_name

HEAD_BYTES = 1 << 20
"""How much of a file `FileVersion.of` must be given."""

NOTHING_CHANGED = " Nothing was changed."

# Unlike O_RDONLY, these two pass through a folder that may be entered but not listed.
_TRAVERSE_FLAG = getattr(os, "O_PATH", getattr(os, "O_SEARCH", os.O_RDONLY))

# The file is a mount point, or its folder is read-only, on a read-only mount, or sticky.
_CANNOT_RENAME = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EROFS, errno.EPERM)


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
        kept = "" if action == "read" else NOTHING_CHANGED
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


def delete(target: Path, *, is_folder: bool = False) -> None:
    """Delete a file that may be written, or an empty folder."""
    with _open_folder(target.parent) as folder:
        if not is_folder:
            _require_writable(folder, target.name)
        (os.rmdir if is_folder else os.unlink)(target.name, dir_fd=folder)


def _require_writable(folder: int, name: str) -> None:
    # Renaming and deleting need only the folder's permission, and would ignore the file's own.
    if not os.access(name, os.W_OK, dir_fd=folder):
        raise PermissionError(errno.EACCES, "the file is read-only")


def write_file(
    target: Path, data: bytes, original: os.stat_result | None, like: os.stat_result | None = None
) -> FileVersion:
    """Write a file, creating its folders, with the mode and owner of `like` or else `original`.

    The write is atomic wherever a rename is possible. An OSError means that the file is as it was.
    """
    with _open_folder(target.parent, create=True) as folder:
        if original:
            _require_writable(folder, target.name)
        try:
            status = _write_and_rename(folder, target.name, data, like or original)
        except OSError as error:
            if not original or error.errno not in _CANNOT_RENAME:
                raise
            status = _write_in_place(folder, target.name, data, original)
    return FileVersion.of(data, status)


@contextmanager
def create_file(target: Path) -> Iterator[BinaryIO]:
    """Create a file and its folders, and delete the file if the block fails.

    Raises FileExistsError if the file system has anything by that name, even a dangling link.
    """
    with _open_folder(target.parent, create=True) as folder:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(target.name, flags, 0o666, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                yield file
        except BaseException:
            with suppress(OSError):
                os.unlink(target.name, dir_fd=folder)
            raise


def _write_and_rename(
    folder: int, name: str, data: bytes, original: os.stat_result | None
) -> os.stat_result:
    temporary = temporary_file_name()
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
        os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        raise
    return status


def _write_in_place(
    folder: int, name: str, data: bytes, original: os.stat_result
) -> os.stat_result:
    from soba.tools.files.in_place import overwrite

    descriptor = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    with open(descriptor, "r+b", buffering=0) as file:
        status = os.fstat(descriptor)
        if not os.path.samestat(status, original):
            raise OSError(errno.ESTALE, "another program has just replaced it")
        # Access was checked for this name only, and another may be closed to tools.
        if status.st_nlink > 1:
            raise OSError(
                errno.EMLINK,
                "it cannot be replaced, and writing into it would change its hard links",
            )
        overwrite(file, name, data)
        if original.st_mode & (stat.S_ISUID | stat.S_ISGID):  # which a write clears
            _copy_owner_and_mode(descriptor, original)
        return os.fstat(descriptor)


def _copy_owner_and_mode(descriptor: int, original: os.stat_result) -> None:
    # Any member may set the group but only root the owner, and some file systems have neither
    # owners nor modes. The mode comes last because a change of owner clears its set-id bits.
    for owner, group in ((-1, original.st_gid), (original.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(original.st_mode))
