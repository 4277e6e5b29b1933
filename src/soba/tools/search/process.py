"""Running ripgrep with bounded memory, and reading what it reports besides its results."""

import asyncio
import os
import re
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from soba.core.errors import ToolError
from soba.sandbox.ripgrep import ripgrep
from soba.system.process import signal_child, start_process
from soba.tools.search.query import Query

_CHUNK_BYTES = 65536
_MAX_MESSAGE_BYTES = 2000
_MAX_IGNORED = 50_000
# All that ripgrep gets of the environment: it finds the user's global ignore file by these.
_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")
# The pages of a mapped file would escape the bound on memory.
_OPTIONS = ("--no-config", "--no-messages", "--null", "--no-mmap", "--color=never")

# ripgrep holds a whole line in memory and has no option to bound that, so the kernel does: past
# the limit it aborts. Where the limit cannot be set, or is not enforced, ripgrep runs without it.
_MEMORY_LIMIT_WRAPPER = (
    "/bin/sh",
    "-c",
    '{ ulimit -c 0; ulimit -d 98304; } 2>/dev/null; exec "$@"',
    "rg",
)
# A sandbox starts its program in the workspace.
_IN_FOLDER_WRAPPER = ("/bin/sh", "-c", 'cd "$0" && exec "$@"')

# The log of --debug is the only place where ripgrep says what an ignore file made it skip.
_IGNORED = re.compile(
    rb"DEBUG\|ignore::walk\|[^ ]* ignoring \./(.*): Ignore\(IgnoreMatch\(Gitignore(.*)", re.DOTALL
)
_NOT_GITS_FILE = re.compile(rb'\.(rg)?ignore"\), original: ')

Ignored = dict[str, bool]
"""The files and folders that were skipped, each with whether the rule was one of git's."""


class OutOfMemory(ToolError):
    """ripgrep hit its bound on memory."""

    def __init__(self) -> None:
        super().__init__("The search ran out of memory. Narrow `path`, or simplify `pattern`.")


class Ripgrep:
    """A running ripgrep. With `--debug`, the names that it ignores are added to `ignored`."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout and process.stderr
        self._process = process
        self._output = process.stdout
        self.ignored: Ignored = {}
        self._error = asyncio.ensure_future(self._read_log(process.stderr))

    async def read(self) -> bytes:
        """The next piece of the output, or nothing at its end."""
        await asyncio.sleep(0)  # a full buffer would otherwise keep a timeout from firing
        return await self._output.read(_CHUNK_BYTES)

    async def names(self) -> AsyncIterator[str]:
        """Yield the files of `--files` or `--files-with-matches`."""
        unfinished = b""
        while chunk := await self.read():
            *names, unfinished = (unfinished + chunk).split(b"\0")
            for name in names:
                yield os.fsdecode(name).removeprefix("./")

    async def finish(self) -> bool:
        """Wait for the end, and return whether every file could be read. Raises ToolError."""
        code, message = await self._process.wait(), await asyncio.shield(self._error)
        if code in (-signal.SIGABRT, 128 + signal.SIGABRT) or "out of memory" in message:
            raise OutOfMemory
        if code < 0:
            raise ToolError(f"ripgrep was ended by signal {-code}.")
        if code > 1 and message:
            raise ToolError(explain_error(message))
        return code <= 1

    async def close(self) -> None:
        """End the process if it still runs."""
        signal_child(self._process, signal.SIGKILL, group=True)
        # The process counts as ended only once both of its pipes are read to the end.
        await asyncio.gather(self._output.read(), self._error, self._process.wait())

    async def _read_log(self, log: asyncio.StreamReader) -> str:
        """Read standard error to its end, and return the last message that is not for debugging."""
        error, unfinished = b"", b"\n"
        while True:
            chunk = await log.read(_CHUNK_BYTES)
            *messages, unfinished = (unfinished + (chunk or b"\nrg: ")).split(b"\nrg: ")
            for message in messages:
                if not message.startswith(b"DEBUG|"):
                    error = message.strip() or error
                elif len(self.ignored) < _MAX_IGNORED and (found := _IGNORED.match(message)):
                    self.ignored[os.fsdecode(found[1])] = not _NOT_GITS_FILE.search(found[2])
            if not chunk:
                return error[-_MAX_MESSAGE_BYTES:].decode(errors="replace")


@asynccontextmanager
async def run_ripgrep(
    query: Query,
    options: Sequence[str],
    names: Sequence[str],
    *,
    folder: Path | None = None,
    bound_memory: bool = True,
) -> AsyncIterator[Ripgrep]:
    """Run ripgrep on `names` in `folder`, or else the query's. An empty name is that folder."""
    folder, program = folder or query.folder, ripgrep()
    argv = [*(_MEMORY_LIMIT_WRAPPER if bound_memory else ()), program, *_OPTIONS, *options, "--"]
    argv += (f"./{name}" for name in names)
    start: dict[str, Any] = {
        "cwd": folder,
        "env": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "stdin": asyncio.subprocess.DEVNULL,
        "stderr": asyncio.subprocess.PIPE,
    }
    if query.sandbox:
        argv = [*_IN_FOLDER_WRAPPER, str(folder), *argv]
        needed = [Path(program).resolve().parent]
        process, _ = await query.sandbox.start_reader(argv, needed, **start)
    else:
        process = await start_process(
            *argv, stdout=asyncio.subprocess.PIPE, start_new_session=True, **start
        )
    running = Ripgrep(process)
    try:
        yield running
    finally:
        await running.close()


async def find_ignored(
    query: Query, folder: Path, options: Sequence[str], names: Sequence[str]
) -> Ignored:
    """Walk `names` in `folder`, and return what the ignore files made ripgrep skip."""
    async with run_ripgrep(
        query, ["--files", "--debug", *options], names, folder=folder
    ) as running:
        while await running.read():
            pass
        await running.finish()
        return running.ignored


def explain_error(message: str) -> str:
    """Put the tool's own advice in place of ripgrep's, which names options that it lacks."""
    if "--multiline" in message:
        return "The pattern can match only a line ending. Write it as \\n."
    if message.startswith("regex parse error"):  # it quotes the pattern as widened, not as given
        cause = message.rpartition("\nerror: ")[2].partition("\n")[0]
        if "not supported" in cause:
            return f"Bad regex: {cause}."
        return f"Bad regex: {cause}. Escape a literal ( [ {{ . * + ? or | with \\."
    return message
