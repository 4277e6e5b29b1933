"""Answering Codex's requests for approval and for app tools, through the tool pipeline."""

import os
import re
from collections.abc import Awaitable, Callable

from soba.core.actions import FileEditAction, ShellCommandAction
from soba.core.errors import ActionDenied, ToolError
from soba.core.events import Notice
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolResult
from soba.policy.decide import READ_ONLY_FILES
from soba.policy.modes import LEVELS, stricter
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.event_translator import CodexEventTranslator, unwrap_shell_command
from soba.runtimes.agents.codex.hook_coverage import refuse_patch_in_command
from soba.runtimes.agents.codex.rpc import Json
from soba.runtimes.agents.codex.sandbox_filesystem import PROTECTED_NAMES
from soba.runtimes.agents.codex.tool_names import from_codex_name, to_codex_name
from soba.runtimes.agents.codex.tool_selection import refuse_unselected_patch

HOOK_METHOD = "soba/hook"
"""The method name under which the hook's calls are queued among Codex's own requests."""

_NO_SANDBOX_REASON = "Once it is allowed, Codex can run this command outside its sandbox."
_PATCHED_PATH = re.compile(r"\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)")


class CodexApprovalHandler:
    """Answers the requests of Codex and its pre-tool hook. `handlers` has one per method."""

    def __init__(
        self,
        bridge: AgentBridge,
        translator: CodexEventTranslator,
        steer: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._bridge = bridge
        self._translator = translator
        self._steer = steer
        self._sandbox_mode = bridge.permissions.effective_mode
        """The mode that Codex's sandbox was made for."""
        self._cleared_commands: dict[str, str] = {}
        """By call, the commands that the hook has already cleared to leave the sandbox."""
        self.handlers: dict[str, Callable[[Json], Awaitable[Json]]] = {
            HOOK_METHOD: self._handle_hook,
            "item/commandExecution/requestApproval": self._handle_command_approval,
            "item/fileChange/requestApproval": self._handle_patch_approval,
            "item/tool/call": self._handle_tool_call,
        }

    async def send_notes(self) -> None:
        """Add the waiting notes to the turn. While Codex is held, they make its next request."""
        if notes := self._bridge.take_notes():
            await self._steer(notes)

    async def _handle_hook(self, params: Json) -> Json:
        verdict: Json = {}
        match params.get("hook_event_name"):
            case "PostToolUse" if params["tool_name"] == "update_plan":  # which has no item
                await self._bridge.after_call(params["tool_use_id"], ToolResult("Plan updated."))
            case "PostToolUse":  # the end of its item runs the hooks
                await self._translator.wait_until_finished(params["tool_use_id"])
            case "PreCompact":
                hooks = self._bridge.hooks
                if hooks and (reason := await hooks.before_compaction(manual=False)):
                    message = f"Codex's compaction cannot be blocked. {reason}"
                    self._bridge.emit(Notice(code="hook", message=message, level="warning"))
                return {}
            case _:
                verdict = await self._check_call(params)
        await self.send_notes()
        return verdict

    async def _check_call(self, params: Json) -> Json:
        permissions = self._bridge.permissions
        if stricter(permissions.effective_mode, self._sandbox_mode) != self._sandbox_mode:
            return {"refusal": "The user has chosen a stricter mode. End your turn, and say so."}
        call_id, name, arguments = params["tool_use_id"], params["tool_name"], params["tool_input"]
        if name == "Bash":
            return await self._handle_hook_command(call_id, arguments["command"])
        if any(to_codex_name(tool.spec.name) == name for tool in self._bridge.tools()):
            return {}  # Soba executes it, and the pipeline sees it then
        arguments = arguments if isinstance(arguments, dict) else {"input": arguments}
        try:
            updated = await self._bridge.before_call(call_id, name, arguments)
            if name == "apply_patch":
                if not permissions.level.can_write:  # Codex would refuse it too, but silently
                    raise ActionDenied(permissions.level.explain(READ_ONLY_FILES))
                patch = updated.get("command") or ""
                refuse_unselected_patch(self._bridge.tool_selection, patch)
                self._refuse_private_files(patch)
                self._note_patch(patch)
        except ToolError as error:
            self._translator.announce_call(call_id, name, {})
            return await self._refuse(call_id, error)
        return {} if updated == arguments else {"updatedInput": updated}

    def _note_patch(self, patch: str) -> None:
        """Find the instructions for a patch's files now, as Codex may not wait after it."""
        workspace = self._bridge.workspace
        named = map(str.strip, _PATCHED_PATH.findall(patch))
        if paths := tuple(workspace.display(workspace.locate(path)) for path in named):
            arguments = {"path": paths[0], "more_paths": list(paths[1:])}
            expected = ToolResult("", effect=ToolEffect(changed=paths))
            self._bridge.note_instructions("apply_patch", arguments, expected)

    def _refuse_private_files(self, patch: str) -> None:
        """Raise ToolError if a patch names a private file. Codex reads those before it asks."""
        workspace = self._bridge.workspace
        if workspace.private_files:
            workspace.private_files.refresh()
            for path in map(str.strip, _PATCHED_PATH.findall(patch)):
                # Codex drops `..` before it follows links.
                for spelling in (path, os.path.normpath(workspace.absolute(path))):
                    workspace.refuse_private(workspace.locate(spelling), path)

    async def _handle_hook_command(self, call_id: str, command: str) -> Json:
        self._translator.announce_call(call_id, "exec_command", {"command": command})
        # Where Codex asks about every command, it does not say which would leave its sandbox.
        may_leave = LEVELS[self._sandbox_mode].asks_first
        original = command
        try:
            refuse_patch_in_command(self._bridge, command)
            passed = await self._bridge.before_call(call_id, "exec_command", {"command": command})
            command = passed["command"]
            if "apply_patch" in command:  # Codex applies a here-document of this itself
                self._refuse_private_files(command)
            await self._authorize_command(
                call_id, command, _NO_SANDBOX_REASON if may_leave else None
            )
        except ToolError as error:
            return await self._refuse(call_id, error)
        self._translator.awaiting_item[call_id] = command
        if may_leave:
            self._cleared_commands[call_id] = command
        # Codex may not wait after the command, so its instructions are found now.
        expected = ToolResult("", effect=ToolEffect(command=command))
        self._bridge.note_instructions("exec_command", passed, expected)
        return {} if command == original else {"updatedInput": {"command": command}}

    async def _handle_command_approval(self, params: Json) -> Json:
        call_id, command = params["itemId"], unwrap_shell_command(params.get("command") or "")
        if self._cleared_commands.pop(call_id, None) == command:
            return {"decision": "accept"}
        no_sandbox_reason = _NO_SANDBOX_REASON
        if (folder := params.get("cwd")) and folder != str(self._bridge.workspace.root):
            no_sandbox_reason += f" It starts in {folder}."
        if reason := params.get("reason"):
            no_sandbox_reason += f" Its reason: {reason}"
        try:
            await self._authorize_command(call_id, command, no_sandbox_reason)
        except ToolError as error:
            return await self._decline(call_id, error)
        return {"decision": "accept"}

    async def _handle_patch_approval(self, params: Json) -> Json:
        """Check a patch's paths and authorize it. Codex applies an accepted patch anywhere."""
        call_id = params["itemId"]
        item = self._translator.open_calls[call_id]
        paths = self._translator.patch_paths(item)
        protected = any(set(PROTECTED_NAMES) & set(path.split("/")) for path in paths)
        protection = "Codex protects this path." if protected else ""
        edit = FileEditAction(
            "apply_patch", ", ".join(paths), self._translator.patch_diff(item), protection
        )
        try:
            for path in paths:
                self._bridge.permissions.writable(path)
            await self._bridge.authorize(call_id, edit)
        except ToolError as error:
            return await self._decline(call_id, error)
        return {"decision": "accept"}

    async def _authorize_command(
        self, call_id: str, command: str, no_sandbox_reason: str | None
    ) -> None:
        await self._bridge.before_call(call_id, "exec_command", {"command": command})
        escalation = no_sandbox_reason is not None
        action = ShellCommandAction("exec_command", command, no_sandbox_reason, escalation)
        await self._bridge.authorize(call_id, action)

    async def _refuse(self, call_id: str, error: ToolError) -> Json:
        """The hook's answer for a blocked call, of which Codex will report nothing more."""
        self._bridge.call_stopped(call_id, error)
        await self._translator.finish_call(call_id, ToolResult(str(error), True), may_change=False)
        return {"refusal": str(error)}

    async def _decline(self, call_id: str, error: ToolError) -> Json:
        """Decline a request for approval. The reply cannot hold a reason, so that is steered in."""
        self._bridge.call_stopped(call_id, error)
        denial = error if isinstance(error, ActionDenied) else ActionDenied(str(error))
        self._translator.result_overrides[call_id] = ToolResult(str(denial), is_error=True)
        if denial.reason:
            await self._steer(f"About your last call: {denial}")
        return {"decision": "decline"}

    async def _handle_tool_call(self, params: Json) -> Json:
        call_id, arguments = params["callId"], params.get("arguments")
        result = self._translator.result_overrides[call_id] = await self._bridge.call_soba_tool(
            call_id,
            from_codex_name(params["tool"]),
            arguments if isinstance(arguments, dict) else {},
        )
        await self.send_notes()
        images = ({"type": "inputImage", "imageUrl": image.url} for image in result.images)
        content = [{"type": "inputText", "text": result.text}, *images]
        return {"success": not result.is_error, "contentItems": content}
