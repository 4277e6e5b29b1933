"""Separating the binary data in a command's output from the text around it.

Invalid UTF-8 alone does not make data binary, as text in an older encoding is full of it. Nor do
NULs that separate names. What does is a dense mix with control bytes, or mostly NULs.
"""

import codecs
import re
from collections.abc import Callable

from soba.tools.shell.output import BinaryOutputFile

_SAMPLE_BYTES = 256
_MIN_ODD_BYTES = 16
_MAX_SIGNATURE_BYTES = 16
"""How much text can start a binary file, as `SQLite format 3` does."""
_HEADER_BYTES = 5
_LONG_TEXT_BYTES = 8192
"""Text of this length ends binary data. Shorter text may be one of a program's own strings."""
_MAX_SHORT_TEXTS = 10
_MIN_SHORT_TEXT_BYTES = 24
_MAX_DEBRIS_BYTES = 128

# Each byte has a kind: `t` for text, `x` for invalid UTF-8, `c` for a control and `0` for NUL.
_CONTROLS = bytes([*range(0x01, 0x07), *range(0x10, 0x1B), *range(0x1C, 0x20), 0x7F])
_KINDS = bytes(
    ord("c" if byte in _CONTROLS else {0: "0", ord("?"): "x"}.get(byte, "t")) for byte in range(256)
)
_NULS_AS_CONTROLS = bytes.maketrans(b"0x", b"ct")
_PLAIN_SAMPLE = b"t" * _SAMPLE_BYTES
_DEBRIS = re.compile(rb"(?:t{0,7}x)*")


class BinaryFilter:
    """Decodes chunks of output, and replaces each run of binary data with a line about it."""

    def __init__(self, sink: Callable[[str], None], file: BinaryOutputFile) -> None:
        self._sink = sink
        self._file = file
        self._in_binary = False
        self._held = b""
        """The start of a character or, after binary data, what may be the start of text."""
        self._recent_kinds = b""
        """Those of the latest text, so that data which comes a few bytes at a time is noticed."""
        self._short_texts = 0
        self._at_line_start = True

    def feed(self, chunk: bytes) -> None:
        """Take the next chunk of output."""
        data, self._held = self._held + chunk, b""
        if not self._in_binary and b"\0" not in data:
            try:
                text, used = codecs.utf_8_decode(data, "strict", False)
            except UnicodeDecodeError:
                pass
            else:
                self._held = data[used:]
                self._remember(_kinds(data[:used]) if used < _SAMPLE_BYTES else _PLAIN_SAMPLE)
                self._send(text)
                return

        kinds = _kinds(data)
        controls, position = kinds.translate(_NULS_AS_CONTROLS), 0
        while position < len(data):
            read = self._read_binary if self._in_binary else self._read_text
            position = read(data, kinds, controls, position)

    def end_binary(self) -> None:
        """Describe the binary data that is in progress, and pass on the text after it."""
        if not self._in_binary:
            return
        data, self._held = self._held, b""
        start = _skip_debris(_kinds(data), 0, len(data))
        if len(data) - start < 8 and not (data.endswith(b"\n") and data[start:].strip()):
            start = len(data)
        self._leave_binary(data[:start])
        self.feed(data[start:])

    def finish(self) -> None:
        """Pass on what was held back, once the output has ended."""
        self.end_binary()
        self._send(self._held.decode(errors="replace"))
        self._held = b""

    def _read_text(self, data: bytes, kinds: bytes, controls: bytes, start: int) -> int:
        """Pass on the text from `start` up to any binary data, and return where it ends."""
        position = start
        while (position := controls.find(b"c", position)) >= 0:
            sample = kinds[position : position + _SAMPLE_BYTES]
            if _is_binary(sample) or (
                len(data) < _SAMPLE_BYTES and _is_binary(self._recent_kinds + sample)
            ):
                end = _binary_start(data, kinds, start, position)
                self._send(data[start:end].decode(errors="replace"))
                self._in_binary, self._recent_kinds = True, b""
                self._file.add(data[end : position + 1])
                return position + 1
            position += _SAMPLE_BYTES // 4
        text, used = codecs.utf_8_decode(data[start:], "replace", False)
        self._held = data[start + used :]
        self._remember(kinds[start : start + used])
        self._send(text)
        return len(data)

    def _read_binary(self, data: bytes, kinds: bytes, controls: bytes, start: int) -> int:
        """Save the binary data from `start` up to any text, and return where it ends."""
        end = start
        while True:
            short_allowed = self._short_texts < _MAX_SHORT_TEXTS
            shortest = _MIN_SHORT_TEXT_BYTES if short_allowed else _LONG_TEXT_BYTES
            if (first := controls.find(b"t" * shortest, end)) < 0:
                break
            if (end := controls.find(b"c", first)) < 0:
                end = len(data)
            is_long = end - first >= _LONG_TEXT_BYTES
            first = _skip_debris(kinds, first, end)
            if is_long or _is_text_between_files(data, kinds, first, end):
                if not is_long:
                    self._short_texts += 1
                self._leave_binary(data[start:first])
                return first
        end = max(start, controls.rfind(b"c") + 1)
        self._file.add(data[start:end])
        self._held = data[end:]
        return len(data)

    def _remember(self, kinds: bytes) -> None:
        self._recent_kinds = (self._recent_kinds + kinds)[-_SAMPLE_BYTES:]

    def _leave_binary(self, rest: bytes) -> None:
        self._file.add(rest)
        self._in_binary = False
        self._send(("" if self._at_line_start else "\n") + self._file.end_run() + "\n")

    def _send(self, text: str) -> None:
        if text:
            self._at_line_start = text.endswith("\n")
            self._sink(text.replace("\0", "␀") if "\0" in text else text)


