"""Reads back, from stored requests and events, the runs that a runtime has missed.

Messages are loaded before tool calls, and the newest first, so that in a long history what was
said is the last thing to be left out.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from soba.core.formatting import plural
from soba.core.input_files import INPUT_CALL_PREFIX
from soba.core.markdown import code_span
from soba.core.missed_runs import MissedRuns, PastCall, PastReply, PastRun
from soba.hub.machines import HOSTED
from soba.hub.runs import RunRow
from soba.hub.session_opening import load_first_run
from soba.hub.tables import events, runs

MAX_RUNS = 500
MAX_ITEM_BYTES = 1 << 20
"""The largest request or event that is loaded."""
MAX_KIND_BYTES = 2 << 20
"""The most that is loaded of each of three kinds: requests, replies and tool events."""
_MAX_SCANNED_EVENTS = 100_000
_CHECK_CALL_PREFIX = "check_"


class _Request(Struct):
    prompt: str
    images: list[Any] = []
    files: dict[str, Any] = {}

    def prompt_with_inputs(self) -> str:
        inputs = [*map(code_span, self.files)]
        if self.images:
            inputs.append(plural(len(self.images), "image"))
        if not inputs:
            return self.prompt
        note = f"This request came with {', '.join(inputs)}, which did not move with the session."
        return f"{self.prompt}\n\n[Soba: {note}]"


class _Event(Struct):
    """The fields of a `message`, `tool_started` or `tool_finished` event that history needs."""

    type: str
    seq: int
    text: str = ""
    final: bool = False
    call_id: str = ""
    name: str = ""
    arguments: dict[str, Any] = {}
    is_error: bool = False
    parent_run_id: str | None = None


def load_missed_runs(
    db: sa.Connection, run: RunRow, last_held: str | None = None
) -> MissedRuns | None:
    """Return what the place that `run` is assigned to lacks of its session, or None if nothing.

    `last_held` is the latest run that the place is known to hold, or "" if it holds none. By
    default it is the latest that acted there, as that one was given all the runs before it.
    """
    here = runs.c.machine_id == run.machine_id
    earlier = (runs.c.session_id == run.session_id) & runs.c.finished.is_not(None)
    held = here & runs.c.acted if last_held is None else runs.c.id == last_held
    since = db.scalar(
        sa.select(runs.c.created).where(earlier, held).order_by(runs.c.created.desc()).limit(1)
    )
    # A machine keeps the prompt of a run that did nothing, and may have done more than it reported.
    counts = runs.c.acted | (runs.c.dispatched & ~here & (runs.c.machine_id != HOSTED))
    query = sa.select(
        *runs.c["id", "machine_id", "status", "last_seq"],
        sa.func.length(runs.c.request).label("request_bytes"),
    ).where(earlier, counts, runs.c.created > (since or 0))
    found = db.execute(query.order_by(runs.c.created.desc()).limit(MAX_RUNS + 1)).all()
    if not found:
        return None

    kept = [one for one in found if one.request_bytes is not None]
    chosen = _newest_that_fit(kept)
    ids = [one.id for one in chosen]
    small = [one.id for one in chosen if one.request_bytes <= MAX_ITEM_BYTES]
    stored = sa.select(runs.c.id, runs.c.request).where(runs.c.id.in_(small))
    prompts = {
        run_id: msgspec.json.decode(request, type=_Request).prompt_with_inputs()
        for run_id, request in db.execute(stored.where(runs.c.request.is_not(None)))
    }
    # The `messages` that a session began with can make a request with a short prompt large.
    if chosen and chosen[-1].id not in prompts:
        first = load_first_run(db, run.session_id)
        if first.id == chosen[-1].id and first.messages and len(first.prompt) <= MAX_ITEM_BYTES:
            prompts[first.id] = first.prompt
    by_run: defaultdict[str, list[_Event]] = defaultdict(list)
    is_whole = len(prompts) == len(kept) and len(found) <= MAX_RUNS
    for types in (["message"], ["tool_started", "tool_finished"]):
        rows, has_all = _read_completed_events(db, ids, types)
        is_whole &= has_all
        for run_id, data in rows:
            try:
                by_run[run_id].append(msgspec.json.decode(data, type=_Event))
            except (ValueError, RecursionError):  # the hub stores a worker's events unchecked
                is_whole = False
    return MissedRuns(
        last_run=found[0].id,
        runs=tuple(
            PastRun(one.id, one.status, prompts.get(one.id), _steps(by_run[one.id]))
            for one in reversed(chosen)
        ),
        deleted=len(found) - len(kept),
        shortened=not is_whole,
        returning=since is not None,
        other_machine=any(one.machine_id != HOSTED for one in found),
    )


def _newest_that_fit(newest_first: Sequence[RunRow]) -> list[RunRow]:
    """The runs whose requests fit in the limit, and whose events are few enough to search."""
    chosen, size, scanned = [], 0, 0
    for run in newest_first[:MAX_RUNS]:
        if run.request_bytes <= MAX_ITEM_BYTES:
            size += run.request_bytes
        if size > MAX_KIND_BYTES or scanned > _MAX_SCANNED_EVENTS:
            break
        scanned += run.last_seq
        chosen.append(run)
    return chosen


def _read_completed_events(
    db: sa.Connection, run_ids: Sequence[str], types: Sequence[str]
) -> tuple[list[tuple[str, bytes]], bool]:
    """Return the runs' newest events of these types that fit, and whether that is all of them.

    Each is its run's id and its JSON, which must start with its type.
    """
    prefixes = [f'{{"type":"{name}"'.encode() for name in types]
    has_type = sa.or_(
        *(
            sa.func.substr(events.c.data, 1, len(one), type_=sa.LargeBinary) == one
            for one in prefixes
        )
    )
    size = sa.func.length(events.c.data)
    counted = sa.case((size <= MAX_ITEM_BYTES, size), else_=0)
    total = sa.func.sum(counted).over(order_by=(runs.c.created.desc(), events.c.seq.desc()))
    sized = (
        sa.select(events.c.run_id, events.c.seq, size.label("size"), total.label("total"))
        .add_columns(sa.func.count().over().label("matches"))
        .join_from(events, runs, runs.c.id == events.c.run_id)
        .where(events.c.run_id.in_(run_ids), has_type)
        .subquery()
    )
    # An event that is too large comes back without its data, so that it is known to be missing.
    data = sa.case((sized.c.size <= MAX_ITEM_BYTES, events.c.data))
    rows = db.execute(
        sa.select(events.c.run_id, data.label("data"), sized.c.matches)
        .join_from(
            sized, events, (events.c.run_id == sized.c.run_id) & (events.c.seq == sized.c.seq)
        )
        .where(sized.c.total <= MAX_KIND_BYTES)
    ).all()
    loaded = [(row.run_id, row.data) for row in rows if row.data]
    return loaded, not rows or len(loaded) == rows[0].matches


def _steps(stored: Iterable[_Event]) -> tuple[PastReply | PastCall, ...]:
    """A run's replies and calls in order, each call with its result."""
    steps: list[PastReply | PastCall] = []
    open_calls: dict[str, tuple[int, PastCall]] = {}
    for event in sorted(stored, key=lambda event: event.seq):
        # Neither a child run nor the run's check or files are part of the conversation.
        if event.parent_run_id or event.call_id.startswith((_CHECK_CALL_PREFIX, INPUT_CALL_PREFIX)):
            continue
        if event.type == "message":
            steps.append(PastReply(event.text, event.final))
        elif event.type == "tool_started":
            call = PastCall(event.name, msgspec.json.encode(event.arguments).decode())
            open_calls[event.call_id] = len(steps), call
            steps.append(call)
        elif event.call_id in open_calls:
            index, call = open_calls.pop(event.call_id)
            steps[index] = PastCall(call.name, call.arguments, event.text, event.is_error)
    return tuple(steps)
