"""Following one prompt to an ACP agent, from its request to its response."""

import asyncio
import contextlib
from collections.abc import Callable

from soba.core.errors import ModelError
from soba.engine.run import RunOutcome
from soba.runtimes.agents.acp.agent import AcpAgent
from soba.runtimes.agents.acp.connection import AcpConnection, Json
from soba.runtimes.agents.acp.event_translator import AcpEventTranslator
from soba.runtimes.agents.acp.held_calls import CANCELLED, HeldCalls
from soba.runtimes.agents.acp.permissions import CallChecker
from soba.runtimes.agents.acp.usage_tracker import AcpUsageTracker
from soba.runtimes.agents.agent_bridge import AgentBridge

_CANCEL_SECONDS = 10
"""How long an agent may take to end its turn, if the run needs its answer."""
_LAST_REPORT_SECONDS = 1
"""How long a run that is over waits for the agent to save its session and report its usage."""
_WORK_UPDATES = ("agent_message_chunk", "agent_thought_chunk", "tool_call", "plan")


class PromptTurns:
    """Sends a session's prompts one at a time, and handles all that the agent sends meanwhile."""

    def __init__(
        self,
        agent: AcpAgent,
        connection: AcpConnection,
        bridge: AgentBridge,
        usage: AcpUsageTracker,
    ) -> None:
        checker = CallChecker(agent, bridge)
        self.translator = AcpEventTranslator(agent, bridge, checker)
        self.held_calls = HeldCalls(agent, bridge, self.translator, checker, self._interrupt)
        self.limit_outcome: RunOutcome | None = None
        self.interruptions: list[str] = []
        """What the model must be told, if Soba has ended the latest prompt in order to tell it."""
        self._agent = agent
        self._connection = connection
        self._bridge = bridge
        self._usage = usage
        self._session_id = ""
        self._has_worked = False
        self._answers: set[asyncio.Task[Json]] = set()
        """The requests for permission that are being decided."""

    async def prompt(
        self, session_id: str, blocks: list[Json], keep_thread: Callable[[], None]
    ) -> str:
        """Send a prompt, and return its stop reason. Raises ModelError.

        `keep_thread` is called once the agent has stored the prompt, and again at the end.
        """
        self._session_id, self.interruptions = session_id, []
        self._has_worked = self.held_calls.is_closed = False
        sent = self._connection.send_request("session/prompt", sessionId=session_id, prompt=blocks)
        result, was_cut_short = None, False
        try:
            result = await self._follow(sent, keep_thread)
        except asyncio.CancelledError:
            was_cut_short = True
            self._cancel_turn()
            result = await self._last_result(sent)
            raise
        finally:
            await self._withdraw_questions()
            if result or self._has_worked or was_cut_short:
                self._usage.report(result or {})
            if self._has_worked:
                keep_thread()
        is_answer = result.get("stopReason") == "end_turn" and not self.held_calls.is_closed
        if is_answer and not self._has_worked:
            raise ModelError("runtime", f"{self._agent.name} ended its turn without a reply.")
        self.translator.flush_message(final=is_answer)
        self.translator.open_calls.clear()
        self.translator.refusals.clear()
        self._bridge.close_open_calls()
        return str(result.get("stopReason"))

    async def _follow(self, request_id: int, keep_thread: Callable[[], None]) -> Json:
        while True:
            message = await self._receive()
            try:
                if (result := self._connection.result_of(request_id, message)) is not None:
                    return result
            except ModelError:
                if not self.held_calls.is_closed:
                    raise
                return {"stopReason": "cancelled"}  # some agents report that as an error
            match message:
                case {"method": "session/update", "params": {"update": dict(update)} as params}:
                    if params.get("sessionId") == self._session_id:
                        await self._handle_update(update, keep_thread)
                case {"method": "session/request_permission", "id": asked, "params": params}:
                    self._answer_in_background(asked, params)
                case _:
                    self._connection.refuse(message)

    async def _handle_update(self, update: Json, keep_thread: Callable[[], None]) -> None:
        if not self._has_worked and update.get("sessionUpdate") in _WORK_UPDATES:
            self._has_worked = True
            keep_thread()
        self._usage.record_update(update)
        if await self.translator.translate(update) and not self.held_calls.is_closed:
            self.limit_outcome = self._bridge.turn_ended()
            if self.limit_outcome:
                self._cancel_turn()

    async def _receive(self) -> Json:
        """The next message. Silence is a failure, unless a call is running or being decided."""
        name, waited = self._agent.name, 0.0
        while True:
            was_closed = self.held_calls.is_closed
            seconds = min(self._agent.idle_seconds, _CANCEL_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._connection.receive()
            if was_closed:
                raise ModelError("runtime", f"{name} did not stop when it was told to.")
            waited = 0 if self.translator.open_calls or self._answers else waited + seconds
            if waited >= self._agent.idle_seconds:
                message = f"{name} sent nothing for {waited:g} s (`idleTimeoutSeconds`)."
                raise ModelError("timeout", message)

    async def _last_result(self, request_id: int) -> Json | None:
        """Wait briefly for the response to a cancelled prompt, and heed only its usage."""

        async def read() -> Json | None:
            with contextlib.suppress(ModelError, TypeError, ValueError, AttributeError):
                while True:
                    message = await self._connection.receive()
                    if (result := self._connection.result_of(request_id, message)) is not None:
                        return result
                    self._usage.record_update(message.get("params", {}).get("update", {}))
            return None

        reading = asyncio.create_task(read())
        try:
            await asyncio.wait([reading], timeout=_LAST_REPORT_SECONDS)
        finally:
            reading.cancel()
        await asyncio.wait([reading])
        return None if reading.cancelled() else reading.result()

    def _answer_in_background(self, request_id: object, params: Json) -> None:
        """Answer from a task, so that updates keep arriving while a person decides."""

        def send(done: asyncio.Task[Json]) -> None:
            self._answers.remove(done)
            failed = done.cancelled() or done.exception()
            self._connection.send(id=request_id, result=CANCELLED if failed else done.result())

        call = self.held_calls.note_request(params)
        task = asyncio.create_task(self.held_calls.answer_request(call, params["options"]))
        self._answers.add(task)
        task.add_done_callback(send)

    def _interrupt(self, text: str) -> None:
        if text not in self.interruptions:
            self.interruptions.append(text)
        self._cancel_turn()

    def _cancel_turn(self) -> None:
        if not self.held_calls.is_closed:
            self.held_calls.is_closed = True
            self._connection.send(method="session/cancel", params={"sessionId": self._session_id})
            for task in self._answers - {asyncio.current_task()}:
                task.cancel()

    async def _withdraw_questions(self) -> None:
        for task in self._answers:
            task.cancel()
        await asyncio.gather(*self._answers, return_exceptions=True)
