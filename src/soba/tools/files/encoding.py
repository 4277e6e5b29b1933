"""Refusing changes that would mix encodings in a file, or change the one that it has.

The tools write only UTF-8, and never work out which other encoding a file is in. In such a file
they allow only what is right whichever it is: changing ASCII that is no part of another character.
"""

import bisect
import codecs
import re
from collections.abc import Sequence
from contextlib import suppress

from soba.core.errors import ToolError
from soba.tools.files.content import common_prefix_and_suffix, is_binary, line_number

_CHUNK_BYTES = 1 << 20
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# The patterns are compiled on first use, since most sessions need none.
_TRAIL_BYTE = (
    rb"(?<=[\x81-\xfe])[@-~\x80-\xfe]"  # Shift-JIS, GBK and Big5
    rb"|(?<=[\x81-\xfe])\d[\x81-\xfe]\d|(?<=[\x81-\xfe]\d[\x81-\xfe])\d"  # GB18030
)
_ISO_2022_ESCAPE = rb"\x1b\$[@AB()]"
# From a shift out of ASCII to the end of the shift back. ISO-2022-KR's header shifts nothing.
_ISO_2022_TEXT = rb"(?s)\x1b\$\).|\x0e[^\x0f]*\x0f?|\x1b(?:\$|\(I).*?(?:\x1b\([BJ]|\Z)"


def require_same_encoding(path: str, before: bytes, after: bytes, *, whole: bool) -> None:
    """Raise ToolError if replacing a text file's content with `after` would re-encode it.

    Unless `whole`, `before` is only the start of the file.
    """
    if _is_wide_text(before):
        cause = "is in UTF-16 or UTF-32"
    elif after.isascii() or is_binary(before) or not (cause := _why_not_utf8(before, whole)):
        return
    raise ToolError(
        f"{path} {cause}. Writing UTF-8 would change its encoding, so nothing was changed. "
        "Use bash to keep the encoding (iconv), or to delete the file first if UTF-8 is wanted."
    )


def require_safe_edit(
    path: str, data: bytes, old: bytes, new: bytes, offsets: Sequence[int]
) -> None:
    """Raise ToolError if the file is not UTF-8 and the edit could damage its text.

    `data` is the file with LF endings, and `offsets` are where `old` is in it, in order.
    """
    if not (cause := _why_not_utf8(data, whole=True)):
        return
    head, tail = common_prefix_and_suffix(old, new)
    if not (old[head : len(old) - tail] + new[head : len(new) - tail]).isascii():
        raise ToolError(
            f"{path} {cause}. edit writes UTF-8, which would mix encodings, so nothing was "
            "changed. Change only ASCII text, or use bash to keep the file's encoding (iconv)."
        )
    if data.isascii():
        split = _first_in_iso_2022_text(data, offsets, len(old))
    else:
        trail = re.compile(_TRAIL_BYTE)
        split = next(
            (o for o in offsets if trail.match(data, o) or trail.match(data, o + head)), -1
        )
    if split >= 0:
        raise ToolError(
            f"{path} {cause}. At line {line_number(data, split)}, `old` matches what may be part "
            "of a character in another encoding, so nothing was changed. Use an `old` that does "
            "not touch non-ASCII text, or use bash."
        )


def is_binary_or_wide(data: bytes) -> bool:
    """Whether the data is binary, UTF-16 or UTF-32, in none of which ASCII text can be edited."""
    return is_binary(data) or data.startswith(_WIDE_BOMS)


def is_utf16_with_bom(data: bytes) -> bool:
    """Whether the data starts as UTF-16 text with a byte order mark does.

    A NUL character rules out both binary data and UTF-32, whose mark can start with the same bytes.
    """
    has_bom = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return has_bom and "\0" not in data[:8192].decode("utf-16", errors="replace")


def _why_not_utf8(data: bytes, whole: bool) -> str:
    """Say what shows that the data is not UTF-8. The result is empty if nothing does."""
    if data.isascii():
        return "is in ISO-2022, not UTF-8" if re.search(_ISO_2022_ESCAPE, data) else ""
    if data.startswith(codecs.BOM_UTF8):  # it declares itself, so an invalid byte is a stray one
        return ""
    # In chunks, since text can take four times the memory of its bytes.
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), _CHUNK_BYTES):
        end = min(start + _CHUNK_BYTES, len(data))
        try:
            decoder.decode(data[start:end], final=whole and end == len(data))
        except UnicodeDecodeError as error:
            offset = end - len(error.object) + error.start
            return (
                f"is not UTF-8 (byte 0x{data[offset]:02X} at line {line_number(data, offset)}): "
                "it has another encoding, such as Shift-JIS or Latin-1, or a stray byte"
            )
    return ""


def _is_wide_text(data: bytes) -> bool:
    """Whether the data is UTF-16 or UTF-32 text, as opposed to other text or to binary data."""
    if data.startswith(_WIDE_BOMS):
        return True
    if is_binary(data):
        for codec in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
            with suppress(UnicodeDecodeError):
                text = codecs.getincrementaldecoder(codec)().decode(data[:8192])
                if re.search(r"\n|[ -~]{2}", text) and not re.search(r"[\0-\x08\x0e-\x19]", text):
                    return True
    return False


def _first_in_iso_2022_text(data: bytes, offsets: Sequence[int], length: int) -> int:
    """The first of the matches that overlaps text outside ASCII, or -1 if none does."""
    for shifted in re.finditer(_ISO_2022_TEXT, data):
        index = bisect.bisect_right(offsets, shifted.start() - length)
        if index < len(offsets) and offsets[index] < shifted.end():
            return offsets[index]
    return -1
