"""What a hook's "allow" and "ask" do to the policy's verdict. Neither changes a denial."""

import os

from msgspec.structs import replace

from soba.core.actions import Action, FileEditAction, JobInputAction, ShellCommandAction
from soba.core.approvals import ApprovalRequest
from soba.policy.permissions import Permissions
from soba.policy.verdicts import Allow, Ask, OneCallApprovalScope, Verdict


def hook_may_allow(action: Action, permissions: Permissions) -> bool:
    """Whether a hook can answer the question about `action`.

    That is so only if `auto` mode would ask nothing, and the action stays in the sandbox and the
    workspace. An MCP server's work and a read outside do not, though `auto` allows them.
    """
    is_confined = isinstance(action, FileEditAction | ShellCommandAction | JobInputAction)
    if not (is_confined and permissions.level.asks_first):
        return False
    return isinstance(permissions.decide(action, "auto"), Allow)


def hook_question(request: ApprovalRequest, action: Action | None, verdict: Verdict | None) -> Ask:
    """The question that a hook has asked for, together with any that the policy has.

    No remembered approval covers it, and its answer covers no other call.
    """
    if isinstance(verdict, Ask):
        request = replace(verdict.request, reason=f"{request.reason} {verdict.request.reason}")
    elif isinstance(action, FileEditAction):
        request = replace(request, kind="edit", subject=action.paths, diff=action.diff)
    scope = OneCallApprovalScope(os.urandom(8))
    return Ask(replace(request, scope=str(scope), prefix="", can_save=False), scope)
