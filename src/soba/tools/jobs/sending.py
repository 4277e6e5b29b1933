"""Sending input to a job, which can do as much as a command and is authorized like one."""

import re
from collections.abc import Callable

from soba.core.actions import JobInputAction
from soba.core.errors import ActionDenied, ToolError
from soba.core.protocols import ToolContext
from soba.policy.command_rules import possible_commands
from soba.policy.git_commands import moves_whole_tree
from soba.policy.permissions import Permissions
from soba.policy.verdicts import Deny
from soba.tools.shell.job import Job

_MAX_INPUT_BYTES = 64 << 10
_MAX_UNSENT_BYTES = 1 << 20
# A shell drops a NUL, and its line editor obeys the others, so it would not run what was reviewed.
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]|\r(?!\n)")


async def send_input(
    job: Job,
    text: str,
    close: bool,
    permissions: Permissions,
    context: ToolContext,
    *,
    before_sending: Callable[[], None],
) -> None:
    """Authorize and send `text`, and with `close` the end of the input. Raises ToolError.

    Only whole lines are sent, so that a command cannot be put together from harmless pieces.
    """
    if not text.endswith("\n") and (text or not close):
        text += "\n"
    _require_sendable(job, text)
    sandbox = job.sandbox
    if sandbox and sandbox.profile.partial_tree and moves_whole_tree(possible_commands(text)):
        raise ToolError(
            "Not sent: the workspace is only part of its repository, and in the sandbox this "
            "git command would update that part alone. Run it with bash and `escalate`."
        )
    action = JobInputAction(
        tool="jobs",
        job=job.id,
        command=job.command,
        text=text,
        sandboxed=sandbox is not None,
        can_write=not sandbox or sandbox.profile.writable != (sandbox.profile.temp,),
    )
    await context.authorize(action)
    if job.private and text:
        await job.private.prepare_input(text)
    # The mode can have become read-only while the approval was pending.
    if isinstance(verdict := permissions.decide(action), Deny):
        raise ActionDenied(verdict.reason)
    before_sending()
    _require_sendable(job, text)
    assert job.process
    job.process.send_input(text.encode(), close=close)
    job.got_input = True


def _require_sendable(job: Job, text: str) -> None:
    if found := _CONTROL_OR_SURROGATE.search(text):
        raise ToolError(
            f"Not sent: `input` holds {found[0]!a}, and a job has no terminal to take keys. "
            "Use `eof` to end its input, or the action `stop`."
        )
    if (size := len(text.encode())) > _MAX_INPUT_BYTES:
        raise ToolError(
            f"Not sent: `input` has {size} bytes, and the limit is {_MAX_INPUT_BYTES}. "
            "Send it in parts, or write it to a file."
        )
    if job.ended:
        raise ToolError(f"Not sent: job {job.id} {job.state}.")
    assert job.process
    if not job.process.send_input(b""):
        raise ToolError(f"Not sent: the input of job {job.id} is closed.")
    if job.process.unsent_input_bytes > _MAX_UNSENT_BYTES:
        raise ToolError(f"Not sent: job {job.id} has not read its earlier input.")
