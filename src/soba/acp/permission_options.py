"""The answers that an editor offers to a permission request."""

from acp import schema

from soba.core.approvals import ApprovalRequest, Decision

_SCOPES = {
    "edit": "every edit",
    "command": "this exact command",
    "tool": "this tool",
}
_DECISIONS = {
    "once": Decision(True),
    "always": Decision(True, remember=True),
    "prefix": Decision(True, prefix=True),
    "save": Decision(True, save=True),
}


def permission_options(request: ApprovalRequest) -> list[schema.PermissionOption]:
    """List the answers to `request`.

    The narrowest comes first, as an editor's shortcut takes the first option of a kind.
    """
    scope = request.scope if request.host else _SCOPES[request.kind]
    lasting = {"always": f"Allow {scope} in this session"}
    if request.prefix:
        lasting["prefix"] = f"Allow `{request.prefix} …` in the sandbox in this session"
    if request.can_save and request.prefix:
        lasting["save"] = f"Always allow `{request.prefix} …` in this workspace's sandbox"
    elif request.can_save:
        lasting["save"] = f"Always allow {scope}, in later sessions too"
    return [
        schema.PermissionOption(option_id="once", name="Allow", kind="allow_once"),
        *(
            schema.PermissionOption(option_id=option_id, name=name, kind="allow_always")
            for option_id, name in lasting.items()
        ),
        schema.PermissionOption(option_id="reject", name="Reject", kind="reject_once"),
    ]


def decision_for(option_id: str, options: list[schema.PermissionOption]) -> Decision:
    """The decision that a selected option stands for. One that was not offered refuses."""
    offered = any(option.option_id == option_id for option in options)
    return _DECISIONS[option_id] if offered and option_id in _DECISIONS else Decision(False)
