"""Reading what one hook has answered, from its exit code and output or from its return value."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from soba.core.text import head_and_tail, strip_control_characters
from soba.engine.user_hooks import HookEvent

MAX_TEXT_BYTES = 10_000
_BLOCKING_EXIT_CODE = 2
_NO_REASON = "It gave no reason."
_PLAIN_OUTPUT_IS_CONTEXT = ("SessionStart", "UserPromptSubmit")


class HookReply(Struct, frozen=True, kw_only=True):
    """One hook's answer. Its texts are bounded, and hold no control characters."""

    failure: str = ""
    """How the hook failed, as a phrase that follows its name."""
    block: str = ""
    stop: str = ""
    ask: str = ""
    allows: bool = False
    context: str = ""
    system_message: str = ""
    updated_input: dict[str, Any] | None = None
    updated_output: Any = None


class _EventFields(Struct, rename="camel"):
    permission_decision: Literal["allow", "deny", "ask", ""] | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None
    additional_context: str | None = None
    updated_tool_output: Any = None
    updated_mcp_tool_output: Any = field(default=None, name="updatedMCPToolOutput")


class _Answer(Struct, rename="camel"):
    should_continue: bool | None = field(default=None, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    # Scripts write "allow" and "deny" here too, by mistake. Of those, only "deny" counts.
    decision: Literal["approve", "block", "allow", "deny", ""] | None = None
    reason: str | None = None
    hook_specific_output: _EventFields | None = None


def read_exit(event: HookEvent, code: int, stdout: bytes, stderr: bytes) -> HookReply:
    """Read the answer of a command that has ended with `code`."""
    text, errors = (data.decode("utf-8-sig", errors="replace").strip() for data in (stdout, stderr))
    reply = _read_output(event, text)
    if code == _BLOCKING_EXIT_CODE:
        return HookReply(
            block=reply.block or _clean(errors) or _NO_REASON,
            stop=reply.stop,
            system_message=reply.system_message,
        )
    if code == 0 or reply.block or reply.stop:
        return reply
    how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    return HookReply(failure=f"{how}: {_clean(errors, 2000)}" if errors else how)


def read_answer(event: HookEvent, value: object) -> HookReply:
    """Read an answer in Claude Code's JSON format. None is no opinion."""
    try:
        answer = msgspec.convert(value, _Answer | None) or _Answer()
        msgspec.json.encode(value)
    except (msgspec.ValidationError, TypeError, ValueError, RecursionError) as error:
        return HookReply(failure=f"gave an answer that is not valid: {_clean(str(error), 400)}")
    fields = answer.hook_specific_output or _EventFields()
    permission = fields.permission_decision if event == "PreToolUse" else None
    reason = _clean(fields.permission_decision_reason or answer.reason or "") or _NO_REASON
    blocks = permission == "deny" or answer.decision in ("block", "deny")
    output = fields.updated_tool_output
    return HookReply(
        block=reason if blocks else "",
        stop=(_clean(answer.stop_reason) or _NO_REASON) if answer.should_continue is False else "",
        ask=reason if permission == "ask" else "",
        allows=permission == "allow" or answer.decision == "approve",
        context=_clean(fields.additional_context),
        system_message=_clean(answer.system_message),
        updated_input=fields.updated_input,
        updated_output=fields.updated_mcp_tool_output if output is None else output,
    )


def _read_output(event: HookEvent, text: str) -> HookReply:
    is_context = event in _PLAIN_OUTPUT_IS_CONTEXT
    if text.startswith("{"):
        try:
            return read_answer(event, msgspec.json.decode(text))
        except (msgspec.DecodeError, RecursionError) as error:
            if not is_context:  # it may have been meant to block
                return HookReply(failure=f"gave an answer that is not valid: {error}")
    return HookReply(context=_clean(text) if is_context else "")


def _clean(text: str | None, max_bytes: int = MAX_TEXT_BYTES) -> str:
    return head_and_tail(strip_control_characters(text or "").strip(), max_bytes)
