"""When a session stays on its runtime, and when a failed run moves to the next match.

A session on this machine and a hub both follow these rules.
"""

from collections.abc import Collection

from soba.core.errors import NoRuntime
from soba.core.events import Notice
from soba.core.offers import RejectedRuntime, RuntimeChoice, RuntimeMatchResult

# The error codes for an exhausted allowance, which another runtime does not share.
_EXHAUSTED = ("plan_limit", "quota", "rate_limit")


def choose_runtime(
    matched: RuntimeMatchResult, current: str | None, *, handoff: bool
) -> RuntimeChoice:
    """The match that serves a run. Raises NoRuntime.

    A session stays on its `current` runtime, and without `handoff` never leaves it.
    """
    if not matched.choices:
        raise NoRuntime(matched.passed_over)
    if staying := [choice for choice in matched.choices if choice.runtime == current]:
        return staying[0]
    if current is None or handoff:
        return matched.choices[0]
    rejected = list(matched.passed_over)
    if all(one.runtime != current for one in rejected):
        rejected.append(RejectedRuntime(current, "It is not offered, or not asked for."))
    raise NoRuntime(rejected, f"The session is on {current}, and stays there without `handoff`.")


def may_fail_over(error_code: str, *, has_acted: bool, new_session: bool, handoff: bool) -> bool:
    """Whether a failed run may move to another runtime.

    A run that has done nothing can start again, if no history would move with it unasked. One that
    has acted can only be handed off, and only for a failure that the next runtime does not share.
    """
    if has_acted:
        return handoff and error_code in _EXHAUSTED
    return new_session or handoff


def runtime_key(machine: str, runtime: str) -> str:
    """The name under which a failed runtime is remembered. The hub stores it."""
    return f"{machine}/{runtime}"


def untried_choices(matched: RuntimeMatchResult, tried: Collection[str]) -> list[RuntimeChoice]:
    """The matches whose `runtime_key` is not in `tried`, the best first."""
    return [one for one in matched.choices if runtime_key(one.machine, one.runtime) not in tried]


def failover_notice(choice: RuntimeChoice, why: str) -> Notice:
    """The notice that a run is moving to `choice`. `why` starts with the runtime that it leaves."""
    message = f"Going on with {choice.runtime}, as {why}"
    return Notice(code="handoff", message=message, level="warning")
