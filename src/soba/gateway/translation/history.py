"""Putting an app's conversation in the order that every wire requires.

Apps trim and merge their histories, and each format tolerates different results of that.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage

_NO_RESULT = "[This call has no result.]"
_ORPHAN = "[The result of an earlier tool call:]"


def pair_calls_with_results(messages: Sequence[Message]) -> list[Message]:
    """Return a conversation in which each call's one result follows it, in the order of the calls.

    Consecutive replies become one, and an empty one is left out. Nothing else is lost.
    """
    paired: list[Message] = []
    calls: tuple[ToolCall, ...] = ()
    for is_reply, group in itertools.groupby(messages, lambda m: isinstance(m, AssistantMessage)):
        if is_reply:
            reply = _merged([one for one in group if isinstance(one, AssistantMessage)])
            if (calls := reply.calls) or reply.text.strip():
                paired.append(reply)
        else:
            paired += _results_first(calls, list(group))
            calls = ()
    return [*paired, *_results_first(calls, [])]


def _merged(replies: list[AssistantMessage]) -> AssistantMessage:
    if len(replies) == 1:
        return replies[0]
    return AssistantMessage(
        text="\n\n".join(reply.text for reply in replies if reply.text.strip()),
        reasoning="\n\n".join(reply.reasoning for reply in replies if reply.reasoning),
        calls=tuple(call for reply in replies for call in reply.calls),
        echo=next((reply.echo for reply in replies if reply.echo), None),
    )


def _results_first(calls: tuple[ToolCall, ...], inputs: list[Message]) -> Iterator[Message]:
    """Yield a result for each call, and then the rest of what came before the next reply."""
    results: defaultdict[str, deque[tuple[int, ToolMessage]]] = defaultdict(deque)
    for position, message in enumerate(inputs):
        if isinstance(message, ToolMessage):
            results[message.call_id].append((position, message))
    taken = set()
    for call in calls:
        if results[call.id]:
            position, result = results[call.id].popleft()
            taken.add(position)
            yield replace(result, name=call.name)
        else:
            yield ToolMessage(call.id, call.name, _NO_RESULT, is_error=True)
    for position, message in enumerate(inputs):
        if not isinstance(message, ToolMessage):
            yield message
        elif position not in taken:
            yield UserMessage(f"{_ORPHAN}\n{message.text}", "soba", message.images)
