"""Translating Codex's items into Soba's messages and tool calls."""

import asyncio
import re
import shlex
import time

from soba.core import events
from soba.core.errors import ToolError
from soba.core.messages import PlanStep, ToolEffect
from soba.core.protocols import ToolResult
from soba.models.listing import get_path
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.rpc import Json
from soba.runtimes.agents.codex.tool_names import from_codex_name

_MAX_STREAMED_CHARACTERS = 64_000
_MAX_KEPT_CHARACTERS = 12_000
_LATE_RESULT_SECONDS = 2
_OUTPUT_DROPPED = "[Older output was dropped.]\n"
_SYSTEM_SHELL = re.compile(r"(/usr|/usr/local|/opt/homebrew)?/bin/(ba|z|da)?sh")


def unwrap_shell_command(command: str) -> str:
    """Extract the script that the model wrote from `/bin/bash -lc '…'`.

    A command for any other shell is returned whole, so that the shell stays visible.
    """
    try:
        shell, flag, script = shlex.split(command)
    except ValueError:
        return command
    return script if _SYSTEM_SHELL.fullmatch(shell) and flag in ("-c", "-lc") else command


class CodexEventTranslator:
    """Reports Codex's messages, tool calls and plans to the bridge.

    A message is held back until what follows it shows whether it was the final answer.
    """

    def __init__(self, bridge: AgentBridge) -> None:
        self.open_calls: dict[str, Json] = {}
        """The item of each announced, unfinished call. It is {} until Codex reports the call."""
        self.awaiting_item: dict[str, str] = {}
        """By call, the commands that have passed the hook and have no item yet."""
        self.result_overrides: dict[str, ToolResult] = {}
        """By call, results to report in place of Codex's: an app tool's, or a denial's reason."""
        self._bridge = bridge
        self._pending_message: Json | None = None
        self._reasoning = ""
        self._finishing = asyncio.Lock()
        self._streamed_characters: dict[str, int] = {}
        self._output: dict[str, str] = {}
        """By call, the end of what a running command has printed."""

    def flush_message(self, *, last: bool) -> bool:
        """Report the held message, if any, and return whether it was the final answer."""
        pending, self._pending_message = self._pending_message, None
        if not pending:
            return False
        final = last and pending.get("phase") != "commentary"
        self._bridge.message(pending["text"], self._reasoning, final=final)
        self._reasoning = ""
        return final

    def announce_call(self, call_id: str, name: str, arguments: Json) -> None:
        """Report that a call has started, unless it is open already."""
        self.flush_message(last=False)
        self._reasoning = ""
        self.awaiting_item.pop(call_id, None)
        if call_id not in self.open_calls:
            self.open_calls[call_id] = {}
            self._bridge.tool_started(call_id, name, arguments)

    def item_started(self, item: Json) -> None:
        """Handle `item/started`, announcing the item if it is a tool call."""
        self.flush_message(last=False)
        if call := self._name_and_arguments(item):
            self.announce_call(item["id"], *call)
            self.open_calls[item["id"]] = item

    def command_output(self, call_id: str, text: str) -> None:
        """Stream a running command's output, up to a limit for each call."""
        if call_id not in self.open_calls:
            return
        output = self._output.get(call_id, "") + text
        if len(output) > _MAX_KEPT_CHARACTERS:
            output = _OUTPUT_DROPPED + output[-_MAX_KEPT_CHARACTERS:]
        self._output[call_id] = output
        self._bridge.keep_output(call_id, output)
        shown = self._streamed_characters.get(call_id, 0)
        if text := text[: _MAX_STREAMED_CHARACTERS - shown]:
            self._streamed_characters[call_id] = shown + len(text)
            self._bridge.emit(events.ToolOutput(call_id=call_id, text=text))

    async def item_completed(self, item: Json) -> None:
        """Handle `item/completed` for a message, reasoning, a compaction or a tool call."""
        if item["type"] == "agentMessage":
            self.flush_message(last=False)
            self._pending_message = item
        elif item["type"] == "reasoning":
            self._reasoning += "\n\n".join(item.get("summary") or ())
        elif item["type"] == "contextCompaction":
            self._bridge.compacted("Codex")
            await self._bridge.restore_notes()
        elif call := self._name_and_arguments(item):
            self.announce_call(item["id"], *call)
            result = self.result_overrides.pop(item["id"], self._tool_result(item))
            read_only = item["type"] in ("webSearch", "imageView")
            await self.finish_call(item["id"], result, may_change=not read_only)

    async def finish_call(self, call_id: str, result: ToolResult, *, may_change: bool) -> None:
        """Close a call and report its result."""
        self.open_calls.pop(call_id, None)
        self._output.pop(call_id, None)
        async with self._finishing:
            await self._bridge.tool_finished(call_id, result, may_change=may_change)

    async def wait_until_finished(self, call_id: str) -> None:
        """Wait for the result of a call that Codex has done, which can trail its hook a little."""
        deadline = time.monotonic() + _LATE_RESULT_SECONDS
        while call_id in self.open_calls and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        async with self._finishing:
            pass

    async def raw_item_completed(self, item: Json) -> None:
        """Finish a command that has no item from the raw output sent to the model.

        That output is the only trace of some commands that the sandbox denied.
        """
        if item.get("call_id") in self.awaiting_item and isinstance(
            text := item.get("output"), str
        ):
            head, _, output = text.partition("\nOutput:\n")
            code = re.search(r"^Process exited with code (\d+)$", head, re.MULTILINE)
            await self._finish_unreported_command(
                item["call_id"], output or text, int(code[1]) if code else None
            )

    async def finish_unreported(self) -> None:
        """Fail each command that passed the hook but that Codex never reported.

        A resumed thread sends no raw items, so `raw_item_completed` cannot finish them.
        """
        for call_id in list(self.awaiting_item):
            text = "Codex reported no result: its sandbox denied the command, or it did not start."
            await self._finish_unreported_command(call_id, text, None)

    async def _finish_unreported_command(self, call_id: str, text: str, code: int | None) -> None:
        effect = ToolEffect(command=self.awaiting_item.pop(call_id), exit_code=code)
        await self.finish_call(call_id, ToolResult(text, code != 0, effect), may_change=True)

    def plan_updated(self, steps: list[Json]) -> None:
        """Report Codex's to-do list."""
        self.flush_message(last=False)
        self._bridge.plan([_plan_step(step) for step in steps])

    def patch_paths(self, item: Json) -> list[str]:
        """Return the display paths that a `fileChange` item touches, with both ends of a move."""
        path_pairs = (
            (change["path"], get_path(change, "kind.move_path")) for change in item["changes"]
        )
        return [self._display_path(path) for pair in path_pairs for path in pair if path]

    def patch_diff(self, item: Json) -> str:
        """Return a unified diff of all the changes in a `fileChange` item."""
        return "".join(map(self._change_diff, item["changes"]))

    def _change_diff(self, change: Json) -> str:
        """Build one file's diff. Codex gives bare hunks for an update, or else bare content."""
        path, text = self._display_path(change["path"]), change.get("diff", "")
        moved = get_path(change, "kind.move_path")
        lines = text.removesuffix("\n").split("\n") if text else []
        match get_path(change, "kind.type"):
            case "add":
                head = f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n"
                return head + "".join(f"+{line}\n" for line in lines)
            case "delete":
                head = f"--- a/{path}\n+++ /dev/null\n@@ -1,{len(lines)} +0,0 @@\n"
                return head + "".join(f"-{line}\n" for line in lines)
        hunks = text.removesuffix(f"\n\nMoved to: {moved}")
        return f"--- a/{path}\n+++ b/{self._display_path(moved) if moved else path}\n{hunks}"

    def _display_path(self, path: str) -> str:
        try:
            return self._bridge.workspace.display(self._bridge.workspace.locate(path))
        except ToolError:
            return path

    def _name_and_arguments(self, item: Json) -> tuple[str, Json] | None:
        """Describe an item as a tool call, or return None if it is not one."""
        arguments = item["arguments"] if isinstance(item.get("arguments"), dict) else {}
        match item["type"]:
            case "commandExecution":
                return "exec_command", {"command": unwrap_shell_command(item["command"])}
            case "fileChange":
                first, *more = self.patch_paths(item) or [""]
                return "apply_patch", {"path": first} | ({"more_paths": more} if more else {})
            case "dynamicToolCall":
                return from_codex_name(item["tool"]), arguments
            case "mcpToolCall":
                return f"mcp__{item['server']}__{item['tool']}", arguments
            case "webSearch":
                return "web_search", {"query": item.get("query", "")}
            case "imageView":
                return "view_image", {"path": self._display_path(item["path"])}
        return None

    def _tool_result(self, item: Json) -> ToolResult:
        failed = item.get("status", "completed") != "completed"
        if item.get("status") == "declined":
            return ToolResult("Denied, so nothing was done.", is_error=True)
        if item["type"] == "commandExecution":
            effect = ToolEffect(
                command=unwrap_shell_command(item["command"]), exit_code=item.get("exitCode")
            )
            return ToolResult(item.get("aggregatedOutput") or "", failed, effect)
        if item["type"] == "fileChange":
            if failed:
                return ToolResult("The patch could not be applied.", is_error=True)
            paths = tuple(self.patch_paths(item))
            text = f"Changed {', '.join(paths)}."
            return ToolResult(text, effect=ToolEffect(changed=paths), diff=self.patch_diff(item))
        parts = get_path(item, "result.content") or item.get("contentItems") or ()
        text = "\n".join(filter(None, (get_path(part, "text") for part in parts)))
        return ToolResult(get_path(item, "error.message") or text, failed)


def _plan_step(step: Json) -> PlanStep:
    if step["status"] == "inProgress":
        return PlanStep(step["step"], "active")
    return PlanStep(step["step"], "done" if step["status"] == "completed" else "pending")
