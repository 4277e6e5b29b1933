"""Counting a run's turns across all the times that a runtime is started for it."""

from soba.core.messages import Message
from soba.engine.conversation import Conversation


class TurnCounter:
    """The turns of a whole run.

    A runtime counts from zero each time that it starts, as after a failover or a failed check.
    """

    def __init__(
        self, conversation: Conversation, shared_with: "TurnCounter | None" = None
    ) -> None:
        """A child run that is `shared_with` its parent's counter has one total with it."""
        self._begun: dict[TurnCounter, int] = shared_with._begun if shared_with else {}
        """The turns of each run in that total, with the one that it is taking."""
        self._conversation = conversation
        self._earlier = 0
        self._current = 0
        self._last_counted: Message | None = None

    def update(self, turns: int) -> int:
        """Record the runtime's `turns` since it started, and return the run's total."""
        self._current, self._last_counted = turns, self._conversation.messages[-1]
        others = (begun for counter, begun in self._begun.items() if counter is not self)
        return self._earlier + turns + sum(others)

    def begin_turn(self) -> None:
        """Count the next turn at once, so that runs which go side by side cannot pass the limit."""
        self._begun[self] = self._earlier + self._current + 1

    def runtime_ended(self, *, answered: bool) -> None:
        """Add the runtime's turns to the run's. Not every runtime counts the turn of its answer."""
        if answered and self._conversation.messages[-1] is not self._last_counted:
            self._current += 1
        self._earlier, self._current = self._earlier + self._current, 0
