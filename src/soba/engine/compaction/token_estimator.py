"""How many tokens a request holds, with no tokenizer."""

from collections.abc import Iterable, Sequence

import msgspec

from soba.core.accounting import estimate_tokens
from soba.core.messages import AssistantMessage, Message
from soba.core.protocols import ModelRequest

_PER_MESSAGE = 24
_PER_CALL = 32
_PER_IMAGE = 1600
_PER_REQUEST = 100
_MOST_SCALE = 3


def encoded_size(value: object) -> int:
    return len(msgspec.json.encode(value))


def _estimate(message: Message) -> int:
    size, framing = encoded_size(message.text), _PER_MESSAGE
    if isinstance(message, AssistantMessage):
        size += sum(encoded_size(call.arguments) + len(call.name) for call in message.calls)
        size += encoded_size(message.reasoning) if message.echo else 0
        framing += _PER_CALL * len(message.calls)
    else:
        framing += _PER_IMAGE * len(message.images)
    return estimate_tokens(size) + framing


class TokenEstimator:
    """The provider's last count, plus an estimate for what came since."""

    def __init__(self) -> None:
        self.scale = 1.0
        """How much the estimate has been seen to fall short."""
        self._counted: tuple[int, int] | None = None
        """The estimate for the last request, and the provider's count of it."""
        self._measured: tuple[list[Message], int] = [], 0

    def of(self, messages: Iterable[Message]) -> int:
        return int(self.scale * sum(map(_estimate, messages)))

    def estimate(self, request: ModelRequest, messages: Sequence[Message] | None = None) -> int:
        """For `request`, or for the same with other `messages`."""
        return int(self.scale * self._unscaled(request, messages))

    def effective(self, request: ModelRequest) -> int:
        raw = self._unscaled(request)
        if not self._counted:
            return int(self.scale * raw)
        estimated, counted = self._counted
        # Some servers count only what missed their cache, so no count is believed below half.
        return max(counted + int(self.scale * (raw - estimated)), raw // 2)

    def note(self, request: ModelRequest, input_tokens: int) -> None:
        estimated = self._unscaled(request)
        self._counted = (estimated, input_tokens)
        self.scale = min(_MOST_SCALE, max(1, input_tokens / estimated))

    def forget(self) -> None:
        """The history has been rewritten, so the last count no longer describes its start."""
        self._counted = None

    def _unscaled(self, request: ModelRequest, messages: Sequence[Message] | None = None) -> int:
        fixed = estimate_tokens(encoded_size([request.system, request.tools]))
        fixed += _PER_REQUEST + _PER_MESSAGE * len(request.tools)
        messages = list(request.messages if messages is None else messages)
        # Each request extends the last, so only what is new needs measuring.
        earlier, total = self._measured
        if messages[: len(earlier)] != earlier:
            earlier, total = [], 0
        total += sum(map(_estimate, messages[len(earlier) :]))
        self._measured = messages, total
        return fixed + total
