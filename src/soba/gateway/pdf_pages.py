"""Estimating the pages of a request's PDFs, by which they are billed, without parsing them.

This runs on the hub's event loop, so the work has one limit for the whole request.
"""

import base64
import itertools
import re
import zlib
from collections.abc import Iterable

from soba.core.budget import IMAGE_TOKENS

_MAX_PAGES = 1000
"""Counting stops here. Their tokens are more than any model's window."""

_PAGE = re.compile(rb"/Type\s{0,16}+/Page\b")
_STREAM_START = re.compile(rb"stream\r?\n")
_MAX_DICTIONARY_BYTES = 256
_MAX_OBJECT_STREAMS = 2000
_MAX_INFLATED_BYTES = 8 << 20
_PAGES_IF_UNKNOWN = 100


def page_tokens(files: Iterable[object]) -> int:
    """Return what to reserve for the PDFs among a request's `file_data`, in OpenAI's formats."""
    encoded = (one.rpartition(",")[2] for one in files if isinstance(one, str))
    return IMAGE_TOKENS * count_pages(one for one in encoded if one.startswith("JVBER"))  # %PDF


def count_pages(pdfs: Iterable[str]) -> int:
    """Count the page objects in PDFs in base64. One that cannot be read gets a cautious guess."""
    counter, pages = _PageCounter(), 0
    for encoded in pdfs:
        if (pages := pages + counter.count(encoded)) >= _MAX_PAGES:
            return _MAX_PAGES
    return pages


class _PageCounter:
    def __init__(self) -> None:
        self._streams_left = _MAX_OBJECT_STREAMS
        self._bytes_left = _MAX_INFLATED_BYTES

    def count(self, encoded: str) -> int:
        pages = end = 0
        try:
            data = base64.b64decode(encoded)
            pages = _page_objects(data)
            while (start := data.find(b"/ObjStm", end)) >= 0:
                objects, end = self._inflate(data, start)
                pages += _page_objects(objects)
        except (ValueError, zlib.error):
            return max(pages, _PAGES_IF_UNKNOWN)
        return pages or _PAGES_IF_UNKNOWN

    def _inflate(self, data: bytes, start: int) -> tuple[bytes, int]:
        """Return the content of the object stream at `start`, and its end. Raises ValueError."""
        self._streams_left -= 1
        found = _STREAM_START.search(data, start, start + _MAX_DICTIONARY_BYTES)
        if not found or self._streams_left < 0 or not self._bytes_left:
            raise ValueError("the stream is malformed, or too much has been read")
        end, inflater = data.index(b"endstream", found.end()), zlib.decompressobj()
        objects = inflater.decompress(data[found.end() : end], self._bytes_left)
        self._bytes_left -= len(objects)
        if not inflater.eof:
            raise ValueError("the stream is cut short")
        return objects, end


def _page_objects(data: bytes) -> int:
    return sum(1 for _ in itertools.islice(_PAGE.finditer(data), _MAX_PAGES))
