"""Passing the user's messages to Codex, and following when its model gets them."""

from collections.abc import Awaitable, Callable

from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.rpc import Json

_SCRIPT_CALL_PREFIX = "exec-"


class CodexSteering:
    """Sends each message at once, since Codex does not wait for Soba between model requests.

    Codex keeps it for its next request, and reports it as an item then. The calls that come before
    that item were made without the message, so the pipeline goes on skipping them.

    The exception is a script, from which most models call their tools. A message would make Codex
    ask its model while the script goes on, and the calls of the two could not be told apart. So the
    message waits, and stops the script's calls, until Codex has gone back to its model.
    """

    def __init__(self, bridge: AgentBridge, steer: Callable[[str], Awaitable[bool]]) -> None:
        """`steer` adds text to Codex's turn, and returns False if the turn has ended."""
        self._bridge = bridge
        self._steer = steer
        self._unread: list[str] = []
        self._unsent: list[str] = []
        self._unanswered: list[str] = []
        self._is_in_script = False

    async def send(self, *, turn_follows: bool) -> None:
        """Send what is waiting. Whatever Codex is sent makes it ask its model again."""
        if self._is_in_script:
            return
        for text in await self._bridge.steering(turn_follows=turn_follows, read=False):
            (self._unread if await self._steer(text) else self._unsent).append(text)
        if not (self._unread or self._unsent):
            self._bridge.steering_was_read()

    async def on_request(self, params: Json) -> None:
        """Handle a request. Codex waits for the answer, so what it gets now makes its next turn."""
        call_id = params.get("tool_use_id") or params.get("callId") or ""
        self._is_in_script |= call_id.startswith(_SCRIPT_CALL_PREFIX)
        await self.send(turn_follows=True)

    async def on_calls_done(self) -> None:
        """Handle the end of a model request's calls."""
        if self._is_in_script:
            self._is_in_script = False
            await self.send(turn_follows=True)

    def note_read(self, item: Json) -> None:
        """Handle a `userMessage` item, which Codex reports as it joins the model's history."""
        for part in item.get("content") or ():
            if part.get("text") in self._unread:
                self._unread.remove(part["text"])
                self._unanswered.append(part["text"])

    def note_model_activity(self) -> None:
        """Handle a sign that Codex has asked its model, which has then had what was read."""
        self._unanswered = []

    async def take_unsent(self) -> list[str]:
        """Take what has missed the turn that has just ended, for the prompt of another.

        A message that arrives as a turn ends joins Codex's history, but no request follows it.
        """
        unsent = self._unanswered + self._unsent
        self._unanswered, self._unsent, self._unread = [], [], []
        self._is_in_script = False
        return unsent + await self._bridge.steering(turn_follows=False)
