"""Run records: what was done, what was approved and how it ended, one file for each run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from soba.core import events
from soba.core.clock import event_time, now
from soba.core.errors import SessionError
from soba.store.journal import AppendOnlyJournal

VERSION = 1

_PROGRAM = re.compile(r"\s*([\w./+-]{1,60})(?:\s|$)")
_SAFE_NAME = re.compile(r"[\w.-]{1,80}")


class _RecordedResult(msgspec.Struct):
    status: str = ""
    cost: float | None = None


class _RecordLine(msgspec.Struct):
    """The fields that readers rely on. A line in which one has another type is damaged."""

    type: str
    time: Annotated[str, msgspec.Meta(pattern=r"^[12]\d{3}-")] = ""
    workspace: str = ""
    request: dict[str, Any] = {}
    result: _RecordedResult = msgspec.field(default_factory=_RecordedResult)


class RunRecorder:
    """Writes one run's events to its record file.

    Unless `full` is set, only an allow-list of metadata fields is kept.
    """

    def __init__(
        self,
        folder: Path,
        run_id: str,
        prompt: str,
        *,
        full: bool,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """`labels` is the run's `metadata`, which is kept at either level of logging."""
        self.journal = AppendOnlyJournal(folder / f"{run_id}.jsonl")
        self._full = full
        header: dict[str, Any] = {
            "type": "record",
            "version": VERSION,
            "run_id": run_id,
            "time": now(),
        }
        content = {"logging": "full", "prompt": prompt} if full else {"logging": "metadata"}
        if labels:
            header["metadata"] = dict(labels)
        self.journal.append(header | content)

    def write(self, event: events.Event) -> None:
        """Add an event to the record, which is closed after `run_finished`."""
        inner = event.event if isinstance(event, events.ChildEvent) else event
        if isinstance(inner, events.PREVIEW_EVENTS) or getattr(inner, "code", "") == "progress":
            return
        fields = msgspec.to_builtins(event) if self._full else _metadata(event)
        if fields is not None:
            fields.pop("run_id", None)
            self.journal.append({"type": event.type, "seq": event.seq, "time": event.time} | fields)
        if isinstance(event, events.RunFinished):
            self.journal.close()

    def write_late(self, contact: events.HostContacted) -> None:
        """Add a host that a background command has contacted since the run ended."""
        self.journal.append(
            {"type": contact.type, "time": event_time()} | _pick(contact, "call_id", "host", "port")
        )
        self.journal.close()


def _metadata(event: events.Event) -> dict[str, Any] | None:
    """The fields of an event that a metadata-only record keeps, or None to omit the event."""
    match event:
        case events.ToolStarted():
            return {"call_id": event.call_id, "name": _safe_name(event.name)} | _path_or_program(
                event.arguments
            )
        case events.ToolFinished():
            flags = [name for name in ("skipped", "denied") if getattr(event, name)]
            fields = _pick(event, "call_id", "is_error", "exit_code", *flags)
            return fields | {"name": _safe_name(event.name)}
        case events.ApprovalRequested(request=request):
            key = {"edit": "path", "command": "command"}.get(request.kind, "")
            asked = _pick(request, "tool", "kind") | _path_or_program({key: request.subject})
            if request.host:
                asked["host"] = request.host
            return {"call_id": event.call_id, "request": asked}
        case events.ChildEvent() if (inner := _metadata(event.event)) is not None:
            return _pick(event, "call_id", "agent") | {"event": {"type": event.event.type} | inner}
        case events.HostContacted():
            return _pick(event, "call_id", "host", "port")
        case events.ApprovalResolved():
            return _pick(event, "call_id", "allowed")
        case events.Notice():
            return _pick(event, "code", "level")
        case events.RunFinished(result=result):
            kept = _pick(
                result, "status", "usage", "cost", "session_id", "runtime", "model", "changed"
            ) | _pick(result, "verified", "changed_tests", "cost_estimated")
            checks = [
                _path_or_program({"command": check.command})
                | {"exit_code": check.exit_code}
                | ({"exit_code_hidden": True} if check.exit_code_hidden else {})
                for check in result.checks
            ]
            # A provider's message can quote the request.
            error = result.error and {"code": result.error.code}
            kept |= _pick(result, "runtimes") if result.runtimes else {}
            return {"result": kept | {"error": error, "checks": checks}}
        case (
            events.RunStarted()
            | events.Routed()
            | events.UsageReported()
            | events.CompactionStarted()
            | events.CompactionFinished()
        ):
            return dict(msgspec.to_builtins(event))
    return None


def _pick(value: object, *names: str) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _safe_name(name: str) -> str:
    return name if _SAFE_NAME.fullmatch(name) else "?"


def _path_or_program(arguments: dict[str, Any]) -> dict[str, str]:
    """Extract a call's path, or only its program, as a command line can be a whole script."""
    if isinstance(path := arguments.get("path"), str):
        return {"path": path[:500].partition("\n")[0]}
    found = _PROGRAM.match(str(arguments.get("command", "")))
    return {"program": found[1]} if found else {}


def read_record(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a run record's entries, the header first, and skip damaged lines.

    Raises SessionError if a newer Soba wrote the record.
    """
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, RecursionError):
                entry = msgspec.json.decode(line, type=dict[str, Any])
                if entry.get("version", VERSION) > VERSION:
                    raise SessionError(f"{path} was written by a newer Soba. Update Soba.")
                msgspec.convert(entry, _RecordLine)
                yield entry
