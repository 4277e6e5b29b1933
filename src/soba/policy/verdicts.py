"""The policy's three answers, and the scopes for which an approval can be remembered."""

import os

from msgspec import Struct

from soba.config.host_entries import parse_entry
from soba.core.approvals import ApprovalRequest


class EditApprovalScope(Struct, frozen=True):
    """An approval of edits to exactly these paths, or with None to any in the workspace."""

    paths: str | None = None

    def __str__(self) -> str:
        return f"edits to {self.paths}" if self.paths else "every edit in the workspace"


class CommandApprovalScope(Struct, frozen=True):
    """An approval of one exact command, under the same conditions."""

    command: str
    sandboxed: bool
    untrusted_programs: tuple[str, ...] = ()
    """Part of the scope, so that an approval from before they were written does not cover them."""

    def __str__(self) -> str:
        text = f"exactly `{self.command}`, {'in' if self.sandboxed else 'outside'} the sandbox"
        if self.untrusted_programs:
            names = ", ".join(map(os.path.basename, self.untrusted_programs))
            text += f", with {names} from a writable folder"
        return text


class JobInputApprovalScope(Struct, frozen=True):
    """An approval of one exact input for one job."""

    job: int
    text: str
    untrusted_programs: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"exactly this input for job {self.job}"


class ToolApprovalScope(Struct, frozen=True):
    """An approval of every call of one tool."""

    tool: str

    def __str__(self) -> str:
        return f"every call of {self.tool}"


class OutsideReadApprovalScope(Struct, frozen=True):
    """An approval of one tool's reads outside the workspace."""

    tool: str

    def __str__(self) -> str:
        return f"every {self.tool} outside the workspace"


class HostApprovalScope(Struct, frozen=True):
    """An approval of the connections that one entry of `network.allow` would cover."""

    entry: str

    def __str__(self) -> str:
        ports = "" if parse_entry(self.entry).port else " on any port"
        return f"connections to {self.entry}{ports}"


class OneCallApprovalScope(Struct, frozen=True):
    """An approval that covers nothing later, as a hook wants each call to be asked about."""

    nonce: bytes

    def __str__(self) -> str:
        return "only this call, as a hook asks each time"


ApprovalScope = (
    EditApprovalScope
    | CommandApprovalScope
    | ToolApprovalScope
    | OutsideReadApprovalScope
    | HostApprovalScope
    | JobInputApprovalScope
    | OneCallApprovalScope
)
"""What a remembered approval covers. `str()` gives the phrase that a person is shown."""


class Allow(Struct, frozen=True):
    """The verdict that an action may go ahead without asking."""


class Ask(Struct, frozen=True):
    """The verdict that an action needs approval, unless one for its scope is remembered."""

    request: ApprovalRequest
    scope: ApprovalScope


class Deny(Struct, frozen=True):
    """The verdict that an action is forbidden, with the reason for the model."""

    reason: str


Verdict = Allow | Ask | Deny
