"""Starting programs in a session's sandbox, as hooks and as MCP servers."""

import asyncio
import sys
from contextlib import aclosing, suppress
from pathlib import Path

from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import mcp_shell
from support.script import call

SOURCE = Path(mcp_shell.__file__).read_text()


def shell_server(*arguments, **entry):
    """The entry of a sandboxed server that is a file of the workspace."""
    Path("server.py").write_text(SOURCE)
    args = ["-IS", "server.py", *arguments]
    return {"command": sys.executable, "args": args, "sandbox": True, **entry}


def sh(command, tool="sh"):
    """A call to a `shell_server` named `s`."""
    return call(f"mcp__s__{tool}", command=command)


def in_session(soba, work, **settings):
    async def main():
        async with open_local(load(**soba.options(settings)), SessionOptions()) as session:
            return await work(session)

    return asyncio.run(main())


async def start_hook(session, command, **variables):
    argv = ["/bin/sh", "-c", command]
    return await session._session_tools.shell.start_program(argv, variables, name="the hook")


async def run_hook(session, command, stdin=b"", **variables):
    """Run a hook to its end, and return its output and then its errors."""
    async with aclosing(await start_hook(session, command, **variables)) as program:
        return b"".join(await program.process.communicate(stdin)).decode()


def warnings(session):
    return [event.message for event in session.take_notices() if event.type == "notice"]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def running(word):
    """Whether a process has `word` in its command line."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if word.encode() in path.read_bytes():
                return True
    return False
