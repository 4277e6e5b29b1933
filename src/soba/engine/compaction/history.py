"""Finding where a history can be split, and shrinking its tool results without a model.

A group is a message with the tool results and the hooks' notes that follow it. A history is split
only between groups.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from soba.core.messages import AssistantMessage, Message, PlanStep, ToolMessage, UserMessage
from soba.engine.compaction.capsule_builder import truncate_for_json
from soba.engine.compaction.token_estimator import TokenEstimator

_MAX_UNSTUBBED_LENGTH = 240


def is_hook_note(message: Message) -> bool:
    """Whether a message is what hooks have said."""
    return isinstance(message, UserMessage) and message.from_hook


def _starts_group(message: Message) -> bool:
    return not (isinstance(message, ToolMessage) or is_hook_note(message))


def last_group_start(messages: Sequence[Message]) -> int:
    """The index of the message that starts the last group."""
    return next((n for n in reversed(range(len(messages))) if _starts_group(messages[n])), 0)


def task_start(messages: Sequence[Message], index: int) -> int:
    """`index`, or for a user's message there the index of the hooks' notes that lead up to it."""
    if messages and isinstance(messages[index], UserMessage):
        while index and is_hook_note(messages[index - 1]):
            index -= 1
    return index


def recent_start(messages: Sequence[Message], keep_tokens: int, estimator: TokenEstimator) -> int:
    """The index of the earliest group from which the rest fits in `keep_tokens`.

    The last group is always included, even if it does not fit.
    """
    start, tokens = last_group_start(messages), 0
    for index in reversed(range(len(messages))):
        tokens += estimator.estimate_messages([messages[index]])
        if tokens > keep_tokens:
            break
        if _starts_group(messages[index]):
            start = index
    return task_start(messages, start)


def stub_results(messages: Sequence[Message], *, can_recall: bool) -> list[Message]:
    """Replace each tool result that is long or has images with a short note."""

    def stub(result: ToolMessage) -> Message:
        hint = f" To see it, recall: {result.call_id}" if can_recall else ""
        return replace(result, text=f"[Output removed to save room.{hint}]", images=())

    return [
        stub(m)
        if isinstance(m, ToolMessage) and (len(m.text) > _MAX_UNSTUBBED_LENGTH or m.images)
        else m
        for m in messages
    ]


def truncate_results(
    messages: Sequence[Message], max_bytes: int, *, can_recall: bool
) -> list[Message]:
    """Shorten the tool results in `messages` to about `max_bytes` in all."""
    bytes_per_result = max_bytes // max(
        1, sum(isinstance(message, ToolMessage) for message in messages)
    )

    def truncate(result: ToolMessage) -> Message:
        if (short := truncate_for_json(result.text, max(bytes_per_result, 100))) == result.text:
            return result
        hint = f" For all of it, recall: {result.call_id}" if can_recall else ""
        return replace(result, text=f"{short}\n[Cut to save room.{hint}]")

    return [truncate(m) if isinstance(m, ToolMessage) else m for m in messages]


def follows_an_answer(messages: Sequence[Message]) -> bool:
    """Whether a run has finished, and the next has not yet asked the model anything."""
    match [message for message in messages[-4:] if not is_hook_note(message)][-2:]:
        case [AssistantMessage(calls=(), interrupted=False), UserMessage(author="user")]:
            return True
    return False


def finishes_a_step(messages: Sequence[Message], earlier_plan: Sequence[PlanStep]) -> bool:
    """Whether the last turn marked a step of the plan as done."""
    start = last_group_start(messages)
    if not (current := _latest_plan(messages[start:])):
        return False
    before = _latest_plan(messages[:start]) or earlier_plan
    return any(step.status == "done" and step not in before for step in current)


def _latest_plan(messages: Sequence[Message]) -> Sequence[PlanStep]:
    effects = (m.effect for m in reversed(messages) if isinstance(m, ToolMessage) and m.effect)
    return next((effect.plan for effect in effects if effect.plan is not None), ())
