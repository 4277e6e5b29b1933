"""Overwriting a file that cannot be replaced by a rename, such as a bind-mounted one."""

import os
import shutil
import tempfile
from contextlib import suppress
from typing import BinaryIO

from soba.core.errors import ToolError


def overwrite(file: BinaryIO, name: str, data: bytes) -> None:
    """Make `data` the content of a file that is open to read and write, without buffering.

    An OSError means that the file has its old content. If that cannot be put back, a ToolError
    names a copy of it. The copy also outlasts a kill, as it is not in the session's temp folder.
    """
    descriptor, backup = tempfile.mkstemp(prefix="soba-backup-")
    intact = True
    try:
        with open(descriptor, "w+b") as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(descriptor)
            size, overwritten = copy.tell(), 0
            intact = False
            try:
                # Growing comes first, so that a full disk shows before any old byte is touched.
                _write_at(file, size, data[size:])
                file.seek(0)
                try:
                    _write_at(file, 0, data[:size])
                finally:
                    overwritten = file.tell()
                if len(data) < size:
                    file.truncate(len(data))
                    overwritten = size
                    os.fsync(file.fileno())
            except BaseException as error:
                try:
                    _restore(file, copy, size, overwritten)
                except OSError as failure:
                    raise ToolError(
                        f"Writing {name} failed ({failure.strerror}), and it may be damaged. "
                        f"Tell the user that its old content is in {backup}."
                    ) from error
                intact = True
                raise
            intact = True
    finally:
        if intact:
            with suppress(OSError):
                os.unlink(backup)


def _write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    """Write and sync all of `data`. After a failure, the file's position tells how far it got."""
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    if data:
        os.fsync(file.fileno())


def _restore(file: BinaryIO, copy: BinaryIO, size: int, overwritten: int) -> None:
    """Put back the old size and the overwritten bytes. Any more could need room, in a hole."""
    file.truncate(size)
    copy.seek(0)
    while (offset := copy.tell()) < overwritten:
        _write_at(file, offset, copy.read(min(1 << 20, overwritten - offset)))