def _kinds(data: bytes) -> bytes:
    """The kind of each byte. A run of 0xFF is padding, so it counts as controls."""
    data = data.replace(b"?", b".").replace(b"\xff" * 4, b"\x01" * 4)
    return data.decode(errors="surrogateescape").encode(errors="replace").translate(_KINDS)


def _is_binary(kinds: bytes) -> bool:
    kinds = kinds.strip(b"t")
    odd = len(kinds) - kinds.count(b"t")
    if odd < _MIN_ODD_BYTES:
        return False
    return kinds.count(b"0") > 0.45 * len(kinds) or (kinds.count(b"c") > 1 and odd > len(kinds) / 4)


def _binary_start(data: bytes, kinds: bytes, earliest: int, control: int) -> int:
    """Find where binary data starts, given its first control byte."""
    invalid = kinds.find(b"x", max(earliest, control - _MAX_SIGNATURE_BYTES), control)
    first = control if invalid < 0 else invalid
    line_start = max(earliest, data.rfind(b"\n", earliest, first) + 1)
    return line_start if first - line_start <= _MAX_SIGNATURE_BYTES else first


def _skip_debris(kinds: bytes, start: int, end: int) -> int:
    """Skip the last bytes of binary data, which follow its last control byte."""
    found = _DEBRIS.match(kinds, start, min(end, start + _MAX_DEBRIS_BYTES))
    return found.end() if found else start


def _is_text_between_files(data: bytes, kinds: bytes, start: int, end: int) -> bool:
    """Whether a short text is whole lines before another binary file.

    A file's header has a control byte, where a C string is followed by NULs and more text.
    """
    if end - start < _MIN_SHORT_TEXT_BYTES or b"c" not in kinds[end : end + _HEADER_BYTES]:
        return False
    end = _binary_start(data, kinds, start, end)
    return (
        end - start >= _MIN_SHORT_TEXT_BYTES
        and data.endswith(b"\n", start, end)
        and kinds.count(b"x", start, end) < (end - start) / 8
    )
