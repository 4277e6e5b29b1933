"""The lines of a session log, besides the messages themselves."""

import contextlib

import msgspec
from msgspec import Struct

from soba.core.capsule import Capsule
from soba.core.messages import AgentThread, Message
from soba.core.models import CostClass
from soba.core.results import Result

VERSION = 1


class SessionHeader(Struct, frozen=True, tag_field="type", tag="session"):
    """The first line."""

    version: int
    id: str = ""
    workspace: str = ""
    created: str = ""
    title: str = ""


class RunBegan(Struct, frozen=True, tag_field="type", tag="run"):
    run_id: str
    time: str
    runtime: str
    model: str
    cost_class: CostClass | None = None


class ServedBy(Struct, frozen=True):
    """What served a session's last run."""

    runtime: str
    model: str
    cost_class: CostClass | None = None


class RunEnded(Struct, frozen=True, tag_field="type", tag="result"):
    run_id: str
    result: Result


class Checkpoint(Struct, frozen=True, tag_field="type", tag="checkpoint"):
    """The whole window after a compaction, so that resuming reads nothing before it."""

    messages: list[Message]
    capsule: Capsule | None = None
    """If there is one, the first message is made from it."""
    served_by: ServedBy | None = None


Entry = SessionHeader | RunBegan | RunEnded | Checkpoint | AgentThread | Message


class EntryLink(Struct, frozen=True):
    """The two fields that place a line in its log's tree. They follow the entry's own fields.

    An older line has neither. Its id is `@` and its offset in bytes, and its parent is the
    readable line before it.
    """

    entry_id: str | None = None
    parent_id: str | None = None
    """The entry that this one follows, or None for the first."""


def encode_entry(entry: Entry, link: EntryLink) -> msgspec.Raw:
    """An entry and its link as one JSON object."""
    return msgspec.Raw(msgspec.json.encode(entry)[:-1] + b"," + msgspec.json.encode(link)[1:])


def entry_id_of(line: bytes, offset: int) -> str:
    """The id of the readable line that starts `offset` bytes into its log."""
    with contextlib.suppress(msgspec.ValidationError):
        if stored := msgspec.json.decode(line, type=EntryLink).entry_id:
            return stored
    return f"@{offset}"


def served_after(entry: RunBegan | RunEnded, before: ServedBy | None) -> ServedBy:
    if isinstance(entry, RunBegan):
        return ServedBy(entry.runtime, entry.model, entry.cost_class)
    if before and before.runtime == entry.result.runtime:
        return ServedBy(before.runtime, entry.result.model, before.cost_class)
    return ServedBy(entry.result.runtime, entry.result.model)
