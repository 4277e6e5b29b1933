"""Putting a session's questions to its approver, one at a time."""

import asyncio

from msgspec.structs import replace

from soba.core.approvals import USER_SAID, ApprovalRequest, Decision
from soba.core.events import ApprovalRequested, ApprovalResolved, Emit
from soba.core.messages import ToolEffect
from soba.core.protocols import Approver
from soba.core.secrets import Secrets


async def _nobody(request: ApprovalRequest) -> Decision:
    reason = f"It needs approval, and nobody is there to ask. {request.reason}"
    return Decision(False, reason=f"{reason} Do without it, or say so.")


class Approvals:
    def __init__(self, approver: Approver | None) -> None:
        self._approver = approver
        self._remembered: set[tuple[str, str]] = set()
        self._turn = asyncio.Lock()
        self._said: dict[str, str] = {}

    def with_words(
        self, call_id: str, effect: ToolEffect | None, secrets: Secrets
    ) -> ToolEffect | None:
        """A finished call's effect, with what the user said in refusing it."""
        if said := self._said.pop(call_id, None):
            return replace(effect or ToolEffect(), said=secrets.scrub(said))
        return effect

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
            elif not decision.allow and decision.reason.startswith(USER_SAID):
                self._said[call_id] = decision.reason.removeprefix(USER_SAID)
            return decision
