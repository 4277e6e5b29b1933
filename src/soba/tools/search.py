"""The `search` tool: matching lines, or file names, from ripgrep."""

import asyncio
import os
import re
import signal
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from soba.config.settings import ToolLimits
from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.policy.permissions import Permissions
from soba.sandbox.ripgrep import ripgrep
from soba.system.git import repository_root
from soba.system.process import signal_child, start_process
from soba.tools import globs
from soba.tools.files.paths import resolve_tool_path

_TIMEOUT_SECONDS = 60
_MAX_COLUMNS = 300
_MAX_RECORD_BYTES = 16384
_NOTE_BYTES = 240
_SAFE_FILE_MIB = 4
# All that ripgrep gets of the environment: it finds the user's global ignore file by these.
_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")

# ripgrep holds a whole line in memory and has no option to bound that, so the kernel does: past
# the limit it aborts. Where the limit cannot be set, or is not enforced, ripgrep runs without it.
_MEMORY_LIMIT_WRAPPER = (
    "/bin/sh",
    "-c",
    '{ ulimit -c 0; ulimit -d 98304; } 2>/dev/null; exec "$@"',
    "rg",
)


class _OutOfMemory(ToolError):
    def __init__(self) -> None:
        super().__init__("The search ran out of memory. Narrow `path`, or simplify `pattern`.")


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    pattern: str | None = None
    path: str | None = None
    glob: str | None = None


class _Query(msgspec.Struct):
    folder: Path
    """Where ripgrep runs. The paths that it prints, and those in `hidden_paths`, start there."""
    file: str
    """The one file to search, or nothing for all of the folder."""
    prefix: str
    """Turns a path in the folder into one that the other tools take."""
    pattern: str
    globs: list[str]
    hidden_paths: list[str]
    max_results: int
    max_bytes: int


class _SearchResults(msgspec.Struct):
    results: list[tuple[str, str]] = []
    """A file's path, and the line to show for it."""
    truncated: bool = False
    unreadable: bool = False
    skipped_large: bool = False


class SearchTool:
    """The tool that finds lines by regular expression, or lists files, with ripgrep."""

    read_only = True
    spec = short_spec = ToolSpec(
        "search",
        "Find lines that match a regex. With no pattern, list files. Skips ignored files.",
        {
            "type": "object",
            "properties": {
                "pattern": {"type": "string"},
                "path": {"type": "string", "description": "Folder or file"},
                "glob": {"type": "string", "description": "Such as *.py"},
            },
        },
    )

    def __init__(self, permissions: Permissions, limits: ToolLimits) -> None:
        self._permissions = permissions
        self._limits = limits
        with suppress(ToolError):  # a search reports it
            ripgrep(permissions.workspace.folders)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Search, and return the results sorted by path, with notes on what was left out."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        try:
            query = self._query(args, context.max_bytes)
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                found = await _search(query)
        except TimeoutError:
            raise ToolError(f"The search took over {_TIMEOUT_SECONDS} s. Narrow `path`.") from None
        except (OSError, ValueError) as error:
            raise ToolError(f"Cannot search: {error}.") from None

        found.results.sort(key=lambda result: result[0].split("/"))
        lines = [line for _, line in found.results]
        if found.truncated:
            lines.append(f"[Cut after {len(lines)} results. Narrow `pattern`, `path` or `glob`.]")
        elif not lines:
            lines.append("No matches." if query.pattern else "No files.")
        if found.skipped_large:
            lines.append(
                f"[Files over {_SAFE_FILE_MIB} MiB were skipped, as one has too long a line. "
                "Give one as `path`, or use bash.]"
            )
        if found.unreadable:
            lines.append("[Some files could not be read.]")
        return ToolResult("\n".join(lines))

    def _query(self, args: _Arguments, max_bytes: int) -> _Query:
        workspace = self._permissions.workspace
        target = resolve_tool_path(args.path or ".", workspace, self._permissions.readable)
        if not (target.is_dir() or target.is_file()):
            problem = "is not a regular file or a folder" if target.exists() else "does not exist"
            raise ToolError(f"{args.path} {problem}. To filter by name, use `glob`.")
        folder = target if target.is_dir() else target.parent
        hidden = workspace.hidden_below(folder) if self._permissions.level.restricted else ()
        return _Query(
            folder=folder,
            file="" if target == folder else target.name,
            prefix="" if folder == workspace.root else os.path.join(workspace.display(folder), ""),
            pattern=args.pattern or "",
            globs=globs.parse(args.glob or "", workspace.root),
            hidden_paths=list(map(str, hidden)),
            max_results=self._limits.search_results,
            max_bytes=max_bytes - _NOTE_BYTES,
        )


