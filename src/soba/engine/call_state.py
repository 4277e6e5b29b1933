"""The state of one tool call on its way through the pipeline."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from soba.core.actions import Action, McpCallAction, UnsandboxedToolAction
from soba.core.messages import ToolCall
from soba.core.protocols import ToolResult
from soba.core.result_extent import SavedOutput
from soba.policy.verdicts import Allow, Verdict

if TYPE_CHECKING:
    from soba.engine.user_hooks import HookAnswer, HookedCall
    from soba.policy.permissions import Permissions


class CallState(Struct):
    """What the pipeline knows of one call between its stages."""

    call: ToolCall | None = None
    """Set once the call has been announced."""
    arguments: dict[str, Any] = {}
    passed_before_hooks: dict[str, Any] | None = None
    """The arguments with which it has passed them, which a hook may have rewritten."""
    hooked: "HookedCall | None" = None
    """The call as the user's hooks are to see it afterwards, until they have."""
    hook_answer: "HookAnswer | None" = None
    approved_for_hook: bool = False
    """Whether the user has approved the whole call, at a hook's request."""
    blocked: bool = False
    """A hook, the policy or the user stopped it, so the after-hooks do not see it."""
    denied: bool = False
    """It was refused. A call that was skipped, or cancelled at its question, is only `blocked`."""
    may_have_acted: bool = False
    changes_files: list[Action] = []
    """Its allowed actions that may change the workspace. The first took a snapshot."""
    executed: ToolResult | None = None
    """Its result, if the pipeline executed it."""
    unmeasured: ToolResult | None = None
    """Its result, from when the after-hooks are done until its changes have been found."""
    command: str | None = None
    """The shell command that it has been allowed to run."""
    output: str = ""
    """What it has printed so far, for the case that it never finishes."""
    saved_output: SavedOutput | None = None
    user_message: str = ""

    def with_hook_answer(
        self, verdict: Verdict, action: Action, permissions: "Permissions"
    ) -> Verdict:
        """The verdict on an action that is not denied, given what the user's hooks have said."""
        if not (answer := self.hook_answer):
            return verdict
        from soba.policy.hook_verdicts import hook_may_allow, hook_question

        if answer.question:
            return hook_question(answer.question, action, verdict)
        # The policy's question about these is the very one that the user has just answered.
        if self.approved_for_hook and isinstance(action, McpCallAction | UnsandboxedToolAction):
            return Allow()
        return Allow() if answer.allows and hook_may_allow(action, permissions) else verdict
