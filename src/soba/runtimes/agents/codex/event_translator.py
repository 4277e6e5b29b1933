"""Codex's items as Soba's messages and tool calls."""

import os
import re
import shlex
from pathlib import Path

from soba.core import events
from soba.core.messages import PlanStep, ToolEffect
from soba.core.protocols import ToolResult
from soba.models.listing import get_path
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.detection import NATIVE_TOOLS
from soba.runtimes.agents.codex.rpc import Json

_PREVIEW_CHARACTERS = 64_000
_SHELL = re.compile(r"(/usr|/usr/local|/opt/homebrew)?/bin/(ba|z|da)?sh")
_ALIAS_PREFIX = "app__"
# Its hooks know `exec_command` as `Bash`.
_RESERVED_NAMES = (*NATIVE_TOOLS, "Bash")


def alias(tool: str) -> str:
    """An app tool's name for Codex, which keeps some names for its own tools and MCP servers."""
    reserved = tool in _RESERVED_NAMES or tool.startswith("mcp")
    return _ALIAS_PREFIX + tool if reserved else tool


def unaliased(name: str) -> str:
    """The app's own name for the tool that Codex calls `name`."""
    tool = name.removeprefix(_ALIAS_PREFIX)
    return tool if alias(tool) == name else name


def script_of(command: str) -> str:
    """What the model wrote, out of `/bin/bash -lc '…'`. Any other shell stays in sight."""
    try:
        shell, flag, script = shlex.split(command)
    except ValueError:
        return command
    return script if _SHELL.fullmatch(shell) and flag in ("-c", "-lc") else command


class CodexEventTranslator:
    def __init__(self, bridge: AgentBridge) -> None:
        self.open: dict[str, Json] = {}
        """The calls that have been announced. Empty for one that Codex has not yet reported."""
        self.expected: dict[str, str] = {}
        """By call, the commands that have passed the hook and have no item yet."""
        self.results: dict[str, ToolResult] = {}
        """What Soba knows better than Codex: an app tool's result, or why a call was denied."""
        self._bridge = bridge
        self._held: Json | None = None
        self._reasoning = ""
        self._previewed: dict[str, int] = {}

    def release(self, *, last: bool) -> bool:
        """Pass on the latest message, now that what follows it is known. True for an answer."""
        held, self._held = self._held, None
        if not held:
            return False
        final = last and held.get("phase") != "commentary"
        self._bridge.message(held["text"], self._reasoning, final=final)
        self._reasoning = ""
        return final

    def announce(self, call_id: str, name: str, arguments: Json) -> None:
        self.release(last=False)
        self._reasoning = ""
        self.expected.pop(call_id, None)
        if call_id not in self.open:
            self.open[call_id] = {}
            self._bridge.tool_started(call_id, name, arguments)

    def started(self, item: Json) -> None:
        self.release(last=False)
        if call := self._call(item):
            self.announce(item["id"], *call)
            self.open[item["id"]] = item

    def output(self, call_id: str, text: str) -> None:
        shown = self._previewed.get(call_id, 0)
        if call_id in self.open and (text := text[: _PREVIEW_CHARACTERS - shown]):
            self._previewed[call_id] = shown + len(text)
            self._bridge.emit(events.ToolOutput(call_id=call_id, text=text))

    async def completed(self, item: Json) -> None:
        if item["type"] == "agentMessage":
            self.release(last=False)
            self._held = item
        elif item["type"] == "reasoning":
            self._reasoning += "\n\n".join(item.get("summary") or ())
        elif item["type"] == "contextCompaction":
            self._bridge.compacted("Codex")
        elif call := self._call(item):
            self.announce(item["id"], *call)
            result = self.results.pop(item["id"], self._result(item))
            looks = item["type"] in ("webSearch", "imageView")
            await self.finish(item["id"], result, may_change=not looks)

    async def finish(self, call_id: str, result: ToolResult, *, may_change: bool) -> None:
        self.open.pop(call_id, None)
        await self._bridge.tool_finished(call_id, result, may_change=may_change)

    async def raw(self, item: Json) -> None:
        """What the model is told: all there is of some commands that the sandbox denied."""
        if item.get("call_id") in self.expected and isinstance(text := item.get("output"), str):
            head, _, output = text.partition("\nOutput:\n")
            code = re.search(r"^Process exited with code (\d+)$", head, re.MULTILINE)
            await self._unreported(item["call_id"], output or text, int(code[1]) if code else None)

    async def finish_unreported(self) -> None:
        """A resumed thread has no raw items."""
        for call_id in list(self.expected):
            text = "Codex reported no result: its sandbox denied the command, or it did not start."
            await self._unreported(call_id, text, None)

    async def _unreported(self, call_id: str, text: str, code: int | None) -> None:
        effect = ToolEffect(command=self.expected.pop(call_id), exit_code=code)
        await self.finish(call_id, ToolResult(text, code != 0, effect), may_change=True)

    def plan(self, steps: list[Json]) -> None:
        self.release(last=False)
        self._bridge.plan([_step(step) for step in steps])

    def paths(self, item: Json) -> list[str]:
        ends = ((change["path"], get_path(change, "kind.move_path")) for change in item["changes"])
        return [self._shown(path) for pair in ends for path in pair if path]

    def diff(self, item: Json) -> str:
        return "".join(map(self._diff, item["changes"]))

    def _diff(self, change: Json) -> str:
        """Codex gives bare hunks for an update, and the bare content for the other kinds."""
        path, text = self._shown(change["path"]), change.get("diff", "")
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
        return f"--- a/{path}\n+++ b/{self._shown(moved) if moved else path}\n{hunks}"

    def _shown(self, path: str) -> str:
        return self._bridge.workspace.display(Path(os.path.realpath(path)))

    def _call(self, item: Json) -> tuple[str, Json] | None:
        arguments = item["arguments"] if isinstance(item.get("arguments"), dict) else {}
        match item["type"]:
            case "commandExecution":
                return "exec_command", {"command": script_of(item["command"])}
            case "fileChange":
                first, *more = self.paths(item) or [""]
                return "apply_patch", {"path": first} | ({"more_paths": more} if more else {})
            case "dynamicToolCall":
                return unaliased(item["tool"]), arguments
            case "mcpToolCall":
                return f"mcp__{item['server']}__{item['tool']}", arguments
            case "webSearch":
                return "web_search", {"query": item.get("query", "")}
            case "imageView":
                return "view_image", {"path": self._shown(item["path"])}
        return None

    def _result(self, item: Json) -> ToolResult:
        failed = item.get("status", "completed") != "completed"
        if item.get("status") == "declined":
            return ToolResult("Denied, so nothing was done.", is_error=True)
        if item["type"] == "commandExecution":
            effect = ToolEffect(command=script_of(item["command"]), exit_code=item.get("exitCode"))
            return ToolResult(item.get("aggregatedOutput") or "", failed, effect)
        if item["type"] == "fileChange":
            if failed:
                return ToolResult("The patch could not be applied.", is_error=True)
            paths = tuple(self.paths(item))
            text = f"Changed {', '.join(paths)}."
            return ToolResult(text, effect=ToolEffect(changed=paths), diff=self.diff(item))
        parts = get_path(item, "result.content") or item.get("contentItems") or ()
        text = "\n".join(filter(None, (get_path(part, "text") for part in parts)))
        return ToolResult(get_path(item, "error.message") or text, failed)


def _step(step: Json) -> PlanStep:
    if step["status"] == "inProgress":
        return PlanStep(step["step"], "active")
    return PlanStep(step["step"], "done" if step["status"] == "completed" else "pending")
