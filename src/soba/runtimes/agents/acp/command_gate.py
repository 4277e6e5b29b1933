"""The shell that a preset's agent runs commands with, which asks Soba before each.

Both agents run some commands without asking, whatever they are told: Gemini CLI those that it
thinks safe, and opencode a bare redirection. They would also pass their own keys to a command.
"""

import asyncio
import json
import shlex
import shutil
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from soba.core.errors import ToolError
from soba.runtimes.agents.acp.calls import AcpCall
from soba.system.python import isolated_python

GATE_VARIABLES = {"GEMINI_PROJECT_DIR": ""}
"""What must be in the agent's environment, so that no inherited value opens the gate."""
_SHELL = """\
import json, os, socket, subprocess, sys
address, bash, *args = sys.argv[1:]
# Neither is the model's: a script with `#!/usr/bin/env bash`, and a hook of Gemini CLI's.
if "-c" not in args[:-1] or os.environ.get("GEMINI_PROJECT_DIR"):
    os.execv(bash, [bash, *args])
soba = socket.socket(socket.AF_UNIX)
soba.connect(address)
lines = soba.makefile("rw")
print(json.dumps([args[args.index("-c") + 1], os.getcwd()]), file=lines, flush=True)
reply = json.loads(lines.readline() or '"The run has ended."')
if isinstance(reply, str):
    sys.exit(reply)
code = subprocess.call([bash, *args], env=reply)
code = 128 - code if code < 0 else code
print(code, file=lines, flush=True)
lines.readline()
sys.exit(code)
"""


def write_shell(folder: Path, socket: Path, search_path: str) -> Path:
    """Write the shell into a new `folder`, and return its path."""
    bash = shutil.which("bash", path=search_path) or "/bin/sh"
    folder.mkdir()
    command = shlex.join([*isolated_python(_SHELL), str(socket), bash])
    (shell := folder / "bash").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    shell.chmod(0o700)
    return shell


async def serve_shell(
    admit: Callable[[str, str], Awaitable[AcpCall]],
    environment: Mapping[str, str],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Give one shell its environment or a refusal, and then take its exit code.

    `admit` gets the script and its folder. It returns their call, or raises ToolError.
    """
    try:
        call = await admit(*json.loads(await reader.readline()))
    except ToolError as error:
        writer.write(json.dumps(str(error)).encode() + b"\n")
        return
    writer.write(json.dumps(dict(environment)).encode() + b"\n")
    call.exit_code = int(await reader.readline())
