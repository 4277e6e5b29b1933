"""Decodes what a worker sends, within limits that keep one machine from exhausting the hub."""

import contextlib

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core.hub_protocol import (
    CompletionChunk,
    Count,
    EventsAck,
    Id,
    WorkerMessage,
    WorkerStatus,
)
from soba.core.json_values import MAX_JSON_VALUES, has_too_many_values
from soba.gateway.error_chunks import error_chunk
from soba.hub import event_batches, runs
from soba.hub.state import Hub

_MAX_STATUS_BYTES = 2 << 20
_MAX_CHUNK_BYTES = 8 << 20
"""As much as the relay holds for an app."""
_MAX_VALUES = 2 * MAX_JSON_VALUES
"""Room for the largest tool call that a run may make, in a batch that is otherwise full."""


class OversizedBatch(Struct, frozen=True, tag="events"):
    """An `EventBatch` that holds too many values to decode."""

    run: Id
    attempt: Count


class _OversizedChunk(Struct, frozen=True, tag="piece"):
    id: Id


_decode = msgspec.json.Decoder(WorkerMessage).decode
_decode_oversized = msgspec.json.Decoder(OversizedBatch | _OversizedChunk).decode


def decode_worker_message(data: bytes | str) -> WorkerMessage | OversizedBatch | None:
    """Decode a message, or return None for one that is unknown, malformed or to be ignored.

    A chunk that is past a limit becomes the error that ends its completion.
    """
    with contextlib.suppress(ValueError, RecursionError):
        if has_too_many_values(data, _MAX_VALUES):
            header: OversizedBatch | _OversizedChunk = _decode_oversized(data)
            if isinstance(header, OversizedBatch):
                return header
            return _refused_chunk(header.id, f"holds over {_MAX_VALUES:,} JSON values")
        found: WorkerMessage = _decode(data)
        if isinstance(found, CompletionChunk) and len(data) > _MAX_CHUNK_BYTES:
            refused = _refused_chunk(found.id, f"is over {_MAX_CHUNK_BYTES >> 20} MiB in one piece")
            return replace(refused, cost=found.cost, used=found.used)
        # A run's row takes names from it, and PostgreSQL's text cannot hold a NUL.
        if not isinstance(found, WorkerStatus) or (
            len(data) <= _MAX_STATUS_BYTES and rb"\u0000" not in msgspec.json.encode(found)
        ):
            return found
    return None


def _refused_chunk(completion_id: str, problem: str) -> CompletionChunk:
    return error_chunk(completion_id, f"The model's answer {problem}.", "bad_response", 502)


async def refuse_batch(hub: Hub, machine_id: str, batch: OversizedBatch) -> EventsAck:
    """Fail the batch's run, and return the acknowledgement that stops it on the machine."""
    await hub.previews.release_machine(machine_id)
    ended = await hub.db.run_with_retry(_refuse, machine_id, batch)
    hub.notify_changed(ended, to_machine=False)
    hub.count_finished(ended)
    return EventsAck(batch.run, batch.attempt, 0, over=True)


def _refuse(db: sa.Connection, machine_id: str, batch: OversizedBatch) -> list[runs.RunRow]:
    run = runs.find_and_lock(db, batch.run)
    if not run or (run.machine_id, run.attempt) != (machine_id, batch.attempt):
        return []
    event_batches.refuse_events(db, run, f"they hold over {_MAX_VALUES:,} JSON values")
    return [runs.find(db, run.id)] if run.finished is None else []
