"""Estimating the number of a PDF's pages, by which it is billed, without parsing it."""

import base64
import re
import zlib

from soba.core.budget import IMAGE_TOKENS

_PAGE = re.compile(rb"/Type\s{0,16}/Page\b")
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,256}?stream\r?\n", re.DOTALL)
_MAX_OBJECT_STREAMS = 1000
_MAX_INFLATED_BYTES = 4 << 20
_MAX_INFLATION = 20
_PAGES_IF_UNKNOWN = 100


def page_tokens(file_data: object) -> int:
    """Return what to reserve for the pages of a file in OpenAI's formats, if it is a PDF."""
    encoded = file_data.rpartition(",")[2] if isinstance(file_data, str) else ""
    return IMAGE_TOKENS * count_pages(encoded) if encoded.startswith("JVBER") else 0  # %PDF


def count_pages(encoded: str) -> int:
    """Count the page objects in a PDF in base64. It is a cautious guess if none can be found."""
    try:
        data = base64.b64decode(encoded)
        pages, end = len(_PAGE.findall(data)), 0
        room = min(_MAX_INFLATED_BYTES, _MAX_INFLATION * len(data))
        for _ in range(_MAX_OBJECT_STREAMS):
            if not (stream := _OBJECT_STREAM.search(data, end)):
                return pages or _PAGES_IF_UNKNOWN
            if (end := data.find(b"endstream", stream.end())) < 0:
                break
            objects = zlib.decompressobj().decompress(data[stream.end() : end], room)
            pages += len(_PAGE.findall(objects))
            if (room := room - len(objects)) <= 0:
                break
    except (ValueError, zlib.error):
        return _PAGES_IF_UNKNOWN
    return max(pages, _PAGES_IF_UNKNOWN)
