"""An app's callbacks, each of which may be sync or async."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from soba.core.approvals import USER_MESSAGE_PREFIX, ApprovalRequest, Decision
from soba.core.protocols import Approver
from soba.engine.app_tools import run_in_daemon_thread
from soba.events import Event

Approve = Callable[[ApprovalRequest], bool | Decision | Awaitable[bool | Decision]]
OnEvent = Callable[[Event], Any]


def is_async(function: Callable[..., Any]) -> bool:
    """Whether a function, or a callable object, is declared `async`."""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def make_approver(approve: Approve) -> Approver:
    """Adapt an app's `approve` callback, sync or async, to the `Approver` interface."""

    async def ask(request: ApprovalRequest) -> Decision:
        answer = (
            approve(request)
            if is_async(approve)
            else await run_in_daemon_thread(lambda: approve(request))
        )
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Decision):
            return _with_user_message(answer)
        # Only True allows: the "n" that a prompt returns is truthy too.
        return Decision(answer is True)

    return ask


def _with_user_message(decision: Decision) -> Decision:
    """Move the words after the documented prefix of a `reason` to `user_message`."""
    if decision.user_message or not decision.reason.startswith(USER_MESSAGE_PREFIX):
        return decision
    words = decision.reason.removeprefix(USER_MESSAGE_PREFIX)
    return replace(decision, reason="", user_message=words)
