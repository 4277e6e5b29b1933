"""Translating Claude Code's messages and tool calls into Soba's events."""

import re

import msgspec

from soba.core import events
from soba.core.errors import ToolError, ToolRefused
from soba.core.formatting import one_line
from soba.core.messages import PlanStep, ToolEffect
from soba.core.protocols import ToolResult
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code import edit_diffs, result_details, structured_output
from soba.runtimes.agents.claude_code.control_protocol import DISPLAY_NAME, Json
from soba.runtimes.agents.claude_code.native_tools import (
    APP_TOOL_PREFIX,
    EDIT_TOOLS,
    MUTATING_TOOLS,
    PLAN_TOOL,
    path_argument,
)
from soba.runtimes.agents.paths import display_path

_MAX_MODEL_CHARACTERS = 300
# What Claude Code adds to the output of a command that it killed on its way out.
_SHUTDOWN_NOTES = re.compile(r"\AExit code (?:137|143)\b\n?|\n*This command was cut off: .*\Z")


class ClaudeEventTranslator:
    """Reports Claude Code's text, tool calls, retries and compactions to the bridge."""

    def __init__(self, bridge: AgentBridge) -> None:
        self.error_kind: str | None = None
        """The kind of failure that the last message reported, if it was such a report."""
        self.output: str | None = None
        """The JSON that the latest reply gave to Claude Code's tool for typed output, if any."""
        self._bridge = bridge
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._streamed = False
        self._open_calls: dict[str, tuple[str, Json]] = {}
        self._is_read_only = not bridge.permissions.chosen_level.can_write

    async def translate(self, message: Json) -> None:
        """Report one message from Claude Code, ignoring the types that have no event."""
        match message:
            case {"type": "stream_event", "event": {"delta": {"text": str(text)}}}:
                self._emit_delta(events.TextDelta(text=text))
            case {"type": "stream_event", "event": {"delta": {"thinking": str(text)}}}:
                self._emit_delta(events.ReasoningDelta(text=text))
            case {"type": "stream_event", "event": {"type": "message_start"}}:
                self._report_model(message["event"].get("message") or {})
                self.flush_message(final=False)
                self.output = None
                if self._streamed:
                    self._report_retry("The reply was cut off.")
            case {"type": "assistant", "message": {"content": list(blocks)}}:
                self.error_kind = message.get("error")
                self._report_model(message["message"])
                for block in () if self.error_kind else blocks:
                    self._handle_block(block)
            case {"type": "user", "message": {"content": list(blocks)}}:
                tool_use_result = message.get("tool_use_result")
                for block in blocks:
                    if block.get("tool_use_id") in self._open_calls:
                        await self._finish_call(
                            block, tool_use_result if isinstance(tool_use_result, dict) else {}
                        )
            case {"type": "system", "subtype": "api_retry"}:
                cause = f"HTTP {status}" if (status := message.get("error_status")) else "no reply"
                count = f"{message.get('attempt')} of {message.get('max_retries')}"
                self._report_retry(f"{DISPLAY_NAME}'s request failed ({cause}). Retry {count}.")
            case {"type": "system", "subtype": "compact_boundary"}:
                self._bridge.compacted(DISPLAY_NAME)

    def flush_message(self, *, final: bool) -> None:
        """Report the buffered blocks as one message.

        Blocks arrive one at a time, and only what follows them shows if they were the answer.
        """
        if self.output and final:
            self.flush_message(final=False)
            self._text, self.output = [self.output], None
        if self._text:
            self._bridge.message("".join(self._text), "\n\n".join(self._reasoning), final=final)
        if self._text or self._reasoning:
            self._text, self._reasoning, self._streamed = [], [], False

    def keep_interrupted_output(self, block: Json) -> None:
        """Keep a command's output from a result that came after the run was stopped."""
        match block:
            case {"tool_use_id": str(call_id), "content": str(text)} if call_id in self._open_calls:
                self._bridge.keep_output(call_id, _SHUTDOWN_NOTES.sub("", text))

    def _report_model(self, reply: Json) -> None:
        # Claude Code gives this name to the messages that it writes itself, such as errors.
        if isinstance(model := reply.get("model"), str) and model not in ("", "<synthetic>"):
            self._bridge.answered_by(one_line(model, _MAX_MODEL_CHARACTERS))

    def _emit_delta(self, event: events.Event) -> None:
        self._streamed = True
        self._bridge.emit(event)

    def _report_retry(self, message: str) -> None:
        self._text, self._reasoning, self._streamed = [], [], False
        self._bridge.emit(events.RetryNotice(message=message))

    def _handle_block(self, block: Json) -> None:
        match block:
            case {"type": "text", "text": str(text)}:
                self._text.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                self._reasoning.append(text)
            case {"type": "tool_use", "name": structured_output.TOOL} if self._bridge.output_schema:
                self.output = msgspec.json.encode(block.get("input")).decode()
            case {
                "type": "tool_use",
                "id": str(call_id),
                "name": str(name),
                "input": dict(arguments),
            }:
                self.flush_message(final=False)
                self._open_calls[call_id] = name, arguments
                if not name.startswith(APP_TOOL_PREFIX) and (path := path_argument(arguments)):
                    arguments = arguments | {"path": display_path(self._bridge.workspace, path)}
                if name != PLAN_TOOL:
                    self._bridge.tool_started(
                        call_id, name.removeprefix(APP_TOOL_PREFIX), arguments
                    )

    async def _finish_call(self, block: Json, tool_use_result: Json) -> None:
        name, arguments = self._open_calls.pop(call_id := block["tool_use_id"])
        arguments = self._bridge.rewritten_arguments(call_id) or arguments
        text, failed = block.get("content") or "", bool(block.get("is_error"))
        if not isinstance(text, str):
            text = "\n".join(part.get("text", f"[{part.get('type')}]") for part in text)
        if name == PLAN_TOOL:
            if not failed:
                self._bridge.plan(
                    [_plan_step(todo) for todo in tool_use_result.get("newTodos", ())]
                )
            return
        if failed and not name.startswith(APP_TOOL_PREFIX):
            self._report_own_refusal(call_id, name, path_argument(arguments))
        effect, diff = None, ""
        if name == "Bash":
            effect = _command_effect(arguments, text, tool_use_result, failed)
        elif name == "Read" and not failed:
            effect = ToolEffect(read=display_path(self._bridge.workspace, path_argument(arguments)))
        elif name in EDIT_TOOLS and not failed:
            path = display_path(self._bridge.workspace, path_argument(arguments))
            effect, diff = (
                ToolEffect(changed=(path,)),
                edit_diffs.applied_diff(path, tool_use_result),
            )
        may_change = name in MUTATING_TOOLS or name.startswith(APP_TOOL_PREFIX)
        result = ToolResult(
            text,
            failed,
            effect,
            diff,
            extent=None if failed else result_details.extent(name, arguments, tool_use_result),
            saved_output=result_details.saved_output(name, tool_use_result),
        )
        await self._bridge.tool_finished(call_id, result, may_change=may_change)

    def _report_own_refusal(self, call_id: str, name: str, path: str) -> None:
        """Report a failed call as refused if Claude Code had Soba's rule for it, and did not ask.

        It gets no tool that changes files in read-only mode, and has rules for the private files.
        """
        workspace = self._bridge.workspace
        if name in MUTATING_TOOLS and self._is_read_only:
            self._bridge.call_stopped(call_id, ToolRefused(f"{name} is not offered."))
        elif path and workspace.private_files:
            try:
                workspace.refuse_private(workspace.locate(path), path)
            except ToolError as error:
                self._bridge.call_stopped(call_id, error)


def _command_effect(
    arguments: Json, text: str, tool_use_result: Json, failed: bool
) -> ToolEffect | None:
    """Describe a Bash call and its exit code, or return None if the command never started.

    The exit code has to be parsed from the result's text.
    """
    if failed:
        if not (code := re.match(r"Exit code (\d+)(\nCommand timed out)?", text)):
            return None
        return ToolEffect(command=arguments["command"], exit_code=None if code[2] else int(code[1]))
    if tool_use_result.get("interrupted") or tool_use_result.get("backgroundTaskId"):
        background = bool(tool_use_result.get("backgroundTaskId"))
        return ToolEffect(command=arguments["command"], background=background)
    # Claude Code treats exit code 1 of `grep`, `diff` and `test` as success, and explains it.
    return ToolEffect(
        command=arguments["command"], exit_code=int("returnCodeInterpretation" in tool_use_result)
    )


def _plan_step(todo: Json) -> PlanStep:
    status = todo.get("status")
    return PlanStep(
        todo["content"],
        "done" if status == "completed" else "active" if status == "in_progress" else "pending",
    )
