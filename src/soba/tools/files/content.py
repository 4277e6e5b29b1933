"""How a file's bytes look to the model: UTF-8 with LF endings, and no byte order mark."""

from codecs import BOM_UTF8

UNDECODED = "\ufffd"
"""What the model sees in place of bytes that are not UTF-8."""


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8192]


def split_bom(data: bytes) -> tuple[bytes, bytes]:
    bom = BOM_UTF8 if data.startswith(BOM_UTF8) else b""
    return bom, data[len(bom) :]


def with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def shown(data: bytes) -> str:
    return with_lf(data).decode(errors="replace")


def crlf_note(data: bytes) -> str:
    """For a change that changes nothing, which may have been meant to convert the endings."""
    return " Its lines end in CRLF, which is kept. To convert it, use bash." * (b"\r\n" in data)


def in_style_of(original: bytes, data: bytes) -> bytes:
    """`data` with the byte order mark of `original`, and the line ending that it uses most."""
    if is_binary(original):
        return data
    if lines := original.count(b"\n"):
        data = with_lf(data)
        if 2 * original.count(b"\r\n") > lines:
            data = data.replace(b"\n", b"\r\n")
    bom = split_bom(original)[0]
    return bom + data.removeprefix(bom)


def common_ends(one: bytes, other: bytes) -> tuple[int, int]:
    """How many bytes the two share at the start, and how many more at the end."""
    head = _common_start(one, other)
    return head, _common_start(one[head:][::-1], other[head:][::-1])


def _common_start(one: bytes, other: bytes) -> int:
    # Halving compares whole slices at once; a loop over bytes takes a second for a large file.
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(memoryview(other)[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
