"""Soba's permission modes, applied to each of Claude Code's calls.

Claude Code is told to ask about every call, so the mode in force at that moment decides.
"""

import asyncio
import os
import re
from pathlib import Path

import msgspec

from soba.config.settings import Mode
from soba.core.approvals import SAID_NO, ApprovalRequest, Decision, edit_request
from soba.core.errors import ToolError
from soba.engine.run_context import AgentContext
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code import diffs
from soba.runtimes.agents.claude_code.control_protocol import Json

APP = "mcp__app__"
PLAN = "TodoWrite"
EDITS = ("Edit", "Write", "NotebookEdit")
CHANGING = ("Bash", *EDITS)
_SEARCHES = ("Glob", "Grep")
_WEB = ("WebFetch", "WebSearch")
_GATED = ("Read", *_SEARCHES, *CHANGING, *_WEB)
TOOLS = (*_GATED, PLAN)

# An `ask` rule outranks what the owner's settings allow, and what it would allow by itself.
SETTINGS = {"permissions": {"ask": _GATED}, "sandbox": {"autoAllowBashIfSandboxed": False}}

_UNSANDBOXED = "Claude Code runs commands with no sandbox."


def offered(mode: Mode) -> list[str]:
    return [tool for tool in TOOLS if mode != "read-only" or tool not in CHANGING]


def path_of(given: Json) -> str:
    return str(given.get("file_path") or given.get("notebook_path") or "")


def shown(host: AgentContext, path: str | Path) -> str:
    full = Path(os.path.normpath(host.workspace / os.path.expanduser(path)))
    return str(full.relative_to(host.workspace) if full.is_relative_to(host.workspace) else full)


async def permit(relay: AgentBridge, request: Json) -> Json:
    """The answer to `can_use_tool`."""
    given = dict(request["input"])
    try:
        decision = await _decide(relay, request["tool_use_id"], request["tool_name"], given)
    except (ToolError, OSError) as error:
        decision = Decision(False, reason=str(error))
    if decision.allow:
        return {"behavior": "allow", "updatedInput": given}
    return {"behavior": "deny", "message": decision.reason or SAID_NO}


async def _decide(relay: AgentBridge, call_id: str, tool: str, given: Json) -> Decision:
    host = relay.host
    if tool in CHANGING and host.mode == "read-only":
        raise ToolError(f"{tool} is not available in read-only mode.")
    if tool == "Bash":
        leaving = None if host.mode == "full" else _UNSANDBOXED
        return await relay.allow_command(call_id, tool, given["command"], leaving)
    field = {"Read": "file_path", "Grep": "path"}.get(tool)
    if field and (saved := _saved_output(relay, given.get(field) or "")):
        given[field] = str(saved)
    elif tool == "Read":
        host.readable(path_of(given))
    elif tool in _SEARCHES:
        # It is handed the folder that was checked, since it reads `..` and spaces differently.
        given["path"] = str(folder := _searchable(host, given.get("path") or "."))
        if tool == "Glob":
            start = re.split(r"[*?[{]", given["pattern"].strip())[0]
            start = os.path.expanduser(os.path.dirname(start))
            _searchable(host, os.path.normpath(folder / start))
    elif tool in EDITS:
        target = host.writable(path_of(given))
        if host.mode == "ask":
            name = shown(host, target)
            diff = await asyncio.to_thread(diffs.proposed, name, target, given)
            return await relay.ask(call_id, edit_request(tool, name, diff))
    elif not tool.startswith(APP) and host.mode != "full":  # an app's tool does its own asking
        request = ApprovalRequest(
            tool=tool,
            kind="tool",
            subject=msgspec.json.encode(given).decode(),
            reason=f"{tool} reaches {'the network' if tool in _WEB else 'beyond the workspace'}.",
            scope=f"every call of {tool}",
        )
        return await relay.ask(call_id, request)
    return Decision(True)


def _saved_output(relay: AgentBridge, path: str) -> Path | None:
    """The file, if it is a long output that Claude Code has saved in its home for this thread."""
    if relay.host.confined or not relay.thread or not os.path.isabs(path) or "\0" in path:
        return None
    real = Path(os.path.realpath(path))
    own = real.parent.match(f"projects/*/{relay.thread.id}/tool-results")
    return real if own and os.path.isfile(real) else None


def _searchable(host: AgentContext, path: str) -> Path:
    """A search reads all that is below its folder, so none of that may be closed."""
    folder = host.readable(path)
    for hidden in host.hidden:
        if hidden.is_relative_to(folder) and os.path.exists(hidden):
            try:
                host.readable(str(hidden))
            except ToolError as error:
                raise ToolError(f"{error} Search a folder that does not hold it.") from None
    return folder
