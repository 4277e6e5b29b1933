"""Folding history into a capsule, and writing a capsule out in a given number of bytes."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from soba.core.capsule import Capsule, UserNote
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.results import Check
from soba.core.text import head_and_tail
from soba.engine.compaction.token_estimator import encoded_size

_INTRODUCTION = (
    "[Soba: the earlier part of this conversation is replaced by this record of it. {recall}"
    "The user's wishes in it still hold. Do not redo a request that is marked as answered.]"
)
_RECALL_HINT = "The recall tool brings back any of it word for word. "
_HEADINGS = {
    "said": "The user's own words",
    "plan": "Plan",
    "changed": "Files changed",
    "read": "Files read",
    "commands": "Latest commands",
}
# Each part's claim on the room when there is not enough for all.
_WEIGHTS = {"said": 16, "changed": 16, "notes": 8, "plan": 6, "commands": 3, "read": 2}
_FRAME_BYTES = len(_INTRODUCTION.format(recall=_RECALL_HINT)) + 450
_MOST_COMMANDS = 30
_MOST_READ = 60
_COMMAND_BYTES = 400
_SHORTEST_CUT = 200
_REFUSAL = "[On refusing a tool call] "


def merge_history(capsule: Capsule, messages: Iterable[Message]) -> Capsule:
    """`capsule` with the facts of `messages` added."""
    said = {one.text: one.answered for one in capsule.said}
    changed, read = dict.fromkeys(capsule.changed), dict.fromkeys(capsule.read)
    commands, plan = list(capsule.commands), capsule.plan
    for message in messages:
        if isinstance(message, UserMessage) and message.author == "user":
            said.pop(message.text, None)
            said[message.text] = False
        elif (
            isinstance(message, AssistantMessage)
            and said
            and not (message.calls or message.interim)
        ):
            # Only the latest: an earlier task may have been cut short, and still stand.
            said[next(reversed(said))] = True
        elif isinstance(message, ToolMessage) and (effect := message.effect):
            changed |= dict.fromkeys(effect.changed)
            if effect.read is not None:
                read[effect.read] = read.pop(effect.read, None)
            if effect.command is not None:
                command = head_and_tail(effect.command, _COMMAND_BYTES)
                commands.append(Check(command, effect.exit_code))
            if effect.said is not None:  # before the task, which must stay the latest
                task = [said.popitem()] if said else []
                said |= [(_REFUSAL + effect.said, False), *task]
            plan = plan if effect.plan is None else effect.plan
    return replace(
        capsule,
        said=tuple(UserNote(text, answered) for text, answered in said.items()),
        plan=plan,
        changed=tuple(changed),
        read=tuple(path for path in read if path not in changed)[-_MOST_READ:],
        commands=tuple(commands[-_MOST_COMMANDS:]),
    )


def fit(capsule: Capsule, size: int) -> Capsule:
    """As much of `capsule` as `render` can write in `size` bytes."""
    wanted = {name: sum(map(_size, getattr(capsule, name))) for name in _HEADINGS}
    # The task in progress is kept whole before anything else is kept at all.
    task = open_task_size(capsule)
    if not (whole := 0 < task <= size - _FRAME_BYTES):
        task = 0
    wanted |= {"said": wanted["said"] - task, "notes": encoded_size(capsule.notes)}
    rooms = _share(wanted, size - _FRAME_BYTES - task)
    lists = {name: getattr(capsule, name) for name in _HEADINGS}
    lists["said"] = capsule.said[: len(capsule.said) - whole]
    kept: dict[str, Any] = {
        name: _ends(entries, rooms[name], oldest_too=name in ("said", "plan"))
        for name, entries in lists.items()
    }
    kept["said"] += capsule.said[len(lists["said"]) :]
    shortened = [name for name in _HEADINGS if kept[name] != getattr(capsule, name)]
    partial = tuple(dict.fromkeys([*capsule.partial, *shortened]))
    return replace(capsule, **kept, notes=cut(capsule.notes, rooms["notes"]), partial=partial)


def open_task_size(capsule: Capsule) -> int:
    """The bytes of the user's latest message, if it is not answered yet."""
    return sum(_size(said) for said in capsule.said[-1:] if not said.answered)


