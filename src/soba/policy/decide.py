"""The decision on one action, for every runtime. It changes nothing and asks nobody."""

import msgspec

from soba.config.settings import Mode
from soba.core.actions import (
    Action,
    FileEditAction,
    JobInputAction,
    McpCallAction,
    NetworkAction,
    OutsideReadAction,
    ShellCommandAction,
    UnsandboxedToolAction,
)
from soba.core.approvals import ApprovalRequest
from soba.core.errors import NO_OTHER_WAY
from soba.core.text import replace_surrogates
from soba.policy.command_rules import CommandRules
from soba.policy.hosts import decide_connection
from soba.policy.modes import PermissionLevel, ReadOnlyPurpose, level_for
from soba.policy.read_only_commands import is_read_only
from soba.policy.verdicts import (
    Allow,
    Ask,
    CommandApprovalScope,
    Deny,
    EditApprovalScope,
    OutsideReadApprovalScope,
    ToolApprovalScope,
    Verdict,
)
from soba.sandbox.workspace import hidden_path_message

READ_ONLY_FILES = "Files cannot be changed in read-only mode."
_MAX_PROGRAMS_SHOWN = 5


def decide(
    action: Action, mode: Mode, rules: CommandRules, read_only_for: ReadOnlyPurpose | None = None
) -> Verdict:
    """Whether `action` is allowed, needs approval or is denied.

    With `read_only_for` nothing may be changed or reach the network. Only a review may not even
    read the web.
    """
    if read_only_for in ("plan", "explore") and _reads_the_web(action):
        read_only_for = None
    level = level_for(mode, read_only_for)
    match action:
        case FileEditAction():
            return _decide_edit(action, level)
        case OutsideReadAction() if level.restricted:
            return _decide_outside_read(action, level, rules)
        case ShellCommandAction():
            return _decide_command(action, level, rules)
        case NetworkAction():
            return decide_connection(action, level, confined=rules.sandbox_only)
        case JobInputAction(untrusted_programs=programs):
            from soba.policy.job_input import decide_job_input

            warning = _untrusted_programs_warning(programs) if programs else ""
            return decide_job_input(action, level, rules, warning)
        case McpCallAction() if not level.can_write:
            return Deny(
                level.explain(f"{action.tool} may change things, and the mode is read-only.")
            )
        case McpCallAction() if level.asks_first:
            reason = "An MCP tool that may change things asks first in ask mode."
            return _ask_about_tool(action, reason)
        case UnsandboxedToolAction() if level.restricted:
            target = "the network" if action.network else "beyond the workspace"
            return _ask_about_tool(action, f"{action.tool} reaches {target}.")
    return Allow()


def _reads_the_web(action: Action) -> bool:
    """Whether a tool wants to get a page or to search. A command could send anything."""
    if isinstance(action, NetworkAction):
        return action.tool == "web_fetch" and not action.command
    return isinstance(action, UnsandboxedToolAction) and action.network


def _decide_edit(action: FileEditAction, level: PermissionLevel) -> Verdict:
    if not level.can_write:
        return Deny(level.explain(READ_ONLY_FILES))
    if level.asks_first:
        reason, scope = "Edits ask first in ask mode.", EditApprovalScope()
    elif action.protection and level.restricted:
        reason, scope = action.protection, EditApprovalScope(action.paths)
    else:
        return Allow()
    request = ApprovalRequest(
        tool=action.tool,
        kind="edit",
        subject=action.paths,
        reason=reason,
        diff=action.diff,
        scope=str(scope),
    )
    return Ask(request, scope)


def _decide_outside_read(
    action: OutsideReadAction, level: PermissionLevel, rules: CommandRules
) -> Verdict:
    """Give a read the verdict that `cat` of the same path would get in the sandbox."""
    if rules.sandbox_only or not action.has_shell:
        return Deny(
            f"{action.path} is outside the workspace. The user can add a folder with --add-dir."
        )
    if action.hidden:
        return Deny(hidden_path_message(action.path))
    if level.asks_first:
        reason = "Reading outside the workspace asks first in ask mode."
    elif not action.has_sandbox:
        reason = "Reading outside the workspace asks first when there is no sandbox."
    else:
        return Allow()
    scope = OutsideReadApprovalScope(action.tool)
    subject = msgspec.json.encode({"path": replace_surrogates(action.target)}).decode()
    request = ApprovalRequest(
        tool=action.tool, kind="tool", subject=subject, reason=reason, scope=str(scope)
    )
    return Ask(request, scope)


def _decide_command(
    action: ShellCommandAction, level: PermissionLevel, rules: CommandRules
) -> Verdict:
    if action.escalation and not level.can_write:
        return Deny(level.explain("In read-only mode a command cannot leave the sandbox."))
    if action.no_sandbox_reason and rules.sandbox_only:
        return Deny("Here a command can run only inside the sandbox, and nobody can allow more.")
    # Asking would not do: the user may have said "always" before the plan or the review began.
    if action.no_sandbox_reason and level.cause and not is_read_only(action.command):
        reason = "There is no sandbox, so only commands such as cat, grep and git log can run."
        return Deny(level.explain(reason))
    if not level.restricted and not rules.has_deny_rules:
        return Allow()

    review = rules.review(action.command)
    if review.denied_by:
        return Deny(f"The user's denyCommands forbids `{review.denied_by}`. {NO_OTHER_WAY}")
    reasons, prefix = list(review.doubts), ""
    if level.restricted:
        if level.can_write:
            reasons += review.risks
        if action.untrusted_programs:
            reasons.append(_untrusted_programs_warning(action.untrusted_programs))
        if review.allowed and level.can_write and not reasons:
            return Allow()
        if action.no_sandbox_reason:
            reasons.append(action.no_sandbox_reason)
        elif level.asks_first:
            # A prefix answers only this reason, and only here, where the command has a sandbox.
            if not reasons and (review.allowed or review.allowed_in_sandbox):
                return Allow()
            if not reasons and not rules.sandbox_only:
                prefix = review.prefix
            reasons.append("Commands ask first in ask mode.")
    if not reasons:
        return Allow()

    sandboxed = level.restricted and not action.no_sandbox_reason
    scope = CommandApprovalScope(action.command, sandboxed, action.untrusted_programs)
    request = ApprovalRequest(
        tool=action.tool,
        kind="command",
        subject=action.command,
        reason=" ".join(reasons),
        scope=str(scope),
        prefix=prefix,
        can_save=bool(prefix),
    )
    return Ask(request, scope)


def _untrusted_programs_warning(programs: tuple[str, ...]) -> str:
    shown = ", ".join(programs[:_MAX_PROGRAMS_SHOWN])
    if len(programs) > _MAX_PROGRAMS_SHOWN:
        shown += f" and {len(programs) - _MAX_PROGRAMS_SHOWN} more"
    return f"Through PATH it may run {shown}, which the model could have written."


def _ask_about_tool(action: McpCallAction | UnsandboxedToolAction, reason: str) -> Ask:
    scope = ToolApprovalScope(action.tool)
    request = ApprovalRequest(
        tool=action.tool, kind="tool", subject=action.arguments, reason=reason, scope=str(scope)
    )
    return Ask(request, scope)
