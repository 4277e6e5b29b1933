"""Masking, truncating and logging a command's output as it is read."""

import codecs
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from soba.core.secrets import Secrets

MAX_FILE_BYTES = 8 << 20
_MAX_KEY_CHARACTERS = 2048


class OutputMasker:
    """Turns chunks of output into text without keys, even where a key spans two chunks."""

    def __init__(self, secrets: Secrets, sink: Callable[[str], None]) -> None:
        self._secrets = secrets
        self._sink = sink
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""

    def feed(self, chunk: bytes) -> None:
        """Pass a chunk on as masked text, holding back an end that could be the start of a key."""
        text = self._secrets.scrub_whole(self._pending + self._decoder.decode(chunk))
        # A key has no white space, so only an unfinished word can be the start of one.
        cut = max(len(text) - _MAX_KEY_CHARACTERS, text.rfind("\n") + 1, text.rfind(" ") + 1)
        self._pending = text[cut:]
        if cut:
            self._sink(self._secrets.scrub(text[:cut]))

    def finish(self) -> None:
        """Pass on the text that was held back, once the output has ended."""
        if rest := self._pending + self._decoder.decode(b"", final=True):
            self._sink(self._secrets.scrub(rest))


class CommandOutputFile:
    """A size-limited log file in the temp folder. Write errors, as on a full disk, are ignored."""

    def __init__(self, temp: Path, prefix: str) -> None:
        # A fresh name, as a command could put a link at any name that it can foresee.
        self._file, name = tempfile.mkstemp(prefix=prefix, suffix=".log", dir=temp)
        self.path = Path(name)
        self.size = 0

    @property
    def deleted(self) -> bool:
        """Whether the file has been removed from its folder."""
        return os.fstat(self._file).st_nlink == 0

    def write(self, data: bytes) -> None:
        """Append as much of `data` as fits within the size limit."""
        with suppress(OSError):
            self.size += os.pwrite(self._file, data[: MAX_FILE_BYTES - self.size], self.size)

    def append_rotating(self, text: str) -> None:
        """Add `text`, dropping the older half first if the file is full."""
        data = text.encode()
        if self.size + len(data) > MAX_FILE_BYTES:
            with suppress(OSError):
                newer = os.pread(self._file, MAX_FILE_BYTES // 2, MAX_FILE_BYTES // 2)
                os.ftruncate(self._file, 0)
                self.size = 0
                self.write(b"[Older output was dropped.]\n" + newer)
        self.write(data)

    def close(self) -> None:
        """Close the descriptor, and leave the file in place."""
        os.close(self._file)


class OutputCapture:
    """Keeps the head and tail of a command's output, and spills longer output to a file."""

    def __init__(self, limit: int, temp: Path) -> None:
        self._limit = limit
        self._temp = temp
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0
        self.lines = 0
        """How many complete lines the output has."""
        self.spill: CommandOutputFile | None = None

    def add(self, text: str) -> None:
        """Record more output, starting the spill file once the total passes the limit."""
        data = text.encode()
        if self._total <= self._limit < self._total + len(data):
            self._start_spill()
        if self.spill and self.spill.size < MAX_FILE_BYTES:
            self.spill.write(data)
        self._total += len(data)
        self.lines += data.count(b"\n")
        self._head += data[: self._limit - len(self._head)]
        self._tail += data
        del self._tail[: -self._limit]

    def text(self, room: int) -> str:
        """Return the output cut to `room` bytes, which must be no more than the limit."""
        if self._total <= room:
            return self._head.decode()
        if self._total <= self._limit:
            self._start_spill()
        where = ""
        if self.spill:
            part = "all" if self.spill.size == self._total else f"the first {self.spill.size} bytes"
            where = f"; {part} in {self.spill.path}"
        if len(os.fsencode(where)) > room * 2 // 3:
            where = ""
        half = max(0, room - len(os.fsencode(where)) - 48) // 2
        head = self._head[:half].decode(errors="ignore")
        tail = self._tail[len(self._tail) - half :].decode(errors="ignore")
        return f"{head}\n[... {self._total - 2 * half} bytes cut{where} ...]\n{tail}"

    def sample(self) -> str:
        """Return the two ends of the output, where a failure is most likely to be explained."""
        return (self._head[:8192] + b"\n" + self._tail[-16384:]).decode(errors="ignore")

    def close(self) -> None:
        """Close the spill file, if there is one."""
        if self.spill:
            self.spill.close()

    def _start_spill(self) -> None:
        with suppress(OSError):
            self.spill = CommandOutputFile(self._temp, "output-")
            self.spill.write(bytes(self._head))