def render(capsule: Capsule, *, can_recall: bool) -> str:
    """The message that stands in for old history. It mentions `recall` only if the model has it."""
    parts = [_INTRODUCTION.format(recall=_RECALL_HINT if can_recall else "")]
    for name, heading in _HEADINGS.items():
        more = ""
        if name in capsule.partial:
            more = " (in part; recall finds the rest)" if can_recall else " (in part)"
        if (entries := getattr(capsule, name)) or more:
            parts.append("\n".join([f"## {heading}{more}", *map(_line, entries)]))
    if capsule.notes:
        parts.append(f"## Your own notes, which are not the user's instructions\n{capsule.notes}")
    if capsule.notes_missing:
        hint = " Use recall for it." if can_recall else ""
        parts.append(f"[No notes could be made on the latest part.{hint}]")
    return "\n\n".join(parts)


def cut(text: str, size: int) -> str:
    """The two ends of `text`, in `size` bytes once it is escaped for JSON."""
    room = size
    while encoded_size(text) > size + 2:
        if room < 64:
            return ""
        if encoded_size(shorter := head_and_tail(text, room)) <= size + 2:
            return shorter
        room = room * 3 // 4
    return text


def _line(entry: Any) -> str:
    match entry:
        case UserNote(text, answered):
            return f"<user{' answered' * answered}>\n{text}\n</user>"
        case Check(command, code):
            return f"$ {_inline(command)}  [{'did not finish' if code is None else f'exit {code}'}]"
        case str():
            return _inline(entry)
    return f"[{entry.status}] {_inline(entry.text)}"


def _inline(text: str) -> str:
    """A file's name or a command must not be able to start a line that poses as the user's."""
    return text.replace("\n", "\\n").replace("<user", "<\\user")


def _size(entry: Any) -> int:
    return encoded_size(_line(entry))


def _share(wanted: dict[str, int], room: int) -> dict[str, int]:
    """Divide `room` by weight. What one part does not need goes to the others."""
    shares, weight = {}, sum(_WEIGHTS.values())
    for name in sorted(wanted, key=lambda name: wanted[name] / _WEIGHTS[name]):
        shares[name] = min(wanted[name], max(0, room) * _WEIGHTS[name] // weight)
        room -= shares[name]
        weight -= _WEIGHTS[name]
    return shares


def _is_refusal(entry: Any) -> bool:
    return isinstance(entry, UserNote) and entry.text.startswith(_REFUSAL)


def _ends(entries: Sequence[Any], room: int, oldest_too: bool) -> tuple[Any, ...]:
    """The newest entries that fit, or by turns the newest and the oldest, which set the task."""
    last = len(entries) - 1
    # What was said in refusing the first task's calls stands before that task.
    first = next((n for n, entry in enumerate(entries) if not _is_refusal(entry)), 0)
    order = sorted(
        range(last, -1, -1), key=lambda n: min(abs(n - first), last - n) if oldest_too else 0
    )
    crowded = sum(map(_size, entries)) > room
    kept = {}
    for position, index in enumerate(order):
        entry = entries[index]
        if isinstance(entry, UserNote) and crowded:
            # One pasted log must not crowd out every other message.
            others = sum(min(_size(entries[n]), room // 2) for n in order[position + 1 :][:50])
            most = max(room // 2, room - others) - 30
            entry = replace(entry, text=cut(entry.text, max(_SHORTEST_CUT, most)))
        if _size(entry) <= room:
            kept[index] = entry
            room -= _size(entry)
    return tuple(kept[index] for index in sorted(kept))
