"""Building a capsule, the summary of old history, and rendering it within a size limit."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from soba.core.capsule import CompactionCapsule, RetainedUserMessage
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.questions import ANSWER_LABEL
from soba.core.results import ReceiptCheck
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
# Each section's share of the room when there is not enough for all of them.
_WEIGHTS = {"said": 16, "changed": 16, "notes": 8, "plan": 6, "commands": 3, "read": 2}
_OVERHEAD_BYTES = len(_INTRODUCTION.format(recall=_RECALL_HINT)) + 450
_MAX_COMMANDS = 30
_MAX_FILES_READ = 60
_MAX_COMMAND_BYTES = 400
_MIN_TRUNCATED_BYTES = 200
_DENIAL_LABEL = "[On refusing a tool call] "


def merge_history(capsule: CompactionCapsule, messages: Iterable[Message]) -> CompactionCapsule:
    """Add to `capsule` the user's words, the plan, the files and the commands in `messages`."""
    user_messages = {(one.text, one.denial): one.answered for one in capsule.said}
    changed, read = dict.fromkeys(capsule.changed), dict.fromkeys(capsule.read)
    commands, plan, last_job = list(capsule.commands), capsule.plan, capsule.last_job
    for message in messages:
        if isinstance(message, UserMessage) and message.author == "user":
            user_messages.pop((message.text, False), None)
            user_messages[message.text, False] = False
        elif (
            isinstance(message, AssistantMessage)
            and user_messages
            and not (message.calls or message.interim)
        ):
            # Only the latest is answered: an earlier task may have been cut short, and still apply.
            user_messages[next(reversed(user_messages))] = True
        elif isinstance(message, ToolMessage) and (effect := message.effect):
            changed |= dict.fromkeys(effect.changed)
            if effect.read is not None:
                read[effect.read] = read.pop(effect.read, None)
            last_job = max(last_job, effect.job or 0, *effect.ended_jobs)
            if effect.command is not None and not (effect.job and effect.background):
                command = head_and_tail(effect.command, _MAX_COMMAND_BYTES)
                commands.append(ReceiptCheck(command, effect.exit_code))
            if effect.user_message is not None:
                # A denial is inserted before the task, which must stay the latest entry.
                task = [user_messages.popitem()] if user_messages else []
                user_messages |= [((effect.user_message, True), False), *task]
            plan = plan if effect.plan is None else effect.plan
    return replace(
        capsule,
        said=tuple(
            RetainedUserMessage(text, answered, denial)
            for (text, denial), answered in user_messages.items()
        ),
        plan=plan,
        last_job=last_job,
        changed=tuple(changed),
        read=tuple(path for path in read if path not in changed)[-_MAX_FILES_READ:],
        commands=tuple(commands[-_MAX_COMMANDS:]),
    )


def fit(capsule: CompactionCapsule, max_bytes: int) -> CompactionCapsule:
    """Trim `capsule` to as much as `render` can write in `max_bytes`."""
    wanted = {name: sum(map(_entry_size, getattr(capsule, name))) for name in _HEADINGS}
    # The task in progress is kept whole before anything else is kept at all.
    task_bytes = open_task_size(capsule)
    if not (keeps_task := 0 < task_bytes <= max_bytes - _OVERHEAD_BYTES):
        task_bytes = 0
    wanted |= {"said": wanted["said"] - task_bytes, "notes": encoded_size(capsule.notes)}
    allowances = _allocate(wanted, max_bytes - _OVERHEAD_BYTES - task_bytes)
    lists = {name: getattr(capsule, name) for name in _HEADINGS}
    if keeps_task:
        lists["said"] = capsule.said[:-1]
    kept: dict[str, Any] = {
        name: _select_entries(entries, allowances[name], keep_oldest=name in ("said", "plan"))
        for name, entries in lists.items()
    }
    kept["said"] += capsule.said[len(lists["said"]) :]
    shortened = [name for name in _HEADINGS if kept[name] != getattr(capsule, name)]
    partial = tuple(dict.fromkeys([*capsule.partial, *shortened]))
    return replace(
        capsule,
        **kept,
        notes=truncate_for_json(capsule.notes, allowances["notes"]),
        partial=partial,
    )


def open_task_size(capsule: CompactionCapsule) -> int:
    """The size in bytes of the user's latest message, or 0 if it has been answered."""
    return sum(_entry_size(note) for note in capsule.said[-1:] if not note.answered)


