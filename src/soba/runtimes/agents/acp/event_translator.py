"""Translating an ACP agent's updates into Soba's events."""

import asyncio
import re
from collections.abc import Callable

from soba.core import events
from soba.core.errors import ModelError
from soba.core.formatting import one_line
from soba.core.messages import PlanStep, ToolEffect
from soba.core.protocols import ToolResult
from soba.policy.verdicts import Ask, Deny
from soba.runtimes.agents.acp.agent import AcpAgent
from soba.runtimes.agents.acp.calls import EDIT_KINDS, AcpCall, Json
from soba.runtimes.agents.acp.permissions import CallChecker, diff_of
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.paths import display_path

_DESCRIPTION_SECONDS = 10
_MAX_NOTICE_CHARACTERS = 1000
_CODE_BLOCK = re.compile(r"(`{3,})\w*\n(.*)\n\1\n?", re.DOTALL)


class AcpEventTranslator:
    """Reports an agent's text, tool calls and plan to the bridge."""

    def __init__(self, agent: AcpAgent, bridge: AgentBridge, checker: CallChecker) -> None:
        self.open_calls: dict[str, AcpCall] = {}
        self.refusals: dict[str, str] = {}
        """Why Soba refused a call, by the agent's id for it."""
        self._agent = agent
        self._bridge = bridge
        self._checker = checker
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._message_id: object = None
        self._changed = asyncio.Event()
        self._has_warned = False

    async def translate(self, update: Json) -> bool:
        """Report one update, and return whether it ended the last open call.

        Raises ModelError if the agent has done, without asking, what the policy denies.
        """
        match update:
            case {"_meta": {"soba": "receipt"}}:
                pass  # from `soba acp`, which sends it as part of its answer
            case {"sessionUpdate": "notice", "title": str(title)}:
                message = f"{self._agent.name}: {one_line(title, _MAX_NOTICE_CHARACTERS)}"
                is_info = update.get("severity") == "info"
                self._bridge.emit(
                    events.Notice(
                        code="agent", message=message, level="info" if is_info else "warning"
                    )
                )
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                if update.get("messageId") != self._message_id and self._text:
                    self._add_text("\n\n" if text.strip() == text else "")
                self._message_id = update.get("messageId")
                self._add_text(text)
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": str(text)}}:
                self._reasoning.append(text)
                self._bridge.emit(events.ReasoningDelta(text=text))
            case {"sessionUpdate": "plan", "entries": list(entries)}:
                self._bridge.plan([_plan_step(entry) for entry in entries])
            case {"sessionUpdate": "tool_call" | "tool_call_update" as kind} if (
                kind == "tool_call" or update["toolCallId"] in self.open_calls
            ):
                call = self.note_call(update)
                if call.is_over:
                    await self._finish(call)
                    return not self.open_calls
                if call.status == "in_progress":
                    if call.kind == "execute" and call.is_announced and "content" in update:
                        self._report_output(call)
                    self.announce(call)
        return False

    def note_call(self, fields: Json) -> AcpCall:
        """Find or create the call that `fields` describe, and update it."""
        call = self.open_calls.setdefault(fields["toolCallId"], AcpCall(fields["toolCallId"]))
        call.update(fields)
        self._agent.complete(call)
        self._changed.set()
        return call

    async def wait_until(self, condition: Callable[[], object]) -> bool:
        """Wait for the update that makes `condition` true, and return whether it came."""
        try:
            async with asyncio.timeout(_DESCRIPTION_SECONDS):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            return False
        return True

    def is_hidden(self, call: AcpCall) -> bool:
        """Whether a call is reported in another way: by Soba's MCP server, or as a plan."""
        names = [tool.spec.name for tool in self._bridge.tools()]
        return _is_plan(call) or (self._agent.takes_mcp_servers and call.is_of_soba_tool(names))

    def announce(self, call: AcpCall) -> None:
        """Report that a call has begun, unless that has been done."""
        if call.is_announced or self.is_hidden(call):
            return
        call.is_announced = True
        self.flush_message(final=False)
        name, arguments = call.as_claude_code_call(self._bridge.workspace.root)
        if path := arguments.get("file_path") or arguments.get("path"):
            arguments["path"] = display_path(self._bridge.workspace, str(path))
        self._bridge.tool_started(call.soba_id, name, arguments)

    def flush_message(self, *, final: bool) -> None:
        """Report the text since the last call as one message."""
        self._bridge.message("".join(self._text).strip(), "".join(self._reasoning), final=final)
        self._text, self._reasoning = [], []

    def _add_text(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._bridge.emit(events.TextDelta(text=text))

    def _report_output(self, call: AcpCall) -> None:
        """Report what a running command has added. Each update repeats all of its output."""
        output, known = _unfenced(call.text), call.output
        call.output = output
        if output != known:
            self._bridge.keep_output(call.soba_id, output)
            if output.startswith(known):
                self._bridge.emit(
                    events.ToolOutput(call_id=call.soba_id, text=output[len(known) :])
                )

    async def _finish(self, call: AcpCall) -> None:
        del self.open_calls[call.id]
        refusal, failed = self.refusals.pop(call.id, None), call.status == "failed"
        if _is_plan(call) and not failed:
            self._bridge.plan([_plan_step(todo) for todo in call.arguments.get("todos", ())])
        if self.is_hidden(call):
            return
        self.announce(call)
        has_run = not refusal and (not failed or call.exit_code is not None)
        result = ToolResult(refusal or _unfenced(call.text), failed or bool(refusal))
        if has_run:
            diff = diff_of(self._bridge, call) if call.kind in EDIT_KINDS else ""
            result = ToolResult(result.text, failed, self._effect_of(call), diff)
        may_change = call.kind not in ("read", "search", "think", "fetch")
        await self._bridge.tool_finished(call.soba_id, result, may_change=may_change)
        if has_run and not call.is_checked:
            await self._judge_unasked(call)

    def _effect_of(self, call: AcpCall) -> ToolEffect | None:
        """What a call that has run did. A command whose exit code is unknown is no check."""
        workspace = self._bridge.workspace
        paths = tuple(dict.fromkeys(display_path(workspace, path) for path in call.paths))
        if call.kind == "execute" and call.exit_code is not None:
            command = call.command_from(workspace.root) or call.title
            return ToolEffect(command=command, exit_code=call.exit_code)
        if call.kind in EDIT_KINDS:
            return ToolEffect(changed=paths)
        return ToolEffect(read=paths[0]) if call.kind == "read" and paths else None

    async def _judge_unasked(self, call: AcpCall) -> None:
        verdict = await self._checker.verdict_in_hindsight(call)
        done = (
            f"{self._agent.name} did not ask before `{one_line(call.command or call.title, 200)}`"
        )
        fix = "Set it up to ask before every edit and command."
        if isinstance(verdict, Deny):
            message = f"Stopped: {done}, which Soba would have denied. {verdict.reason} {fix}"
            raise ModelError("runtime", message)
        if isinstance(verdict, Ask) and not self._has_warned:
            self._has_warned = True
            message = f"{done}, which Soba would have asked you about. {fix}"
            self._bridge.emit(events.Notice(code="unasked_call", message=message, level="warning"))


def _is_plan(call: AcpCall) -> bool:
    """Whether a call sets opencode's to-do list, for which it sends no `plan` update."""
    return call.kind == "other" and call.name == "todowrite"


def _unfenced(text: str) -> str:
    """Take a result out of the code block in which an agent has put it for display."""
    block = _CODE_BLOCK.fullmatch(text)
    return block[2] if block else text


def _plan_step(entry: Json) -> PlanStep:
    status = entry.get("status")
    return PlanStep(
        str(entry["content"]),
        "done" if status == "completed" else "active" if status == "in_progress" else "pending",
    )
