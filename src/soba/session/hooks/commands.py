"""Running one hook's command, inside the sandbox or outside, within limits of time and output."""

import asyncio
import contextlib
import os
import re
import signal

from soba.config.credentials import AGENT_KEY_VARIABLES, key_variables
from soba.config.hook_settings import HookCommand
from soba.config.loader import Config
from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.engine.user_hooks import HookEvent
from soba.policy.untrusted_path import trusted_path
from soba.sandbox.workspace import Workspace
from soba.session.hooks.answers import HookReply, read_exit
from soba.system.process import finishes_within, signal_child, start_process
from soba.tools.shell import BashTool

MAX_OUTPUT_BYTES = 8 << 20
_POLL_SECONDS = 0.05
_POLLS_FOR_LAST_OUTPUT = 5
_REAP_SECONDS = 2
_NOT_FOUND = 127
_NOT_FOUND_HINT = (
    b"(A hook's PATH has no folder inside the workspace. "
    b"A script is also not found if it has Windows line endings or a missing interpreter.)"
)
_INLINE_PYTHON = re.compile(r"\bpython[\d.]*\s+(-\w+\s+)*(-c\b|-\s|-?<<)")


class HookCommandRunner:
    """Runs the commands of one session's hooks."""

    def __init__(self, config: Config, workspace: Workspace, shell: BashTool) -> None:
        self._withheld = {*key_variables(config), *AGENT_KEY_VARIABLES}
        self._workspace = workspace
        self._shell = shell

    async def run(self, hook: HookCommand, event: HookEvent, data: bytes) -> HookReply:
        """Give a command `data` as its input, and read its answer. A cancel kills its group."""
        try:
            async with contextlib.AsyncExitStack() as stack:
                process = await self._start(hook, stack)
                stdout, stderr = await _communicate(process, data)
        except (OSError, ValueError, ToolError) as error:
            return HookReply(failure=f"could not be started: {error}")
        if max(len(stdout), len(stderr)) > MAX_OUTPUT_BYTES:
            return HookReply(failure=f"printed over {MAX_OUTPUT_BYTES >> 20} MiB")
        assert process.returncode is not None
        if process.returncode == _NOT_FOUND and not hook.sandbox:
            stderr += _NOT_FOUND_HINT
        return read_exit(event, process.returncode, stdout, stderr)

    async def _start(
        self, hook: HookCommand, stack: contextlib.AsyncExitStack
    ) -> asyncio.subprocess.Process:
        root = str(self._workspace.root)
        argv = [hook.shell or "/bin/sh", "-c", hook.command]
        if hook.args is not None:
            words = (hook.command, *hook.args)
            argv = [word.replace("${CLAUDE_PROJECT_DIR}", root) for word in words]
        variables = {"CLAUDE_PROJECT_DIR": root}
        if hook.sandbox:
            name = f"the hook `{one_line(hook.command, 60)}`"
            program = await self._shell.start_program(argv, variables, name=name)
            stack.push_async_callback(program.aclose)
            stack.callback(_close_pipes, program.process)
            return program.process
        # Inline Python would import the workspace's json.py. A script needs its own folder.
        if _INLINE_PYTHON.search(" ".join(argv)):
            variables["PYTHONSAFEPATH"] = "1"
        self._shell.restore_protected_paths()  # as the hook may run git
        pipe = asyncio.subprocess.PIPE
        process = await start_process(
            *argv,
            cwd=root,
            env=self._environment() | variables,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        stack.push_async_callback(_end, process)
        return process

    def _environment(self) -> dict[str, str]:
        variables = {k: value for k, value in os.environ.items() if k not in self._withheld}
        return variables | {"PATH": trusted_path(os.environ, self._workspace.folders)}


async def _communicate(process: asyncio.subprocess.Process, data: bytes) -> tuple[bytes, bytes]:
    """Return a process's output once it has exited, or once there is too much of it.

    It does not wait for what the process has left in the background, which may hold the pipes.
    """
    assert process.stdin and process.stdout and process.stderr
    outputs = bytearray(), bytearray()

    async def read(stream: asyncio.StreamReader, output: bytearray) -> None:
        while len(output) <= MAX_OUTPUT_BYTES and (chunk := await stream.read(1 << 16)):
            output += chunk

    process.stdin.write(data)
    process.stdin.close()
    readers = [
        asyncio.create_task(read(process.stdout, outputs[0])),
        asyncio.create_task(read(process.stderr, outputs[1])),
    ]
    exit_and_pipes = asyncio.create_task(process.wait())
    try:
        while process.returncode is None and max(map(len, outputs)) <= MAX_OUTPUT_BYTES:
            await asyncio.wait([exit_and_pipes], timeout=_POLL_SECONDS)
        # Several short waits, as a single one could expire while the event loop is busy.
        for _ in range(_POLLS_FOR_LAST_OUTPUT):
            await asyncio.wait(readers, timeout=_POLL_SECONDS)
    finally:
        for task in (*readers, exit_and_pipes):
            task.cancel()
        await asyncio.wait(readers)
    return bytes(outputs[0]), bytes(outputs[1])


async def _end(process: asyncio.subprocess.Process) -> None:
    """Kill a hook that is still running, with its group. One that has exited may leave children."""
    is_killed = signal_child(process, signal.SIGKILL, group=True)
    _close_pipes(process)
    if is_killed:
        await finishes_within(process.wait, _REAP_SECONDS)


def _close_pipes(process: asyncio.subprocess.Process) -> None:
    """Close Soba's ends of the pipes, for which asyncio would wait, and has no public method."""
    transport: asyncio.SubprocessTransport = process._transport  # type: ignore[attr-defined]
    stdin, *outputs = map(transport.get_pipe_transport, range(3))
    if isinstance(stdin, asyncio.WriteTransport) and stdin.get_write_buffer_size():
        stdin.abort()
    for pipe in filter(None, outputs):
        pipe.close()
