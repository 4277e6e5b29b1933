"""Answering Codex's requests, by the user's mode and rules."""

from collections.abc import Awaitable, Callable

from soba.core.approvals import SAID_NO, Decision, edit_request
from soba.core.errors import ToolError
from soba.core.protocols import ToolResult
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.event_translator import CodexEventTranslator, script_of, unaliased
from soba.runtimes.agents.codex.rpc import Json
from soba.runtimes.agents.codex.settings import PROTECTED

HOOK = "soba/hook"
"""The method under which the hook's calls take their turn among Codex's own requests."""

_STRICTEST_FIRST = ("read-only", "ask", "auto", "full")
_LEAVING = "Once it is allowed, Codex can run this command outside its sandbox."
_DENIED = "Denied, so nothing was done."


class ApprovalHandler:
    def __init__(
        self,
        relay: AgentBridge,
        items: CodexEventTranslator,
        tell: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._relay = relay
        self._items = items
        self._tell = tell
        self._mode = relay.host.mode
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
        if _STRICTEST_FIRST.index(self._relay.host.mode) < _STRICTEST_FIRST.index(self._mode):
            return {"refusal": "The user has chosen a stricter mode. End your turn, and say so."}
        if params["tool_name"] != "Bash":
            return {}
        call_id, command = params["tool_use_id"], params["tool_input"]["command"]
        self._items.announce(call_id, "exec_command", {"command": command})
        leaving = _LEAVING if self._mode == "ask" else None
        decision = await self._relay.allow_command(call_id, "exec_command", command, leaving)
        if not decision.allow:
            await self._items.finish(call_id, denial := _denial(decision), may_change=False)
            return {"refusal": denial.text}
        self._items.expected[call_id] = command
        if leaving:
            self._cleared[call_id] = command
        return {}

    async def _command(self, params: Json) -> Json:
        call_id, command = params["itemId"], script_of(params.get("command") or "")
        if self._cleared.pop(call_id, None) == command:
            return {"decision": "accept"}
        leaving = _LEAVING
        if (folder := params.get("cwd")) and folder != str(self._relay.host.workspace):
            leaving += f" It starts in {folder}."
        if reason := params.get("reason"):
            leaving += f" Its reason: {reason}"
        decision = await self._relay.allow_command(call_id, "exec_command", command, leaving)
        return await self._answer(call_id, decision)

    async def _edit(self, params: Json) -> Json:
        """Codex applies an accepted patch wherever it points, so the paths are checked here."""
        call_id, host = params["itemId"], self._relay.host
        item = self._items.open[call_id]
        paths = self._items.paths(item)
        try:
            for path in paths:
                host.writable(path)
        except ToolError as error:
            return await self._answer(call_id, Decision(False, reason=str(error)))
        if self._mode == "ask" and host.mode == "ask":
            protection = ""
        elif host.mode == "full" or not any(set(PROTECTED) & set(p.split("/")) for p in paths):
            return {"decision": "accept"}
        else:
            protection = "Codex protects this path."
        named, diff = ", ".join(paths), self._items.diff(item)
        request = edit_request("apply_patch", named, diff, protection)
        return await self._answer(call_id, await self._relay.ask(call_id, request))

    async def _answer(self, call_id: str, decision: Decision) -> Json:
        if decision.allow:
            return {"decision": "accept"}
        self._items.results[call_id] = denial = _denial(decision)
        if decision.reason:  # an answer has no field for it
            await self._tell(f"About your last call: {denial.text}")
        return {"decision": "decline"}

    async def _app_tool(self, params: Json) -> Json:
        call_id, arguments = params["callId"], params.get("arguments")
        result = self._items.results[call_id] = await self._relay.call_app_tool(
            call_id, unaliased(params["tool"]), arguments if isinstance(arguments, dict) else {}
        )
        images = ({"type": "inputImage", "imageUrl": image.url} for image in result.images)
        content = [{"type": "inputText", "text": result.text}, *images]
        return {"success": not result.is_error, "contentItems": content}


def _denial(decision: Decision) -> ToolResult:
    reason = decision.reason or SAID_NO
    return ToolResult(f"{_DENIED} {reason.removeprefix(_DENIED).strip()}", is_error=True)
