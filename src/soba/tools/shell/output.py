"""What a command prints, kept within bounds while it is read."""

import codecs
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from soba.core.secrets import Secrets

FILE_BYTES = 8 << 20
_LONGEST_KEY = 2048


class OutputMasker:
    """Turns chunks of output into text without keys, even where a key spans two chunks."""

    def __init__(self, secrets: Secrets, sink: Callable[[str], None]) -> None:
        self._secrets = secrets
        self._sink = sink
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, chunk: bytes) -> None:
        text = self._secrets.scrub_whole(self._held + self._decoder.decode(chunk))
        # A key has no white space, so only an unfinished word can be the start of one.
        cut = max(len(text) - _LONGEST_KEY, text.rfind("\n") + 1, text.rfind(" ") + 1)
        self._held = text[cut:]
        if cut:
            self._sink(self._secrets.scrub(text[:cut]))

    def finish(self) -> None:
        if rest := self._held + self._decoder.decode(b"", final=True):
            self._sink(self._secrets.scrub(rest))


class OutputFile:
    """A new file in the temp folder. Failing to write it, as on a full disk, stops no command."""

    def __init__(self, temp: Path, prefix: str) -> None:
        # A fresh name, as a command could put a link at any name that it can foresee.
        self._file, name = tempfile.mkstemp(prefix=prefix, suffix=".log", dir=temp)
        self.path = Path(name)
        self.size = 0

    @property
    def deleted(self) -> bool:
        return os.fstat(self._file).st_nlink == 0

    def write(self, data: bytes) -> None:
        """Add as much as fits under the cap."""
        with suppress(OSError):
            self.size += os.pwrite(self._file, data[: FILE_BYTES - self.size], self.size)

    def roll(self, text: str) -> None:
        """Add `text`, dropping the older half first if the file is full."""
        data = text.encode()
        if self.size + len(data) > FILE_BYTES:
            with suppress(OSError):
                newer = os.pread(self._file, FILE_BYTES // 2, FILE_BYTES // 2)
                os.ftruncate(self._file, 0)
                self.size = 0
                self.write(b"[Older output was dropped.]\n" + newer)
        self.write(data)

    def close(self) -> None:
        os.close(self._file)


class OutputCapture:
    """The head and the tail of the output, and a file for when they are not all of it."""

    def __init__(self, limit: int, temp: Path) -> None:
        self._limit = limit
        self._temp = temp
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0
        self.spill: OutputFile | None = None

    def add(self, text: str) -> None:
        data = text.encode()
        if self._total <= self._limit < self._total + len(data):
            self._start_spill()
        if self.spill and self.spill.size < FILE_BYTES:
            self.spill.write(data)
        self._total += len(data)
        self._head += data[: self._limit - len(self._head)]
        self._tail += data
        del self._tail[: -self._limit]

    def text(self, room: int) -> str:
        """The output in at most `room` bytes, which is no more than the limit."""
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
        """The two ends, where a failure is most likely to be explained."""
        return (self._head[:8192] + b"\n" + self._tail[-16384:]).decode(errors="ignore")

    def close(self) -> None:
        if self.spill:
            self.spill.close()

    def _start_spill(self) -> None:
        with suppress(OSError):
            self.spill = OutputFile(self._temp, "output-")
            self.spill.write(bytes(self._head))
