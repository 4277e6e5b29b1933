"""Repairing the text of a server's message, which the SDK refuses if it is not valid Unicode."""

import re

# An escaped backslash and a whole surrogate pair are matched only to step over them.
_ESCAPES = re.compile(
    r"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)


def decode_lines(data: bytes | bytearray) -> str:
    """Decode whole lines of JSON. Half of a surrogate pair, as a cut emoji leaves, becomes `?`."""
    text = data.decode(errors="replace")
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPES.sub(lambda escape: escape[1] or "?", text)
