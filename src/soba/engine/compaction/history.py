"""Where a history may be cut, and how it is made smaller with no model."""

from collections.abc import Sequence

from msgspec.structs import replace

from soba.core.messages import AssistantMessage, Message, PlanStep, ToolMessage, UserMessage
from soba.engine.compaction.capsule import cut
from soba.engine.compaction.token_estimator import TokenEstimator

_SHORTEST_STUBBED = 240


def last_group(messages: Sequence[Message]) -> int:
    """Where the last message starts, together with the call that it answers."""
    starts = (n for n in reversed(range(len(messages))) if not isinstance(messages[n], ToolMessage))
    return next(starts, 0)


def recent_start(messages: Sequence[Message], keep: int, gauge: TokenEstimator) -> int:
    """Where the last `keep` tokens start, at the edge of a group. The last group is always in."""
    start, tokens = last_group(messages), 0
    for index in reversed(range(len(messages))):
        tokens += gauge.of([messages[index]])
        if tokens > keep:
            break
        if not isinstance(messages[index], ToolMessage):
            start = index
    return start


def stub_results(messages: Sequence[Message], *, can_recall: bool) -> list[Message]:
    """`messages` with a short note in place of each long tool result."""

    def stub(result: ToolMessage) -> Message:
        hint = f" To see it, recall: {result.call_id}" if can_recall else ""
        return replace(result, text=f"[Output removed to save room.{hint}]", images=())

    return [
        stub(m)
        if isinstance(m, ToolMessage) and (len(m.text) > _SHORTEST_STUBBED or m.images)
        else m
        for m in messages
    ]


def truncate_results(messages: Sequence[Message], size: int, *, can_recall: bool) -> list[Message]:
    """`messages` with their tool results cut to about `size` bytes in all."""
    each = size // max(1, sum(isinstance(message, ToolMessage) for message in messages))

    def truncate(result: ToolMessage) -> Message:
        if (short := cut(result.text, max(each, 100))) == result.text:
            return result
        hint = f" For all of it, recall: {result.call_id}" if can_recall else ""
        return replace(result, text=f"{short}\n[Cut to save room.{hint}]")

    return [truncate(m) if isinstance(m, ToolMessage) else m for m in messages]


def follows_an_answer(messages: Sequence[Message]) -> bool:
    """Whether a run has finished, and the next has not yet asked the model anything."""
    match messages[-2:]:
        case [AssistantMessage(calls=()), UserMessage(author="user")]:
            return True
    return False


def finishes_a_step(messages: Sequence[Message], earlier_plan: Sequence[PlanStep]) -> bool:
    """Whether the last turn marked a step of the plan as done."""
    start = last_group(messages)
    if not (now := _plan(messages[start:])):
        return False
    before = _plan(messages[:start]) or earlier_plan
    return any(step.status == "done" and step not in before for step in now)


def _plan(messages: Sequence[Message]) -> Sequence[PlanStep]:
    effects = (m.effect for m in reversed(messages) if isinstance(m, ToolMessage) and m.effect)
    return next((effect.plan for effect in effects if effect.plan is not None), ())
