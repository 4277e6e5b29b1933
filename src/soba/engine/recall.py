"""The `recall` tool, which retrieves word for word whatever compaction removed."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.protocols import ToolContext, ToolResult, ToolSpec

Archive = Callable[[], Iterator[tuple[int, Message]]]
"""Returns the messages from before the last compaction, each with a number that never changes."""

_REFERENCE = re.compile(r"#(\d{1,12})(?::(\d{1,12}))?")
_HITS_PER_END = 5
_MAX_LINES_PER_HIT = 3
_MAX_LINE_LENGTH = 400
_PAGE_OVERHEAD_BYTES = 150


class _Arguments(msgspec.Struct):
    query: str


class RecallTool:
    """The tool with which the model searches and reads the messages that compaction removed."""

    read_only = True
    spec = ToolSpec(
        "recall",
        "Search the part of this conversation that was removed to save room.",
        {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "Words, a call's id, or a hit's #number"}
            },
            "required": ["query"],
        },
    )

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.withheld = range(0)
        """The numbers among which only the user's own messages can be recalled."""

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Return the message that a `#number` or a call's id names, or else search for words.

        A search lists the oldest and the newest of the best matches.
        """
        query = msgspec.convert(arguments, _Arguments, strict=False).query.strip()
        if not query:
            raise ToolError("`query` is empty.")
        reference = _REFERENCE.fullmatch(query)
        phrase = query.casefold()
        words = set(phrase.split())
        best_score, count = 1, 0
        oldest: list[str] = []
        newest: deque[str] = deque(maxlen=_HITS_PER_END)
        for number, message in self._archive():
            if number % 256 == 0:
                await asyncio.sleep(0)
            is_users = isinstance(message, UserMessage) and message.author == "user"
            if number in self.withheld and not is_users:
                continue
            if reference and number == int(reference[1]):
                return _read_page(number, message, int(reference[2] or 0), context.max_bytes)
            if isinstance(message, ToolMessage) and message.call_id == query:
                return _read_page(number, message, 0, context.max_bytes)
            folded = _searchable_text(message).casefold()
            # The whole phrase beats all of its words, and more words beat fewer.
            score = sum(word in folded for word in words) + (phrase in folded)
            if score > best_score:
                best_score, count, oldest = score, 0, []
                newest.clear()
            if score == best_score:
                count += 1
                hit = _format_hit(number, message, [phrase] if phrase in folded else sorted(words))
                (oldest if len(oldest) < _HITS_PER_END else newest).append(hit)
        if not count:
            return ToolResult("Nothing that was removed matches. Try fewer or other words.")
        omitted = count - 2 * _HITS_PER_END
        between = [f"[{omitted} more between these. Add words.]"] if omitted > 0 else []
        hint = "[For all of one, recall its #number.]"
        return ToolResult("\n\n".join([*oldest, *between, *newest, hint]))


def _searchable_text(message: Message) -> str:
    """The text of a message and its calls, without uses of `recall`, which would echo the query."""
    if isinstance(message, ToolMessage):
        return "" if message.name == RecallTool.spec.name else message.text
    parts = [message.text]
    if isinstance(message, AssistantMessage):
        for call in message.calls:
            if call.name != RecallTool.spec.name:
                parts += [f"[call] {call.name}", *_argument_lines(call.arguments)]
    return "\n".join(filter(None, parts))


def _argument_lines(text: str) -> list[str]:
    try:
        arguments = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return [text]
    return [f"{name}: {value}" for name, value in arguments.items()]


def _label(number: int, message: Message) -> str:
    if isinstance(message, ToolMessage):
        return f"#{number} result of {message.name}"
    return f"#{number} {'you' if isinstance(message, AssistantMessage) else message.author}"


def _format_hit(number: int, message: Message, needles: list[str]) -> str:
    needles = [line for needle in needles for line in needle.splitlines() if line]
    scored = []
    for position, line in enumerate(_searchable_text(message).splitlines()):
        folded = line.casefold()
        if places := [place for needle in needles if (place := folded.find(needle)) >= 0]:
            start = (
                max(0, min(places) - _MAX_LINE_LENGTH // 4) if len(line) > _MAX_LINE_LENGTH else 0
            )
            scored.append((-len(places), position, line[start : start + _MAX_LINE_LENGTH]))
    return "\n".join(
        [f"{_label(number, message)}:", *(row[2] for row in sorted(scored)[:_MAX_LINES_PER_HIT])]
    )


def _read_page(number: int, message: Message, offset: int, max_bytes: int) -> ToolResult:
    """Return a message's text from character `offset`, with a pointer to any remainder."""
    text = _searchable_text(message) or message.text
    page = text[offset:].encode()[: max_bytes - _PAGE_OVERHEAD_BYTES].decode(errors="ignore")
    end = offset + len(page)
    images = () if offset or isinstance(message, AssistantMessage) else message.images
    more = f"\n[For the rest, recall: #{number}:{end}]" if end < len(text) else ""
    return ToolResult(f"{_label(number, message)}:\n{page}{more}", images=images)