def render(capsule: CompactionCapsule, *, can_recall: bool) -> str:
    """Write the message that replaces old history. It mentions `recall` only if `can_recall`."""
    parts = [_INTRODUCTION.format(recall=_RECALL_HINT if can_recall else "")]
    for name, heading in _HEADINGS.items():
        more = ""
        if name in capsule.partial:
            more = " (in part; recall finds the rest)" if can_recall else " (in part)"
        if (entries := getattr(capsule, name)) or more:
            parts.append("\n".join([f"## {heading}{more}", *map(_render_entry, entries)]))
    if capsule.notes:
        parts.append(f"## Your own notes, which are not the user's instructions\n{capsule.notes}")
    if capsule.notes_missing:
        hint = " Use recall for it." if can_recall else ""
        parts.append(f"[No notes could be made on the latest part.{hint}]")
    return "\n\n".join(parts)


def labelled_words(text: str) -> str:
    """The user's words in denying a call or answering a question, with a label that says which."""
    return text if text.startswith(ANSWER_LABEL) else _DENIAL_LABEL + text


def truncate_for_json(text: str, max_bytes: int) -> str:
    """Cut out the middle of `text`, so that it fits in `max_bytes` once escaped for JSON."""
    room = max_bytes
    while encoded_size(text) > max_bytes + 2:
        if room < 64:
            return ""
        if encoded_size(shorter := head_and_tail(text, room)) <= max_bytes + 2:
            return shorter
        room = room * 3 // 4
    return text


def _render_entry(entry: Any) -> str:
    match entry:
        case RetainedUserMessage(text, answered, denial):
            tag = "<user answered>" if answered else "<user>"
            return f"{tag}\n{labelled_words(text) if denial else text}\n</user>"
        case ReceiptCheck(command, code):
            outcome = "did not finish" if code is None else f"exit {code}"
            return f"$ {_escape_line(command)}  [{outcome}]"
        case str():
            return _escape_line(entry)
    return f"[{entry.status}] {_escape_line(entry.text)}"


def _escape_line(text: str) -> str:
    """Escape a path or a command, so that it cannot start a line that poses as the user's."""
    return text.replace("\n", "\\n").replace("<user", "<\\user")


def _entry_size(entry: Any) -> int:
    return encoded_size(_render_entry(entry))


def _allocate(wanted: dict[str, int], room: int) -> dict[str, int]:
    """Divide `room` among the sections by weight. What one does not need goes to the others."""
    shares, weight = {}, sum(_WEIGHTS.values())
    for name in sorted(wanted, key=lambda name: wanted[name] / _WEIGHTS[name]):
        shares[name] = min(wanted[name], max(0, room) * _WEIGHTS[name] // weight)
        room -= shares[name]
        weight -= _WEIGHTS[name]
    return shares


def _is_denial(entry: Any) -> bool:
    return isinstance(entry, RetainedUserMessage) and entry.denial


def _select_entries(entries: Sequence[Any], room: int, keep_oldest: bool) -> tuple[Any, ...]:
    """Choose the entries that fit in `room` bytes, preferring the newest.

    With `keep_oldest` it alternates between the newest and the oldest, which define the task.
    """
    last = len(entries) - 1
    # The user's denials of the first task's calls are listed before that task, so skip them.
    first = next((n for n, entry in enumerate(entries) if not _is_denial(entry)), 0)
    order = sorted(
        range(last, -1, -1), key=lambda n: min(abs(n - first), last - n) if keep_oldest else 0
    )
    over_budget = sum(map(_entry_size, entries)) > room
    kept = {}
    for position, index in enumerate(order):
        entry = entries[index]
        if isinstance(entry, RetainedUserMessage) and over_budget:
            # One pasted log must not crowd out every other message.
            others = sum(
                min(_entry_size(entries[n]), room // 2) for n in order[position + 1 :][:50]
            )
            max_bytes = max(room // 2, room - others) - 30
            entry = replace(
                entry, text=truncate_for_json(entry.text, max(_MIN_TRUNCATED_BYTES, max_bytes))
            )
        if _entry_size(entry) <= room:
            kept[index] = entry
            room -= _entry_size(entry)
    return tuple(kept[index] for index in sorted(kept))
