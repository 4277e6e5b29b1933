"""Starting, signalling and ending child processes.

Use these in place of `os.kill` and of a process's own `kill` and `terminate`, which can reap the
child behind the event loop's back.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any, Protocol


class ChildProcess(Protocol):
    """A child that asyncio or `subprocess` started."""

    @property
    def pid(self) -> int:
        """The process id, which is also the group's id if the child has its own session."""

    @property
    def returncode(self) -> int | None:
        """The exit status, or None until the child has been reaped."""


async def start_process(
    *command: str | os.PathLike[str], **options: Any
) -> asyncio.subprocess.Process:
    """Start a program, with the options of `asyncio.create_subprocess_exec`.

    If this is cancelled, the child is killed and reaped. asyncio alone would reap it twice, and
    print a warning on standard error.
    """
    starting = asyncio.ensure_future(asyncio.create_subprocess_exec(*command, **options))
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            process = await starting
            signal_child(process, signal.SIGKILL, group=bool(options.get("start_new_session")))
            await process.communicate()
        raise


def send_signal(pid: int, number: int, *, group: bool = False) -> bool:
    """Signal a process, or the group with that id, and return whether the signal was sent.

    A target that is gone or belongs to another user is no error. A group keeps its id while it
    has a member, so this reaches what a reaped leader left behind. For a child itself, use
    `signal_child`.
    """
    try:
        (os.killpg if group else os.kill)(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def signal_child(process: ChildProcess, number: int, *, group: bool = False) -> bool:
    """Signal a child, or its group, and return whether the signal was sent.

    Nothing is sent once the child has been reaped, as its id may then be another process's.
    """
    return process.returncode is None and send_signal(process.pid, number, group=group)


async def stop_process(
    send: Callable[[int], object],
    wait: Callable[[], Awaitable[object]],
    *,
    exit_timeout: float = 0,
    term_timeout: float,
    kill_timeout: float = 0,
    kill_on_cancel: bool = True,
) -> bool:
    """End a process with TERM and then KILL, and return whether it exited before either.

    KILL is sent even after the process has exited, to end what it left in its group.

    Args:
        send: Sends a signal, as `signal_child` does, or `send_signal` for a whole group.
        wait: Returns once the process has ended. It may drain the process's pipes meanwhile.
        exit_timeout: Seconds for the process to exit by itself, as after its input was closed.
        term_timeout: Seconds between TERM and KILL. With 0, no TERM is sent.
        kill_timeout: Seconds to wait after KILL.
        kill_on_cancel: Whether a cancel sends KILL at once. If not, it leaves the process to
            finish what it does on TERM.
    """
    try:
        exited = exit_timeout > 0 and await finishes_within(wait, exit_timeout)
        if term_timeout > 0 and not exited:
            send(signal.SIGTERM)
            await finishes_within(wait, term_timeout)
    except BaseException:
        if kill_on_cancel:
            send(signal.SIGKILL)
        raise
    send(signal.SIGKILL)
    if kill_timeout > 0:
        await finishes_within(wait, kill_timeout)
    return exited


async def finishes_within(wait: Callable[[], Awaitable[object]], timeout: float) -> bool:
    """Run `wait` for at most `timeout` seconds, and return whether it finished."""
    # This often runs in a task that is being cancelled, where before Python 3.11.3 an expired
    # `asyncio.timeout` raises CancelledError.
    waiting = asyncio.ensure_future(wait())
    try:
        finished, _ = await asyncio.wait([waiting], timeout=timeout)
    finally:
        waiting.cancel()
    if finished:
        waiting.result()
    return bool(finished)
