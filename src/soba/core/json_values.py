"""Counting the values in JSON text without decoding it.

Decoded, a value takes up to about 200 bytes however short its text is, so a limit on bytes alone
does not bound the memory that decoding needs.
"""

MAX_JSON_VALUES = 250_000
"""The most that a request to a hub, or a reply in a run through one, may hold."""

_BLOCK_BYTES = 64 << 10
_WHITESPACE = b" \t\r\n"


class JsonValueCounter:
    """Counts the objects, arrays and scalars of a UTF-8 JSON text that arrives in pieces.

    Keys are not values. The count of a malformed text is at least that of its valid beginning.
    """

    def __init__(self, limit: int) -> None:
        self.count = 1
        self._limit = limit
        self._in_string = False
        self._open_escape = b""
        """The backslash that ended the last block, if it escapes the next byte."""
        self._just_opened = b""
        """The bracket that ended the last block. Whether it holds anything is not known yet."""

    def feed(self, data: bytes | bytearray) -> bool:
        """Count the next piece. Returns False, and stops counting, once the limit is passed."""
        for start in range(0, len(data), _BLOCK_BYTES):
            if self.count > self._limit:
                break
            self._count_block(self._open_escape + data[start : start + _BLOCK_BYTES])
        return self.count <= self._limit

    def _count_block(self, block: bytes) -> None:
        block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if block.endswith(b"\\") else b""
        parts = block.split(b'"')
        outside = parts[1::2] if self._in_string else parts[::2]
        if len(parts) % 2 == 0:
            self._in_string = not self._in_string
        if self._in_string:
            outside.append(b"")
        # One quote stands for each string.
        skeleton = self._just_opened + b'"'.join(outside).translate(None, _WHITESPACE)
        self._just_opened = skeleton[-1:] if skeleton.endswith((b"[", b"{")) else b""
        # Each value but the outermost follows a comma, or is the first in its container.
        opened = skeleton.count(b"[") + skeleton.count(b"{") - len(self._just_opened)
        empty = skeleton.count(b"[]") + skeleton.count(b"{}")
        self.count += skeleton.count(b",") + opened - empty


def has_too_many_values(text: bytes | str, limit: int = MAX_JSON_VALUES) -> bool:
    """Whether a JSON text holds more than `limit` values."""
    if len(text) <= limit:
        return False
    return not JsonValueCounter(limit).feed(text.encode() if isinstance(text, str) else text)


def arguments_have_too_many_values(texts: list[str]) -> bool:
    """Whether the arguments of these tool calls together hold more than `MAX_JSON_VALUES`."""
    total = 0
    for text in texts:
        counter = JsonValueCounter(MAX_JSON_VALUES - total)
        # Arguments that were encoded twice are also decoded twice.
        if not counter.feed(text.lstrip().removeprefix('"').encode()):
            return True
        total += counter.count
    return False
