"""Running a parser of untrusted documents in a child process.

The child has limits on time and memory, and is in the sandbox if there is one, since a hostile
document can make any parser loop, swell or crash.
"""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct

from soba.core.errors import ToolError
from soba.system.process import signal_child, start_process
from soba.system.python import isolated_python

MAX_TEXT_BYTES = 8 << 20
MAX_MEMORY_BYTES = 1 << 30
MAX_SECONDS = 20

_PRELUDE = """
import contextlib, resource, sys

library, memory, seconds, *arguments = sys.argv[1:]
for name, limit in (("CORE", 0), ("AS", int(memory)), ("CPU", int(seconds))):
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
sys.path.append(library)
"""

StartReader = Callable[..., Awaitable[tuple[asyncio.subprocess.Process, object]]]
"""Starts a program, as `CommandView.start_reader` or `start_unconfined` does."""


class Parser(Struct, frozen=True):
    """A script that reads a document from its standard input, and prints the text."""

    kind: str
    """The format's name, for messages."""
    package: str
    """The library that the script imports."""
    script: str
    """Its source, which finds its arguments in `arguments`.

    A string, not a module: a command may have changed Soba's files since this process loaded them.
    """


@asynccontextmanager
async def input_file(data: bytes) -> AsyncIterator[BinaryIO]:
    """Hold `data` in a file with no name, for `run_parser`."""
    with tempfile.TemporaryFile() as file:
        await asyncio.to_thread(file.write, data)
        file.seek(0)
        yield file


async def start_unconfined(
    argv: Sequence[str], needed: Iterable[Path], **options: Any
) -> tuple[asyncio.subprocess.Process, None]:
    """Start a parser with no sandbox, for a run that has no workspace to make one from."""
    stdout = asyncio.subprocess.PIPE
    return await start_process(*argv, stdout=stdout, start_new_session=True, **options), None


async def run_parser(
    parser: Parser, file: BinaryIO, start: StartReader, arguments: Sequence[str] = ()
) -> tuple[bytes, str | None]:
    """Return what `parser` printed for `file`, and the cause if it did not finish."""
    process, _ = await start(
        *_command(parser, arguments),
        cwd="/",
        env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        stdin=file,
        stderr=asyncio.subprocess.DEVNULL,
    )
    assert process.stdout
    output = bytearray()
    cause: str | None = f"extracting its text took over {MAX_SECONDS} s"
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SECONDS):
                while len(output) <= MAX_TEXT_BYTES and (
                    part := await process.stdout.read(1 << 16)
                ):
                    output += part
                if len(output) > MAX_TEXT_BYTES:
                    cause = f"it has over {MAX_TEXT_BYTES >> 20} MiB of text"
                elif await process.wait():
                    cause = f"the {parser.kind} parser crashed or ran out of memory"
                else:
                    cause = None
    finally:
        signal_child(process, signal.SIGKILL, group=True)
        await process.communicate()
    return bytes(output), cause


def _command(parser: Parser, arguments: Sequence[str]) -> tuple[list[str], set[Path]]:
    """Return the parser's command line, and the folders that it runs from."""
    if not (found := find_spec(parser.package)) or not found.origin:
        raise ToolError(
            f"Reading {parser.kind} needs the package {parser.package}, which is not installed."
        )
    try:
        python = isolated_python(_PRELUDE + parser.script)
    except OSError as error:
        raise ToolError(f"Cannot read {parser.kind}: {error}.") from None
    library = Path(found.origin).parents[1].resolve()
    # The limit on CPU time ends the child even if Soba is killed.
    argv = [*python, str(library), str(MAX_MEMORY_BYTES), str(MAX_SECONDS + 5), *arguments]
    prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
    return argv, {library, Path(python[0]).parent, *prefixes}
