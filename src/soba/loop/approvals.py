"""Putting a session's questions to its approver, one at a time."""

import asyncio

from soba.core.approvals import ApprovalRequest, Decision
from soba.core.events import ApprovalRequested, ApprovalResolved, Emit
from soba.core.protocols import Approver


async def _nobody(request: ApprovalRequest) -> Decision:
    reason = f"It needs approval, and nobody is there to ask. {request.reason}"
    return Decision(False, reason=f"{reason} Do without it, or say so.")


class Approvals:
    def __init__(self, approver: Approver | None) -> None:
        self._approver = approver
        self._remembered: set[tuple[str, str]] = set()
        self._turn = asyncio.Lock()

    async def ask(self, call_id: str, emit: Emit, request: ApprovalRequest) -> Decision:
        async with self._turn:
            if (request.kind, request.scope) in self._remembered:
                return Decision(True)
            emit(ApprovalRequested(call_id=call_id, request=request))
            decision = Decision(False, reason="The run ended first.")
            try:
                decision = await (self._approver or _nobody)(request)
            except Exception as error:
                decision = Decision(False, reason=f"The approver failed: {error!r}.")
            finally:
                emit(
                    ApprovalResolved(
                        call_id=call_id, allowed=decision.allow, reason=decision.reason
                    )
                )
            if decision.allow and decision.remember:
                self._remembered.add((request.kind, request.scope))
            return decision
