"""Starting a program in a new sandbox, again if the sandbox could not be set up.

Set-up fails when a mount point goes away meanwhile, such as another program's socket. A back end
then exits as the program itself might have, so the program announces its start on standard output.
"""

import asyncio
import signal
from collections.abc import Sequence
from typing import Any

from soba.core.errors import ToolError
from soba.sandbox.backend import MAX_SETUP_ATTEMPTS, SandboxBackend, SandboxLaunchSpec
from soba.sandbox.profile import SandboxProfile
from soba.system.process import signal_child, start_process

STARTED = b"."


def announcing(argv: Sequence[str]) -> list[str]:
    """Wrap `argv`, so that its output starts with STARTED."""
    return ["/bin/sh", "-c", 'printf . && exec "$@"', "sh", *argv]


async def start_in_sandbox(
    backend: SandboxBackend, profile: SandboxProfile, argv: Sequence[str], **options: Any
) -> tuple[asyncio.subprocess.Process, SandboxLaunchSpec]:
    """Start `argv` under `profile`, in a session of its own and with a pipe for its output.

    `options` are those of `start_process`. Raises ToolError if the sandbox cannot be set up.
    """
    for _ in range(MAX_SETUP_ATTEMPTS):
        with backend.launch_spec(profile, announcing(argv)) as launch:
            process = await start_process(
                *launch.argv,
                pass_fds=launch.pass_fds,
                preexec_fn=launch.confine_thread,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
                **options,
            )
        assert process.stdout
        has_started = False
        try:
            has_started = await process.stdout.read(len(STARTED)) == STARTED
        finally:
            if not has_started:
                signal_child(process, signal.SIGKILL, group=True)
                _, errors = await process.communicate(b"" if process.stdin else None)
        if has_started:
            return process, launch
    cause = (errors or b"").decode(errors="replace").strip() or f"exit code {process.returncode}"
    raise ToolError(f"The sandbox could not be set up: {cause}")
