"""Ending a reply at a stop sequence, for a wire that has no field for one."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from soba.core.events import TextDelta
from soba.core.protocols import ModelReply
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.translation import ReplyParts

_MAX_SEQUENCES = 64
_MAX_LENGTH = 1000


class StopSequenceFilter:
    """Cuts one reply at the first of some sequences. With none, it changes nothing."""

    def __init__(self, sequences: Sequence[str]) -> None:
        """Raises InvalidRequest if they are too many or too long to look for in every delta."""
        self._sequences = list(filter(None, sequences))
        self._longest = max(map(len, self._sequences), default=0)
        if len(self._sequences) > _MAX_SEQUENCES or self._longest > _MAX_LENGTH:
            raise InvalidRequest(
                f"For this model, send at most {_MAX_SEQUENCES} `stop_sequences`, of at most "
                f"{_MAX_LENGTH:,} characters."
            )
        self.found: str | None = None
        """The sequence that ended the reply, once that has been read."""

    def apply(self, parts: ReplyParts) -> ReplyParts:
        """Return the parts up to the first sequence. The rest is still read, for its usage."""
        return self._filtered(parts) if self._sequences else parts

    async def _filtered(self, parts: ReplyParts) -> ReplyParts:
        held = ""  # the end of the text, which may be the start of a sequence
        async with contextlib.aclosing(parts):
            async for part in parts:
                if isinstance(part, ModelReply):
                    if held:
                        yield TextDelta(text=held)
                    text = self._cut(part.message.text)
                    message = replace(part.message, text=text, calls=(), echo=None)
                    yield replace(part, message=message, truncated=False) if self.found else part
                elif self.found:
                    continue
                elif isinstance(part, TextDelta):
                    text = self._cut(held + part.text)
                    end = len(text) if self.found else max(len(text) - self._longest + 1, 0)
                    held = text[end:]
                    if end:
                        yield TextDelta(text=text[:end])
                else:
                    yield part

    def _cut(self, text: str) -> str:
        """Return the text before the sequence that a model would complete first, if any."""
        starts = ((text.find(one), one) for one in self._sequences)
        ends = [(start + len(one), start, one) for start, one in starts if start >= 0]
        if not ends:
            return text
        _, start, self.found = min(ends)
        return text[:start]