def _ripgrep_options(query: _Query) -> list[str]:
    """Build the arguments, joining each of the model's values to its option so it cannot be one."""
    options = ["--no-config", "--no-messages", "--null", "--hidden", "--glob=!.git"]
    options.append("--no-mmap")  # the pages of a mapped file would escape the bound on memory
    # Inside a repository this would also apply the ignore files of the folders above it.
    if not repository_root(query.folder):
        options.append("--no-require-git")
    for path in query.hidden_paths:
        options.append("--glob=!/" + re.sub(r"[][*?{}\\ ]", r"\\\g<0>", path))
    for glob in query.globs:
        if glob.startswith("!"):
            options.append(f"--glob={glob}")
        else:
            # --glob would bring ignored files back. A type does not, but it sees only the name.
            name = glob.rpartition("/")[2].replace(":", "?") or "*"
            options += [f"--type-add=wanted:{name}", "--type=wanted"]
    if query.pattern:
        options += ["--line-number", "--with-filename", "--no-heading", "--color=never", "--crlf"]
        options += [f"--max-columns={_MAX_COLUMNS}", "--max-columns-preview"]
        options += [f"--max-count={query.max_results + 1}", f"--regexp={query.pattern}"]
    else:
        options.append("--files")
    return [*options, "--", f"./{query.file}"]


async def _search(query: _Query) -> _SearchResults:
    try:
        return await _first_results(query, *_MEMORY_LIMIT_WRAPPER, ripgrep())
    except _OutOfMemory:
        if query.file:
            raise ToolError(
                f"{query.prefix}{query.file} has a line that is too long for search. Use bash."
            ) from None
    found = await _first_results(query, ripgrep(), f"--max-filesize={_SAFE_FILE_MIB}M")
    found.skipped_large = True
    return found


async def _first_results(query: _Query, *command: str) -> _SearchResults:
    # In parallel is fastest, but which results come first is then down to chance.
    found = await _run_ripgrep(query, *command)
    return await _run_ripgrep(query, *command, "--sort=path") if found.truncated else found


async def _run_ripgrep(query: _Query, *command: str) -> _SearchResults:
    """Run ripgrep until it ends or enough is found."""
    process = await start_process(
        *command,
        *_ripgrep_options(query),
        cwd=query.folder,
        env={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdout and process.stderr
    stderr_text = asyncio.ensure_future(process.stderr.read())
    try:
        found = await _collect(query, process.stdout)
        if found.truncated:
            return found
        if await process.wait() == -signal.SIGABRT:
            raise _OutOfMemory
        found.unreadable = process.returncode not in (0, 1)
        if found.unreadable and (message := (await stderr_text).decode(errors="replace").strip()):
            if "--multiline" in message:
                raise ToolError("A pattern matches within one line, so it cannot hold \\n.")
            hint = "\nEscape a literal ( [ { . * + ? or | with \\." if "regex" in message else ""
            raise ToolError(message.removeprefix("rg: ") + hint)
        return found
    finally:
        signal_child(process, signal.SIGKILL)
        # The process counts as ended only once both of its pipes are read to the end.
        await asyncio.gather(process.stdout.read(), stderr_text, process.wait())


async def _collect(query: _Query, output: asyncio.StreamReader) -> _SearchResults:
    found, room = _SearchResults(), query.max_bytes
    hidden_paths = tuple(f"{path}/" for path in query.hidden_paths)
    async for record in _records(output, b"\n" if query.pattern else b"\0"):
        name, _, match = record.removeprefix("./").partition("\0")
        if not record.startswith("./") or f"{name}/".startswith(hidden_paths):
            continue
        path = query.prefix + name
        if query.globs and not globs.is_selected(query.globs, name, path):
            continue
        line = f"{path}:{match}".removesuffix("\r") if match else path
        room -= len(line.encode()) + 1
        if room < 0 or len(found.results) == query.max_results:
            found.truncated = True
            break
        found.results.append((path, line))
    return found


async def _records(output: asyncio.StreamReader, end: bytes) -> AsyncIterator[str]:
    unfinished = b""
    while chunk := await output.read(65536):
        *records, unfinished = (unfinished[:_MAX_RECORD_BYTES] + chunk).split(end)
        for record in records:
            yield record[:_MAX_RECORD_BYTES].decode(errors="replace")
        await asyncio.sleep(0)
