"""Limits on a model's reply in a run or a completion that is served through a hub.

Such a reply must fit in the hub's events, and shares its process with the work of other apps.
"""

import asyncio
import contextlib
import gc
from collections.abc import Iterator
from contextvars import ContextVar

from soba.core.errors import ModelError
from soba.core.json_values import (
    MAX_JSON_VALUES,
    arguments_have_too_many_values,
    has_too_many_values,
)
from soba.models.wires.stream_parser import ModelStreamParser

MAX_REPLY_BYTES = 16 << 20

_OVER_SIZE = f"is over {MAX_REPLY_BYTES >> 20} MiB"
_MAX_CALLS = 1000
_MEASURE_EVERY_BYTES = 1 << 20
_COLLECT_AFTER_SECONDS = 1
_is_limited = ContextVar("replies_are_limited", default=False)


@contextlib.contextmanager
def limited_replies() -> Iterator[None]:
    """Apply the limits to every request made in this block, or in a task that it starts."""
    token = _is_limited.set(True)
    try:
        yield
    finally:
        _is_limited.reset(token)


class ReplyLimit:
    """Checks one reply as it arrives. Outside `limited_replies` it accepts anything.

    A reply that is past a limit raises a ModelError that is not retried.
    """

    def __init__(self, reader: ModelStreamParser) -> None:
        self._reader = reader
        self._applies = _is_limited.get()
        self._received = 0
        # The framing of a stream can be fifty times its content, so that alone proves nothing.
        self._measure_at = MAX_REPLY_BYTES

    def before_reading(self, document: bytes | str) -> None:
        """Check the response's next document, and what the reader has of the earlier ones."""
        if not self._applies:
            return
        if len(document) > MAX_REPLY_BYTES:
            raise self._refusal(_OVER_SIZE)
        if has_too_many_values(document):
            raise self._refusal(f"holds over {MAX_JSON_VALUES:,} JSON values")
        if len(self._reader.calls) > _MAX_CALLS:
            raise self._refusal(f"makes over {_MAX_CALLS:,} tool calls")
        if self._received > self._measure_at:
            self._measure_at = self._received + _MEASURE_EVERY_BYTES
            self._check_size()
        self._received += len(document)

    def after_reading(self) -> None:
        """Check the whole reply, before anything decodes its calls' arguments."""
        if not self._applies:
            return
        self._check_size()
        if len(calls := self._reader.calls) > _MAX_CALLS:
            raise self._refusal(f"makes over {_MAX_CALLS:,} tool calls")
        if arguments_have_too_many_values(["".join(call.arguments) for call in calls]):
            raise self._refusal(f"holds over {MAX_JSON_VALUES:,} JSON values")

    def _check_size(self) -> None:
        if self._reader.output_bytes() > MAX_REPLY_BYTES:
            raise self._refusal(_OVER_SIZE)

    def _refusal(self, problem: str) -> ModelError:
        self._reader.too_large = True
        # The error's traceback keeps the reply in a reference cycle. The collector goes by the
        # number of objects and not their size, so by itself it would let dozens of them pile up.
        asyncio.get_running_loop().call_later(_COLLECT_AFTER_SECONDS, gc.collect)
        return ModelError("bad_response", f"the model's reply {problem}, which is a hub's limit")
