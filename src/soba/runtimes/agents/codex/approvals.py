"""Answering Codex's requests for approval and for app tools, through the tool pipeline."""

from collections.abc import Awaitable, Callable

from soba.core.actions import EditFiles, RunCommand
from soba.core.errors import ActionDenied, ToolError
from soba.core.protocols import ToolResult
from soba.policy.modes import LEVELS, stricter
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.event_translator import CodexEventTranslator, script_of, unaliased
from soba.runtimes.agents.codex.rpc import Json
from soba.runtimes.agents.codex.settings import PROTECTED

HOOK = "soba/hook"
"""The method under which the hook's calls take their turn among Codex's own requests."""

_NO_SANDBOX = "Once it is allowed, Codex can run this command outside its sandbox."


class ApprovalHandler:
    """Answers what Codex and its pre-tool hook ask of Soba. `methods` has a handler for each."""

    def __init__(
        self,
        bridge: AgentBridge,
        translator: CodexEventTranslator,
        steer: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._bridge = bridge
        self._translator = translator
        self._steer = steer
        self._sandbox_mode = bridge.permissions.mode
        """The mode that Codex's sandbox was made for."""
        self._cleared: dict[str, str] = {}
        """By call, the commands that the hook has already cleared to leave the sandbox."""
        self.methods: dict[str, Callable[[Json], Awaitable[Json]]] = {
            HOOK: self._hook,
            "item/commandExecution/requestApproval": self._command,
            "item/fileChange/requestApproval": self._edit,
            "item/tool/call": self._app_tool,
        }

    async def _hook(self, params: Json) -> Json:
        if stricter(self._bridge.permissions.mode, self._sandbox_mode) != self._sandbox_mode:
            return {"refusal": "The user has chosen a stricter mode. End your turn, and say so."}
        call_id = params["tool_use_id"]
        if params["tool_name"] == "Bash":
            return await self._hook_command(call_id, params["tool_input"]["command"])
        try:
            await self._bridge.before_call(call_id, "apply_patch", params["tool_input"])
        except ToolError as error:
            self._translator.announce(call_id, "apply_patch", {})
            return await self._refuse(call_id, error)
        return {}

    async def _hook_command(self, call_id: str, command: str) -> Json:
        self._translator.announce(call_id, "exec_command", {"command": command})
        # Where Codex asks about every command, it does not say which would leave its sandbox.
        may_leave = LEVELS[self._sandbox_mode].asks_first
        try:
            await self._authorize_command(call_id, command, _NO_SANDBOX if may_leave else None)
        except ToolError as error:
            return await self._refuse(call_id, error)
        self._translator.expected[call_id] = command
        if may_leave:
            self._cleared[call_id] = command
        return {}

    async def _command(self, params: Json) -> Json:
        call_id, command = params["itemId"], script_of(params.get("command") or "")
        if self._cleared.pop(call_id, None) == command:
            return {"decision": "accept"}
        no_sandbox_reason = _NO_SANDBOX
        if (folder := params.get("cwd")) and folder != str(self._bridge.workspace.root):
            no_sandbox_reason += f" It starts in {folder}."
        if reason := params.get("reason"):
            no_sandbox_reason += f" Its reason: {reason}"
        try:
            await self._authorize_command(call_id, command, no_sandbox_reason)
        except ToolError as error:
            return await self._decline(call_id, error)
        return {"decision": "accept"}

    async def _edit(self, params: Json) -> Json:
        """Codex applies an accepted patch wherever it points, so the paths are checked here."""
        call_id = params["itemId"]
        item = self._translator.open[call_id]
        paths = self._translator.paths(item)
        protected = any(set(PROTECTED) & set(path.split("/")) for path in paths)
        protection = "Codex protects this path." if protected else ""
        edit = EditFiles("apply_patch", ", ".join(paths), self._translator.diff(item), protection)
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
        action = RunCommand("exec_command", command, no_sandbox_reason, escalation)
        await self._bridge.authorize(call_id, action)

    async def _refuse(self, call_id: str, error: ToolError) -> Json:
        """The hook's answer for a blocked call, of which Codex will report nothing more."""
        await self._translator.finish(call_id, ToolResult(str(error), True), may_change=False)
        return {"refusal": str(error)}

    async def _decline(self, call_id: str, error: ToolError) -> Json:
        """The answer to a request for approval. It has no field for a reason, which goes apart."""
        denial = error if isinstance(error, ActionDenied) else ActionDenied(str(error))
        self._translator.results[call_id] = ToolResult(str(denial), is_error=True)
        if denial.reason:
            await self._steer(f"About your last call: {denial}")
        return {"decision": "decline"}

    async def _app_tool(self, params: Json) -> Json:
        call_id, arguments = params["callId"], params.get("arguments")
        result = self._translator.results[call_id] = await self._bridge.call_soba_tool(
            call_id, unaliased(params["tool"]), arguments if isinstance(arguments, dict) else {}
        )
        images = ({"type": "inputImage", "imageUrl": image.url} for image in result.images)
        content = [{"type": "inputText", "text": result.text}, *images]
        return {"success": not result.is_error, "contentItems": content}
