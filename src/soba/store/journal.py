"""A file of JSON lines that is only ever appended to."""

import fcntl
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from soba.system.files import make_private_dir


class Journal:
    """Lines that cannot be written, as on a full disk, wait in memory and go with the next."""

    def __init__(self, path: Path, *, keep: bool = True) -> None:
        """Unless it is to `keep`, the file has no name, and goes with the process."""
        self.path = path
        self._keep = keep
        self.failure: OSError | None = None
        """Why lines are waiting, if they are."""
        self._descriptor: int | None = None
        self._waiting = bytearray()

    def open(self) -> None:
        """Create or reopen the file. Raises BlockingIOError if another process holds it."""
        if not self._keep:
            with tempfile.TemporaryFile() as nameless:
                self._descriptor = os.dup(nameless.fileno())
            return
        make_private_dir(self.path.parent)
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            size = os.fstat(descriptor).st_size
            if size and os.pread(descriptor, 1, size - 1) != b"\n":  # a writer died in mid-line
                self._waiting[:0] = b"\n"
        except OSError:
            os.close(descriptor)
            raise
        self._descriptor = descriptor

    def append(self, entry: object) -> None:
        self._waiting += msgspec.json.encode(entry) + b"\n"
        self.flush()

    def flush(self, *, sync: bool = False) -> None:
        try:
            while self._waiting:
                if self._descriptor is None:
                    self.open()
                else:
                    del self._waiting[: os.write(self._descriptor, self._waiting)]
            if sync and self._descriptor is not None:
                os.fsync(self._descriptor)
            self.failure = None
        except OSError as error:
            self.failure = error

    def lines(self) -> Iterator[bytes]:
        """Every line so far, written or waiting."""
        rest = b""
        for block in itertools.chain(self._blocks(), [bytes(self._waiting)]):
            *whole, rest = (rest + block).split(b"\n")
            yield from whole

    def _blocks(self) -> Iterator[bytes]:
        offset = 0
        while self._descriptor is not None and (
            block := os.pread(self._descriptor, 1 << 20, offset)
        ):
            offset += len(block)
            yield block

    def close(self) -> None:
        self.flush()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
