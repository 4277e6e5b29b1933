"""Relays a chat completion between the app's replica and the replica that its machine is on.

Nothing is stored, and the bus may lose any message. So the machine's replica numbers the chunks and
sends a heartbeat each second, and a gap or a long silence becomes an error, never a shorter answer.
"""

import contextlib
import struct
import time
from collections.abc import AsyncGenerator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.core.hub_protocol import CancelCompletion, CompletionChunk, StartCompletion
from soba.gateway.error_chunks import busy_chunk, error_chunk
from soba.hub.bus import BusQueueOverflow, MessageBus

_SILENCE_TIMEOUT_SECONDS = 10
_RECONNECT_SECONDS = 5
_MAX_UNREAD_BYTES = 8 << 20
_SEQUENCE_HEADER = struct.Struct("!I")
"""The number of chunks sent earlier. A message with only this header is a heartbeat."""


def connection_subject(connection: str) -> str:
    """Return the bus subject for messages to one worker connection."""
    return f"link.{connection}"


class MessageHeader(Struct):
    """The fields that the relay reads in a message to a machine."""

    type: str
    id: str = ""


read_header = msgspec.json.Decoder(MessageHeader).decode


class CompletionRelay:
    """The machine's side of the relay: tracks the completions in progress on one connection."""

    def __init__(self, bus: MessageBus) -> None:
        self._bus = bus
        self.chunk_counts: dict[str, int] = {}
        self.max_completions: int | None = None
        """The limit to keep for a worker whose own refusal would look like a failure."""

    def should_forward(self, header: MessageHeader, *, draining: bool) -> bool:
        """Track a message from the bus, and return whether to send it to the machine.

        A new completion is refused while `draining`. Messages about runs are never forwarded,
        because those come only from the database.
        """
        if header.type == "complete":
            self.chunk_counts[header.id] = 0
            if draining:
                refused = error_chunk(header.id, "The machine is reconnecting.", "draining", 503)
                self.send_chunk(replace(refused, retry_after=_RECONNECT_SECONDS))
                return False
            if self.max_completions and len(self.chunk_counts) > self.max_completions:
                self.send_chunk(busy_chunk(header.id, "It has too many completions waiting."))
                return False
        elif header.type == "drop":
            self.chunk_counts.pop(header.id, None)
        return header.type in ("complete", "drop", "set_default", "detect")

    def send_chunk(self, chunk: CompletionChunk) -> None:
        """Number a chunk and send it to the app's replica.

        A chunk of a completion that this machine was not given is dropped.
        """
        if (count := self.chunk_counts.pop(chunk.id, None)) is not None:
            self._bus.send(
                f"piece.{chunk.id}", _SEQUENCE_HEADER.pack(count) + msgspec.json.encode(chunk)
            )
            if not chunk.ends:
                self.chunk_counts[chunk.id] = count + 1

    def heartbeat(self) -> None:
        """Tell the app's replica that each completion in progress is still alive."""
        for completion_id, count in self.chunk_counts.items():
            self._bus.send(f"piece.{completion_id}", _SEQUENCE_HEADER.pack(count))

    def close(self) -> None:
        """Fail every completion in progress. None is sent again on a new connection."""
        for completion_id in list(self.chunk_counts):
            self.send_chunk(machine_lost_chunk(completion_id))


def machine_lost_chunk(completion_id: str) -> CompletionChunk:
    """Return the error that ends a completion whose machine has disconnected."""
    return error_chunk(completion_id, "The machine went away.", "machine_lost", 502)


async def request_completion(
    bus: MessageBus, connection: str, start: StartCompletion
) -> AsyncGenerator[CompletionChunk, None]:
    """Start a completion on a worker's connection, and yield its chunks.

    This is the app's side of the relay. While nothing arrives, it yields an empty chunk about once
    a second.
    """
    subject, count, last_received, done = connection_subject(connection), 0, time.monotonic(), False
    if not bus.can_reach(subject):
        yield error_chunk(start.id, "This replica has no way to the machine.", "machine_lost", 502)
        return
    with bus.subscribe(f"piece.{start.id}", _MAX_UNREAD_BYTES) as subscription:
        bus.send(subject, msgspec.json.encode(start))
        try:
            with contextlib.suppress(_MissedChunk):
                while time.monotonic() - last_received < _SILENCE_TIMEOUT_SECONDS:
                    for message in (messages := await subscription.receive(1)):
                        if _SEQUENCE_HEADER.unpack_from(message) != (count,):
                            raise _MissedChunk
                        if data := message[_SEQUENCE_HEADER.size :]:
                            chunk = msgspec.json.decode(data, type=CompletionChunk)
                            count += 1
                            done = chunk.ends
                            yield chunk
                            if done:
                                return
                    yield CompletionChunk(start.id)
                    last_received = time.monotonic() if messages else last_received
            yield error_chunk(start.id, "The way to the machine was lost.", "machine_lost", 502)
        except BusQueueOverflow:
            yield error_chunk(start.id, "The answer was read too slowly.", "overrun", 502)
        finally:
            if not done:
                bus.send(subject, msgspec.json.encode(CancelCompletion(start.id)))


class _MissedChunk(Exception):
    """The sequence numbers show that the bus lost a chunk."""
