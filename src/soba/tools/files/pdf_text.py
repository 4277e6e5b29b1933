"""The text of a PDF, page by page.

PDFium runs in a child process with limits on time and memory, and in the sandbox if there is one,
since a hostile file can make any PDF parser loop, swell or crash.
"""

import asyncio
import os
import re
import signal
import sys
from contextlib import AbstractContextManager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import msgspec

from soba.core.errors import ToolError
from soba.core.formatting import plural
from soba.policy.permissions import Permissions
from soba.sandbox.backend import SandboxLaunchSpec
from soba.system.process import signal_child, start_process

MAX_FILE_BYTES = 256 << 20
MAX_PAGES = 5000
MAX_TEXT_BYTES = 8 << 20
MAX_MEMORY_BYTES = 1 << 30
MAX_SECONDS = 20

_MAX_LINE = 2000
"""Longer lines are broken, as the rest of a line that is cut cannot be asked for."""
_PDFIUM_ENCRYPTED = (4, 5)  # a wrong password, and an unsupported security scheme

# A string, not a module: a command may have changed Soba's files since this process loaded them.
# It prints the number of pages, or minus PDFium's error code, and then each page, as JSON lines.
_EXTRACTOR = """
import contextlib, json, resource, sys

library, pages, memory, seconds = sys.argv[1], *map(int, sys.argv[2:])
for name, limit in (("CORE", 0), ("AS", memory), ("CPU", seconds)):
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
sys.path.append(library)
import pypdfium2

try:
    document = pypdfium2.PdfDocument(sys.stdin.buffer)
except pypdfium2.PdfiumError as error:
    print(-(error.err_code or 1))
    sys.exit()
print(len(document), flush=True)
for index in range(min(len(document), pages)):
    try:
        with contextlib.closing(document[index]) as page:
            text = page.get_textpage().get_text_range()
    except pypdfium2.PdfiumError:
        text = None
    sys.stdout.buffer.write(json.dumps(text, ensure_ascii=False).encode(errors="replace") + b"\\n")
    sys.stdout.flush()
"""


async def pdf_text(file: BinaryIO, name: str, permissions: Permissions) -> str:
    """Return a PDF's text, with a marker before each page. Raises ToolError if it yields none."""
    if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
        raise ToolError(
            f"{name} is a PDF of {size} bytes, and read takes at most {MAX_FILE_BYTES >> 20} MiB. "
            "Use bash (pdftotext)."
        )
    output, cause = await _extract(file, permissions)
    try:
        count, *pages = [msgspec.json.decode(line) for line in output.split(b"\n")[:-1]]
        count, pages = msgspec.convert((count, pages), tuple[int, list[str | None]])
    except ValueError:
        raise ToolError(f"Cannot read the PDF {name}: {cause}.") from None
    if -count in _PDFIUM_ENCRYPTED:
        raise ToolError(f"{name} is an encrypted PDF. It needs a password, so read cannot open it.")
    if count <= 0 or (len(pages) == count and all(page is None for page in pages)):
        raise ToolError(f"{name} is a damaged or incomplete PDF: it has no page that can be read.")

    if len(pages) == MAX_PAGES:
        cause = f"read takes at most {MAX_PAGES} pages"
    if not any(page and page.strip() for page in pages):
        if len(pages) < count:
            raise ToolError(f"Cannot read the PDF {name}: {cause}.")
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
    lines = re.findall(rf".{{1,{_MAX_LINE}}}|^$", text, re.M)
    return "\n".join([f"[{marker}]", *lines, ""])


async def _extract(file: BinaryIO, permissions: Permissions) -> tuple[bytes, str]:
    """Run the extractor. Return what it printed, and the cause in case that is incomplete."""
    with await _launch_spec(permissions) as launch:
        process = await start_process(
            *launch.argv,
            pass_fds=launch.pass_fds,
            preexec_fn=launch.confine_thread,
            cwd="/",
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            stdin=file,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
    assert process.stdout
    output, cause = bytearray(), f"extracting its text took over {MAX_SECONDS} s"
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SECONDS):
                while len(output) <= MAX_TEXT_BYTES and (
                    part := await process.stdout.read(1 << 16)
                ):
                    output += part
                if len(output) > MAX_TEXT_BYTES:
                    cause = f"it has over {MAX_TEXT_BYTES >> 20} MiB of text"
                else:
                    await process.wait()
                    cause = "the PDF parser crashed or ran out of memory"
    finally:
        signal_child(process, signal.SIGKILL, group=True)
        await process.communicate()
    return bytes(output), cause


async def _launch_spec(permissions: Permissions) -> AbstractContextManager[SandboxLaunchSpec]:
    if not (found := find_spec("pypdfium2")) or not found.origin:
        raise ToolError("Reading a PDF needs the package pypdfium2, which is not installed.")
    library = Path(found.origin).parents[1].resolve()
    python = Path(sys.executable).resolve()
    # -I and -S keep out all that the workspace, the environment or a .pth file could inject. The
    # limit on CPU time ends the child even if Soba is killed.
    limits = (MAX_PAGES, MAX_MEMORY_BYTES, MAX_SECONDS + 5)
    argv = [str(python), "-I", "-S", "-B", "-c", _EXTRACTOR, str(library), *map(str, limits)]
    needed = {library, python.parent, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}
    return await asyncio.to_thread(permissions.command_view.launch_reader, argv, needed)
