"""The lines of a session log, besides the messages themselves."""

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


def served_after(entry: RunBegan | RunEnded, before: ServedBy | None) -> ServedBy:
    if isinstance(entry, RunBegan):
        return ServedBy(entry.runtime, entry.model, entry.cost_class)
    if before and before.runtime == entry.result.runtime:
        return ServedBy(before.runtime, entry.result.model, before.cost_class)
    return ServedBy(entry.result.runtime, entry.result.model)
