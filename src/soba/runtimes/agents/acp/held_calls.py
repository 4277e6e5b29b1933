"""Answering an ACP agent that is holding a call: for permission, or at the command gate."""

from collections.abc import Callable

from soba.core.errors import ToolError, ToolRefused
from soba.runtimes.agents.acp.agent import AcpAgent
from soba.runtimes.agents.acp.calls import AcpCall, Json
from soba.runtimes.agents.acp.event_translator import AcpEventTranslator
from soba.runtimes.agents.acp.permissions import CallChecker
from soba.runtimes.agents.agent_bridge import AgentBridge

CANCELLED: Json = {"outcome": {"outcome": "cancelled"}}


class HeldCalls:
    """Lets the calls of one run go ahead, or refuses them."""

    def __init__(
        self,
        agent: AcpAgent,
        bridge: AgentBridge,
        translator: AcpEventTranslator,
        checker: CallChecker,
        interrupt: Callable[[str], None],
    ) -> None:
        """`interrupt` ends the agent's turn, to give it a text that a refusal cannot carry."""
        self.is_closed = False
        """Whether the turn is being ended, so that no call may begin."""
        self._agent = agent
        self._bridge = bridge
        self._translator = translator
        self._checker = checker
        self._interrupt = interrupt
        self._allowed_commands: list[AcpCall] = []

    def note_request(self, params: Json) -> AcpCall:
        """Find the call that a request for permission is about. Call it before any later update."""
        fields = dict(params["toolCall"])
        if fields["toolCallId"] in self._translator.open_calls:
            fields.pop("status", None)
        return self._translator.note_call(fields)

    async def answer_request(self, call: AcpCall, options: list[Json]) -> Json:
        """Choose among a request's options. A lasting one would hide later calls from Soba."""
        allowing = [one for one in options if one.get("kind") == "allow_once"]
        refusing = [one for one in options if one.get("kind") == "reject_once"]
        try:
            if len(allowing) != 1:
                raise ToolRefused(
                    "The agent asked for a choice, and Soba can only allow or refuse."
                )
            if not self._translator.is_hidden(call):
                await self._check(call)
                if call.kind == "execute" and self._agent.uses_command_gate:
                    self._allowed_commands.append(call)
            chosen = allowing
        except ToolError as error:
            self._translator.refusals[call.id] = str(error)
            chosen = refusing
        if self.is_closed or not chosen:
            return CANCELLED
        return {"outcome": {"outcome": "selected", "optionId": chosen[0]["optionId"]}}

    async def admit_command(self, script: str, folder: str) -> AcpCall:
        """Return the call whose command a shell has been given. Raises ToolError to refuse it."""
        command = self._agent.command_in(script).strip()

        def find() -> AcpCall | None:
            # The call of a background command can end before its shell has reached the gate.
            ended = (call for call in self._allowed_commands if call.status == "completed")
            waiting = (
                call
                for call in (*ended, *self._translator.open_calls.values())
                if call.kind == "execute" and not call.has_shell
                if (call.command or "").strip() == command
            )
            return max(waiting, key=lambda call: call.is_allowed, default=None)

        await self._translator.wait_until(find)
        if not (call := find()):
            raise ToolRefused("Soba runs only the commands that the agent has shown it.")
        call.has_shell = True
        if not call.is_allowed:
            call.arguments["workdir"] = folder
            try:
                await self._check(call)
            except ToolError as error:
                self._translator.refusals[call.id] = str(error)
                raise
        return call

    async def _check(self, call: AcpCall) -> None:
        translator = self._translator
        if self._agent.asks_before_describing and not await translator.wait_until(
            lambda: call.status != "pending"
        ):
            raise ToolRefused("The agent did not say what this call would do.")
        if self.is_closed or call.is_over:
            raise ToolError("Not run: the turn has ended.")
        translator.refusals.pop(call.id, None)
        translator.announce(call)
        try:
            await self._checker.check(call)
        except ToolError as error:
            if self._bridge.user_has_written(call.soba_id):
                self._interrupt(f"[Soba: Your last call was stopped. {error}]")
            raise
