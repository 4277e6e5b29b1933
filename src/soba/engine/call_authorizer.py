"""The stages of the tool pipeline that decide whether an action may happen."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.core.actions import (
    Action,
    FileEditAction,
    NetworkAction,
    OutsideReadAction,
    ShellCommandAction,
)
from soba.core.approvals import Decision, explain_decision
from soba.core.errors import ActionDenied, ToolError
from soba.core.protocols import (
    Toolset,
)
from soba.engine.approvals import Approvals
from soba.engine.call_state import CallState
from soba.engine.conversation import NOT_STARTED
from soba.engine.run import Run
from soba.policy.verdicts import Ask, Deny

if TYPE_CHECKING:
    from soba.policy.permissions import Permissions
    from soba.snapshots.tracker import ChangeTracker


class CallAuthorizer:
    """Takes a call's actions through the policy, the user's approval and a snapshot."""

    def __init__(
        self,
        run: Run,
        approvals: Approvals,
        permissions: "Permissions | None",
        tracker: "ChangeTracker | None",
        tools: Toolset,
        before_step: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self._before_step = before_step
        self._run = run
        self._approvals = approvals
        self._permissions = permissions
        self._tracker = tracker
        self._tools = tools

    async def authorize(self, call_id: str, state: CallState, action: Action) -> None:
        """Apply the policy, ask if it says so, and take a snapshot. Raises ActionDenied."""
        if not (permissions := self._permissions):
            raise ActionDenied("This run has no workspace.")
        if isinstance(action, NetworkAction):
            await self._authorize_connection(call_id, state, action, permissions)
            if self._before_step:
                await self._before_step()
            return
        if isinstance(action, OutsideReadAction):
            action = replace(action, has_shell=any(t.spec.name == "bash" for t in self._tools()))
        level, verdict = permissions.level, permissions.decide(action)
        may_change = self._tracker and permissions.may_change_files(action)
        state.blocked, state.command = True, None
        if isinstance(verdict, Deny):
            raise ActionDenied(verdict.reason)
        question = state.with_hook_answer(verdict, action, permissions)
        if isinstance(question, Ask):
            # No mode answers a hook's question.
            by_hook = question is not verdict
            find_flag = str if by_hook else partial(permissions.flag_that_allows, action)
            decision = await self.ask(call_id, state, question, find_flag)
            if isinstance(verdict, Ask):
                await permissions.record_approval(verdict, decision, self._run.emit)
            if state.hook_answer:
                state.hook_answer.question = None
        await self.wait_for_step(state)
        state.blocked = False
        # The snapshot follows the question, as the user is likeliest to edit while one waits.
        if self._tracker and may_change:
            targets = action.targets if isinstance(action, FileEditAction) else ()
            command = action.command if isinstance(action, ShellCommandAction) else ""
            await self._tracker.before_step(targets, command)
            state.changes_files.append(action)
            await self.wait_for_step(state)
        # A snapshot can take seconds. What the old mode allowed unasked, the new one may not.
        if permissions.level != level and not isinstance(question, Ask):
            await self.authorize(call_id, state, action)
        if isinstance(action, ShellCommandAction):
            state.command = action.command

    async def wait_for_step(self, state: CallState) -> None:
        """Hold a call until the run may take a step. If the run ends first, it has not begun."""
        if self._before_step:
            acted, state.may_have_acted = state.may_have_acted, False
            await self._before_step()
            state.may_have_acted = acted

    async def ask(
        self, call_id: str, state: CallState, question: Ask, find_flag: Callable[[], str] = str
    ) -> Decision:
        """Put a question to the user, with secrets masked. Raises ToolError unless they allow."""
        request = self._run.as_asked(question.request)
        acted, state.may_have_acted = state.may_have_acted, False
        decision = await self._approvals.ask(
            call_id, Ask(request, question.scope), self._run.emit, find_flag
        )
        if not decision.allow:
            state.user_message = decision.user_message
        # A cancel at the prompt is no answer. It reaches a child run only a moment later.
        if any(run.stopping for run in (self._run, *self._run.ancestors)):
            raise ToolError(NOT_STARTED)
        if not decision.allow:
            raise ActionDenied(explain_decision(decision))
        state.may_have_acted = acted
        return decision

    async def _authorize_connection(
        self, call_id: str, state: CallState, action: NetworkAction, permissions: "Permissions"
    ) -> None:
        """Authorize a connection. Refusing one does not block its call, which is under way."""
        from soba.engine.host_questions import ask_about_host

        verdict = permissions.decide(action)
        if isinstance(verdict, Deny):
            raise ActionDenied(verdict.reason)
        if isinstance(verdict, Ask):
            decision = await ask_about_host(
                verdict, call_id, self._run, self._approvals, permissions
            )
            if not decision.allow:
                if decision.user_message:
                    state.user_message = decision.user_message
                raise ActionDenied(explain_decision(decision))
