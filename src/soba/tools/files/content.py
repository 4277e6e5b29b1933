"""Converting between a file's bytes and the model's view: UTF-8, LF endings, no byte order mark."""

from codecs import BOM_UTF8

UNDECODED = "\ufffd"
"""What the model sees in place of bytes that are not UTF-8."""


def is_binary(data: bytes) -> bool:
    """Whether the data has a NUL byte in its first 8 KiB."""
    return b"\0" in data[:8192]


def split_bom(data: bytes) -> tuple[bytes, bytes]:
    """Split data into its UTF-8 byte order mark, which may be empty, and the rest."""
    bom = BOM_UTF8 if data.startswith(BOM_UTF8) else b""
    return bom, data[len(bom) :]


def with_lf(data: bytes) -> bytes:
    """Convert CRLF line endings to LF."""
    return data.replace(b"\r\n", b"\n")


def display_text(data: bytes) -> str:
    """Decode bytes as the model sees them, with LF endings and invalid UTF-8 replaced."""
    return with_lf(data).decode(errors="replace")


def line_number(data: bytes, offset: int) -> int:
    """The number of the line, from 1, that holds the byte at `offset`."""
    return data.count(b"\n", 0, offset) + 1


def crlf_note(data: bytes) -> str:
    """Return a hint that CRLF endings are kept, if the data has any.

    It follows a change that changes nothing, which may have been meant to convert the endings.
    """
    if b"\r\n" in data:
        return " Its lines end in CRLF, which is kept. To convert it, use bash."
    return ""


def match_bom_and_newlines(original: bytes, data: bytes) -> bytes:
    """Give `data` the byte order mark of `original`, and the line ending that it uses most."""
    if is_binary(original):
        return data
    if lines := original.count(b"\n"):
        data = with_lf(data)
        if 2 * original.count(b"\r\n") > lines:
            data = data.replace(b"\n", b"\r\n")
    bom = split_bom(original)[0]
    return bom + data.removeprefix(bom)


def common_prefix_and_suffix(one: bytes, other: bytes) -> tuple[int, int]:
    """Count the bytes that the two share at the start, and how many more at the end."""
    head = _common_prefix(one, other)
    return head, _common_prefix(one[head:][::-1], other[head:][::-1])


def _common_prefix(one: bytes, other: bytes) -> int:
    # Halving compares whole slices at once; a loop over bytes takes a second for a large file.
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(memoryview(other)[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
