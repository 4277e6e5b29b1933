"""Passing an ACP agent's calls through the hooks and the policy."""

import asyncio
import os
from pathlib import Path

import msgspec

from soba.core.actions import Action, FileEditAction, ShellCommandAction, UnsandboxedToolAction
from soba.core.errors import ActionDenied, ToolError, ToolRefused
from soba.policy.read_only_commands import is_read_only
from soba.policy.verdicts import Allow, Deny, Verdict
from soba.runtimes.agents.acp.agent import AcpAgent
from soba.runtimes.agents.acp.calls import EDIT_KINDS, AcpCall
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.diffs import diff_header, diff_hunks
from soba.runtimes.agents.paths import display_path, searchable_folder

_SOBA_NAMES = {
    "Read": "read",
    "Grep": "search",
    "Glob": "search",
    "Edit": "edit",
    "Write": "write",
    "Bash": "bash",
    "WebFetch": "web_fetch",
    "WebSearch": "web_search",
}
_CHANGING_TOOLS = ("edit", "write", "bash")
_WEB_TOOLS = ("web_fetch", "web_search")


def enabled_tools(bridge: AgentBridge) -> tuple[str, ...]:
    """The kinds of tool that are selected, and that the mode allows, by the names of Soba's own."""
    left_out: list[str] = []
    if not bridge.permissions.chosen_level.can_write:
        left_out += _CHANGING_TOOLS
    if bridge.workspace.confined:
        left_out += _WEB_TOOLS
    selected = (
        t for t in dict.fromkeys([*_SOBA_NAMES.values(), "plan"]) if t in bridge.tool_selection
    )
    return tuple(tool for tool in selected if tool not in left_out)


def diff_of(bridge: AgentBridge, call: AcpCall) -> str:
    """The unified diff of a call's edits, as far as the agent has shown them."""
    return "".join(
        diff_header(display_path(bridge.workspace, one.path), bool(one.old))
        + diff_hunks(one.old, one.new)
        for one in call.diffs
    )


class CallChecker:
    """Decides on the calls of one run."""

    def __init__(self, agent: AcpAgent, bridge: AgentBridge) -> None:
        self._agent = agent
        self._bridge = bridge
        self._permissions = bridge.permissions

    async def check(self, call: AcpCall) -> None:
        """Hold a call for the hooks, the policy and the user. Raises ToolError to refuse it."""
        bridge, (name, arguments) = self._bridge, call.as_claude_code_call(self._root)
        call.is_checked, call.is_allowed = True, False
        try:
            if await bridge.before_call(call.soba_id, name, arguments) != arguments:
                self._refuse_rewrite(call.soba_id)
            await self._show_other_files_to_hooks(call)
            if name in _SOBA_NAMES and _SOBA_NAMES[name] not in bridge.tool_selection:
                raise ToolRefused(f"{name} is not offered.")
            if private_files := bridge.workspace.private_files:
                await asyncio.to_thread(private_files.refresh)
            if action := await asyncio.to_thread(self._action_of, call):
                await bridge.authorize(call.soba_id, action)
        except (ToolError, OSError) as error:
            bridge.call_stopped(call.soba_id, error)
            raise error if isinstance(error, ToolError) else ToolError(str(error)) from None
        call.is_allowed = True

    async def verdict_in_hindsight(self, call: AcpCall) -> Verdict:
        """What the policy would have said of an edit or a command that was made without asking."""
        if call.kind not in (*EDIT_KINDS, "execute"):
            return Allow()
        try:
            action = await asyncio.to_thread(self._action_of, call)
        except ToolError as error:
            verdict: Verdict = Deny(str(error))
        else:
            verdict = self._permissions.decide(action) if action else Allow()
        only_reads = call.kind == "execute" and call.command and is_read_only(call.command)
        if only_reads and not (self._permissions.level.can_write and isinstance(verdict, Deny)):
            return Allow()
        return verdict

    @property
    def _root(self) -> Path:
        return self._bridge.workspace.root

    def _refuse_rewrite(self, call_id: str) -> None:
        if self._bridge.rewritten_arguments(call_id) is not None:
            raise ToolRefused(f"A hook rewrote this call, and {self._agent.name} cannot be told.")

    async def _show_other_files_to_hooks(self, call: AcpCall) -> None:
        """Run the hooks for the second and later files of an edit, as each call names only one."""
        if call.kind not in EDIT_KINDS:
            return
        paths = dict.fromkeys(os.path.normpath(self._root / path) for path in call.paths)
        for number, path in enumerate(list(paths)[1:]):
            await self._bridge.before_part(f"{call.soba_id}.{number}", *call.as_edit_of(path, {}))

    def _action_of(self, call: AcpCall) -> Action | None:
        """The action to authorize, or None if the call needs none. It blocks.

        Raises ToolError for a path that the call may not read or write.
        """
        name, arguments = call.as_claude_code_call(self._root)
        if call.kind == "execute":
            return self._command_action(call)
        if call.kind in EDIT_KINDS:
            return self._edit_action(call, name)
        if call.kind in ("read", "search"):
            self._check_read(call)
            return None
        if call.kind == "think":
            return None
        if call.kind == "switch_mode":
            raise ToolRefused("Only the user can change the permission mode.")
        if call.kind != "fetch" and not self._permissions.level.can_write:
            raise ActionDenied(self._permissions.level.explain(f"{name} may change things."))
        encoded = msgspec.json.encode(arguments).decode()
        return UnsandboxedToolAction(name, encoded, network=call.kind == "fetch")

    def _command_action(self, call: AcpCall) -> ShellCommandAction:
        reason = f"{self._agent.name} runs commands outside Soba's sandbox."
        if self._permissions.read_only_for:  # the policy's reason would suggest that some run
            raise ActionDenied(self._permissions.level.explain(f"{reason} So none runs now."))
        command = call.command_from(self._root) or call.title
        return ShellCommandAction("Bash", command, reason, escalation=True)

    def _edit_action(self, call: AcpCall, name: str) -> FileEditAction:
        targets = [self._permissions.writable(path) for path in self._spellings(call)]
        if any(map(self._agent.loads, [*targets, *map(Path, call.paths)])):
            raise ToolRefused(f"{self._agent.name} may not change its own configuration.")
        shown = dict.fromkeys(display_path(self._bridge.workspace, one) for one in targets)
        unknown = "" if targets else f"{self._agent.name} does not say which files it would change."
        diff = diff_of(self._bridge, call)
        return FileEditAction(name, ", ".join(shown) or call.title, diff, protection=unknown)

    def _check_read(self, call: AcpCall) -> None:
        paths, workspace = self._spellings(call), self._bridge.workspace
        for path in self._agent.also_reads(call, self._root):
            try:
                self._permissions.readable(path)
            except ToolError as error:
                raise ToolRefused(f"This call would also read a closed path. {error}") from None
        if call.kind == "read" and paths:
            for path in paths:
                self._permissions.readable(path)
            return
        folders = [searchable_folder(self._permissions, path) for path in paths or ["."]]
        private = workspace.private_files.find().paths if workspace.private_files else []
        for file in map(Path, private):
            if any(folder in file.parents for folder in folders):
                raise ToolRefused(
                    f"{workspace.display(file)} is private, and this search would include it."
                )

    def _spellings(self, call: AcpCall) -> list[str]:
        """A call's paths, also without `..`, which an agent may drop before it follows links."""
        absolute = [os.path.join(self._root, path) for path in call.paths]
        return list(dict.fromkeys([*absolute, *map(os.path.normpath, absolute)]))
