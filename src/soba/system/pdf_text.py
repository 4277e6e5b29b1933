"""The text of a PDF, page by page."""

import os
import re
from typing import BinaryIO

import msgspec

from soba.core.errors import ToolError
from soba.core.formatting import plural
from soba.system.parser_process import Parser, StartReader, run_parser

MAX_FILE_BYTES = 256 << 20
MAX_PAGES = 5000

_PDFIUM_ENCRYPTED = (4, 5)  # a wrong password, and an unsupported security scheme

# It prints the number of pages, or minus PDFium's error code, and then each page, as JSON lines.
_EXTRACTOR = """
import contextlib, json, pypdfium2, sys

try:
    document = pypdfium2.PdfDocument(sys.stdin.buffer)
except pypdfium2.PdfiumError as error:
    print(-(error.err_code or 1))
    sys.exit()
print(len(document), flush=True)
for index in range(min(len(document), int(arguments[0]))):
    try:
        with contextlib.closing(document[index]) as page:
            text = page.get_textpage().get_text_range()
    except pypdfium2.PdfiumError:
        text = None
    sys.stdout.buffer.write(json.dumps(text, ensure_ascii=False).encode(errors="replace") + b"\\n")
    sys.stdout.flush()
"""
_PARSER = Parser("PDF", "pypdfium2", _EXTRACTOR)


async def pdf_text(
    file: BinaryIO, name: str, start: StartReader, tool: str = "read", *, whole: bool = False
) -> str:
    """Return a PDF's text, with a marker before each page. Raises ToolError if it yields none.

    `name` and `tool` are for messages. With `whole`, it also raises if the last pages are missing.
    """
    if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
        raise ToolError(
            f"{name} is a PDF of {size} bytes, and {tool} takes at most {MAX_FILE_BYTES >> 20} "
            "MiB. Use bash (pdftotext)."
        )
    output, cause = await run_parser(_PARSER, file, start, [str(MAX_PAGES)])
    cause = cause or "the PDF parser stopped early"
    try:
        count, *pages = [msgspec.json.decode(line) for line in output.split(b"\n")[:-1]]
        count, pages = msgspec.convert((count, pages), tuple[int, list[str | None]])
    except ValueError:
        raise ToolError(f"Cannot read the PDF {name}: {cause}.") from None
    if -count in _PDFIUM_ENCRYPTED:
        raise ToolError(
            f"{name} is an encrypted PDF. It needs a password, so {tool} cannot open it."
        )
    if count <= 0 or (len(pages) == count and all(page is None for page in pages)):
        raise ToolError(f"{name} is a damaged or incomplete PDF: it has no page that can be read.")

    if len(pages) == MAX_PAGES:
        cause = f"{tool} takes at most {MAX_PAGES} pages"
    has_text = any(page and page.strip() for page in pages)
    if len(pages) < count and (whole or not has_text):
        raise ToolError(f"Cannot read the PDF {name}: {cause}.")
    if not has_text:
        raise ToolError(
            f"{name} is a PDF of {plural(count, 'page')} with no text, so it is probably scanned. "
            "Use bash to run OCR on it, or to make images of its pages (pdftoppm) and read those."
        )
    parts = [_page(f"page {number} of {count}", text) for number, text in enumerate(pages, 1)]
    if len(pages) < count:
        parts.append(f"[Pages {len(pages) + 1}-{count} are left out: {cause}. Use bash.]\n")
    return "".join(parts)


def _page(marker: str, text: str | None) -> str:
    if text is None:
        return f"[{marker}: damaged]\n"
    # PDFium puts one of these in the place of a hyphen and the line break after it.
    text = re.sub("[\x02\ufffe]", "-\n", text)
    if not (text := re.sub(r"[\0-\x08\x0b-\x1f]", "", re.sub(r"\r\n?", "\n", text)).strip()):
        return f"[{marker}: no text]\n"
    return f"[{marker}]\n{text}\n"
