"""Matching a model's regular expression against a job's output.

ripgrep does it, so that the syntax is that of `search`, and a slow pattern can be killed.
"""

import asyncio
import signal

from soba.core.errors import ToolError
from soba.sandbox.ripgrep import ripgrep
from soba.system.process import signal_child, start_process
from soba.tools.search.patterns import pattern_options
from soba.tools.search.process import explain_error

_MAX_SECONDS = 10
_OPTIONS = (
    *("--no-config", "--color=never", "--text", "--encoding=none", "--max-count=1"),
    *("--max-columns=400", "--max-columns-preview", "--regex-size-limit=10M"),
)


async def find_line(pattern: str, text: bytes) -> str | None:
    """Return the first line of `text` that matches. Raises ToolError for a bad or slow pattern."""
    options = pattern_options(pattern, ignore_case=False, multiline=False)
    pipe = asyncio.subprocess.PIPE
    try:
        process = await start_process(
            ripgrep(), *_OPTIONS, *options, "-", env={}, stdin=pipe, stdout=pipe, stderr=pipe
        )
    except (OSError, ValueError) as error:
        raise ToolError(f"Cannot search for the pattern: {error}.") from None
    finishing = asyncio.ensure_future(process.communicate(text or b"\n"))
    try:
        finished, _ = await asyncio.wait([finishing], timeout=_MAX_SECONDS)
    finally:
        if not finishing.done():
            signal_child(process, signal.SIGKILL)
        found, errors = await finishing
    if not finished:
        raise ToolError(f"The pattern took over {_MAX_SECONDS} s to match. Simplify it.")
    if process.returncode not in (0, 1):
        message = errors.decode(errors="replace").removeprefix("rg: ").strip()
        raise ToolError(explain_error(message) or "The search for the pattern was killed.")
    return found.decode(errors="replace").partition("\n")[0] if found and text else None
