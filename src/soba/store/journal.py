"""An append-only file of JSON lines."""

import fcntl
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from soba.system.files import make_private_dir


class AppendOnlyJournal:
    """An append-only JSON Lines file, locked by the process that has it open.

    Lines that cannot be written, as on a full disk, stay in memory and are retried with the next.
    """

    def __init__(self, path: Path, *, keep: bool = True) -> None:
        """If `keep` is false, an anonymous temporary file is used, and `path` is never created."""
        self.path = path
        self._keep = keep
        self.failure: OSError | None = None
        """The error that keeps buffered lines from being written, if any."""
        self._descriptor: int | None = None
        self._pending = bytearray()

    def open(self) -> None:
        """Create or reopen the file. Raises BlockingIOError if another process holds it."""
        if not self._keep:
            with tempfile.TemporaryFile() as anonymous:
                self._descriptor = os.dup(anonymous.fileno())
            return
        make_private_dir(self.path.parent)
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            size = os.fstat(descriptor).st_size
            if size and os.pread(descriptor, 1, size - 1) != b"\n":  # a writer died in mid-line
                self._pending[:0] = b"\n"
        except OSError:
            os.close(descriptor)
            raise
        self._descriptor = descriptor

    def append(self, entry: object) -> None:
        """Write `entry` as one JSON line. An I/O error is stored in `failure`, not raised."""
        self._pending += msgspec.json.encode(entry) + b"\n"
        self.flush()

    def flush(self, *, sync: bool = False) -> None:
        """Write the buffered lines, opening the file if needed, and fsync it if `sync` is set.

        An I/O error is stored in `failure`, not raised.
        """
        try:
            while self._pending:
                if self._descriptor is None:
                    self.open()
                else:
                    del self._pending[: os.write(self._descriptor, self._pending)]
            if sync and self._descriptor is not None:
                os.fsync(self._descriptor)
            self.failure = None
        except OSError as error:
            self.failure = error

    def lines(self) -> Iterator[bytes]:
        """Yield every complete line so far, whether written or still buffered."""
        rest = b""
        for block in itertools.chain(self._blocks(), [bytes(self._pending)]):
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
        """Flush and close the file, which releases its lock."""
        self.flush()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
