"""A completion's way from the app's replica to the machine's, and back.

None of it is stored, and the bus may lose any message. So the replica that holds the machine's
connection numbers the pieces and says each second that it is still there, and a gap or a long
silence is an error, never a shorter answer.
"""

import contextlib
import struct
import time
from collections.abc import AsyncGenerator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.core.hub_protocol import CancelCompletion, CompletionChunk, StartCompletion
from soba.gateway.chat_completions import error_chunk
from soba.hub.bus import Bus, Overrun

_SILENCE_SECONDS = 10
_RECONNECT_SECONDS = 5
_UNREAD_BYTES = 8 << 20
_COUNT = struct.Struct("!I")
"""How many pieces came before. With nothing after it, this is only a sign of life."""


def of_connection(connection: str) -> str:
    return f"link.{connection}"


class _Order(Struct):
    type: str
    id: str = ""


class Carrier:
    """The machine's end: the completions that one connection has in hand."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.counts: dict[str, int] = {}

    def admits(self, message: bytes, *, full: bool) -> bool:
        """Whether an order from the bus goes to the machine. Runs come from the database alone."""
        order = msgspec.json.decode(message, type=_Order)
        if order.type == "complete":
            self.counts[order.id] = 0
            if full:
                refused = error_chunk(order.id, "The machine is reconnecting.", "draining", 503)
                self.pass_back(replace(refused, retry_after=_RECONNECT_SECONDS))
                return False
        elif order.type == "drop":
            self.counts.pop(order.id, None)
        return order.type in ("complete", "drop", "set_default")

    def pass_back(self, piece: CompletionChunk) -> None:
        """A machine can answer only for what it was given."""
        if (count := self.counts.pop(piece.id, None)) is not None:
            self._bus.send(f"piece.{piece.id}", _COUNT.pack(count) + msgspec.json.encode(piece))
            if not piece.ends:
                self.counts[piece.id] = count + 1

    def beat(self) -> None:
        for name, count in self.counts.items():
            self._bus.send(f"piece.{name}", _COUNT.pack(count))

    def close(self) -> None:
        """A completion is not sent again, so it is lost with the connection that carried it."""
        for name in list(self.counts):
            self.pass_back(gone(name))


def gone(name: str) -> CompletionChunk:
    return error_chunk(name, "The machine went away.", "machine_lost", 502)


async def relayed(
    bus: Bus, connection: str, order: StartCompletion
) -> AsyncGenerator[CompletionChunk, None]:
    """The app's end. While there is nothing new, an empty piece comes about once a second."""
    subject, count, heard, done = of_connection(connection), 0, time.monotonic(), False
    if not bus.reaches(subject):
        yield error_chunk(order.id, "This replica has no way to the machine.", "machine_lost", 502)
        return
    with bus.subscribe(f"piece.{order.id}", _UNREAD_BYTES) as news:
        bus.send(subject, msgspec.json.encode(order))
        try:
            with contextlib.suppress(_Gap):
                while time.monotonic() - heard < _SILENCE_SECONDS:
                    for message in (messages := await news.take(1)):
                        if _COUNT.unpack_from(message) != (count,):
                            raise _Gap
                        if data := message[_COUNT.size :]:
                            piece, count = (
                                msgspec.json.decode(data, type=CompletionChunk),
                                count + 1,
                            )
                            done = piece.ends
                            yield piece
                            if done:
                                return
                    yield CompletionChunk(order.id)
                    heard = time.monotonic() if messages else heard
            yield error_chunk(order.id, "The way to the machine was lost.", "machine_lost", 502)
        except Overrun:
            yield error_chunk(order.id, "The answer was read too slowly.", "overrun", 502)
        finally:
            if not done:
                bus.send(subject, msgspec.json.encode(CancelCompletion(order.id)))


class _Gap(Exception):
    pass
