"""What Claude Code says and does, told as Soba's events."""

import re

from soba.core import events
from soba.core.messages import PlanStep, ToolEffect
from soba.core.protocols import ToolResult
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code import diffs
from soba.runtimes.agents.claude_code.control_protocol import NAME, Json
from soba.runtimes.agents.claude_code.permissions import (
    APP,
    CHANGING,
    EDITS,
    PLAN,
    display_path,
    path_of,
)


class ClaudeEventTranslator:
    def __init__(self, bridge: AgentBridge) -> None:
        self.error: str | None = None
        """The kind of failure that the last message reported, if it was such a report."""
        self._bridge = bridge
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._previewed = False
        self._calls: dict[str, tuple[str, Json]] = {}

    async def tell(self, message: Json) -> None:
        match message:
            case {"type": "stream_event", "event": {"delta": {"text": str(text)}}}:
                self._preview(events.TextDelta(text=text))
            case {"type": "stream_event", "event": {"delta": {"thinking": str(text)}}}:
                self._preview(events.ReasoningDelta(text=text))
            case {"type": "stream_event", "event": {"type": "message_start"}}:
                self.flush(final=False)
                if self._previewed:
                    self._retry("The reply was cut off.")
            case {"type": "assistant", "message": {"content": list(blocks)}}:
                self.error = message.get("error")
                for block in () if self.error else blocks:
                    self._block(block)
            case {"type": "user", "message": {"content": list(blocks)}}:
                outcome = message.get("tool_use_result")
                for block in blocks:
                    if block.get("tool_use_id") in self._calls:
                        await self._finish(block, outcome if isinstance(outcome, dict) else {})
            case {"type": "system", "subtype": "api_retry"}:
                cause = f"HTTP {status}" if (status := message.get("error_status")) else "no reply"
                count = f"{message.get('attempt')} of {message.get('max_retries')}"
                self._retry(f"{NAME}'s request failed ({cause}). Retry {count}.")
            case {"type": "system", "subtype": "compact_boundary"}:
                self._bridge.compacted(NAME)

    def flush(self, *, final: bool) -> None:
        """Blocks come one at a time, and only what follows shows if they were the answer."""
        if self._text:
            self._bridge.message("".join(self._text), "\n\n".join(self._reasoning), final=final)
        if self._text or self._reasoning:
            self._text, self._reasoning, self._previewed = [], [], False

    def _preview(self, event: events.Event) -> None:
        self._previewed = True
        self._bridge.emit(event)

    def _retry(self, message: str) -> None:
        self._text, self._reasoning, self._previewed = [], [], False
        self._bridge.emit(events.RetryNotice(message=message))

    def _block(self, block: Json) -> None:
        match block:
            case {"type": "text", "text": str(text)}:
                self._text.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                self._reasoning.append(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                self.flush(final=False)
                self._calls[call_id] = name, given
                if not name.startswith(APP) and (path := path_of(given)):
                    given = given | {"path": display_path(self._bridge.workspace, path)}
                if name != PLAN:
                    self._bridge.tool_started(call_id, name.removeprefix(APP), given)

    async def _finish(self, block: Json, outcome: Json) -> None:
        name, given = self._calls.pop(call_id := block["tool_use_id"])
        text, failed = block.get("content") or "", bool(block.get("is_error"))
        if not isinstance(text, str):
            text = "\n".join(part.get("text", f"[{part.get('type')}]") for part in text)
        if name == PLAN:
            if not failed:
                self._bridge.plan([_step(todo) for todo in outcome.get("newTodos", ())])
            return
        effect, diff = None, ""
        if name == "Bash":
            effect = _ran(given, text, outcome, failed)
        elif name == "Read" and not failed:
            effect = ToolEffect(read=display_path(self._bridge.workspace, path_of(given)))
        elif name in EDITS and not failed:
            path = display_path(self._bridge.workspace, path_of(given))
            effect, diff = ToolEffect(changed=(path,)), diffs.made(path, outcome)
        may_change = name in CHANGING or name.startswith(APP)
        result = ToolResult(text, failed, effect, diff)
        await self._bridge.tool_finished(call_id, result, may_change=may_change)


def _ran(given: Json, text: str, outcome: Json, failed: bool) -> ToolEffect | None:
    """None if the command never started. The exit code is only in the words of the result."""
    if failed:
        if not (code := re.match(r"Exit code (\d+)(\nCommand timed out)?", text)):
            return None
        return ToolEffect(command=given["command"], exit_code=None if code[2] else int(code[1]))
    if outcome.get("interrupted") or outcome.get("backgroundTaskId"):
        return ToolEffect(command=given["command"])
    # It calls 1 a success for `grep`, `diff` and `test`, and says what it means instead.
    return ToolEffect(
        command=given["command"], exit_code=int("returnCodeInterpretation" in outcome)
    )


def _step(todo: Json) -> PlanStep:
    status = todo.get("status")
    return PlanStep(
        todo["content"],
        "done" if status == "completed" else "active" if status == "in_progress" else "pending",
    )
