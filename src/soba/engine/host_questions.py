"""Asking the user about a connection, which can come in mid-command or after its call has ended."""

import asyncio
import shlex

from soba.core.approvals import Decision
from soba.core.errors import NobodyToAsk
from soba.engine.approvals import Approvals
from soba.engine.run import Run
from soba.policy.permissions import Permissions
from soba.policy.verdicts import Ask, HostApprovalScope


async def ask_about_host(
    question: Ask, call_id: str, run: Run, approvals: Approvals, permissions: Permissions
) -> Decision:
    """Get a decision in `run`, or in the session's current run if that has ended, and act on it.

    Raises NobodyToAsk if no run is under way, or if it ends first.
    """
    assert isinstance(question.scope, HostApprovalScope)
    if not run.is_working:
        run = approvals.latest_run or run
    if not run.is_working:
        raise NobodyToAsk
    request = run.as_asked(question.request)
    flag = f"--allow-host {shlex.quote(run.mask(question.scope.entry))}"
    asking = asyncio.create_task(
        approvals.ask(call_id, Ask(request, question.scope), run.emit, lambda: flag)
    )
    run.side_tasks.add(asking)
    try:
        await asyncio.wait([asking])
    finally:
        if asking.cancel():  # the question is withdrawn
            await asyncio.wait([asking])
        run.side_tasks.discard(asking)
    # A cancel at the prompt is no answer.
    if asking.cancelled() or any(one.stopping for one in (run, *run.ancestors)):
        raise NobodyToAsk
    decision, entry = asking.result(), question.scope.entry
    if decision.allow and (decision.remember or decision.save):
        permissions.hosts.add(entry)
    if decision.allow and decision.save:
        await permissions.save_answer("network.allow", entry, run.emit)
    return decision
