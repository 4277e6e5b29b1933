"""Estimating the tokens in a request, without a tokenizer."""

from collections.abc import Iterable, Sequence

import msgspec

from soba.core.accounting import estimate_tokens
from soba.core.messages import AssistantMessage, Message
from soba.core.protocols import ModelRequest

_TOKENS_PER_MESSAGE = 24
_TOKENS_PER_CALL = 32
_TOKENS_PER_REASONING_BLOCK = 40
_TOKENS_PER_IMAGE = 1600
_TOKENS_PER_REQUEST = 100
_MAX_SCALE = 3


def encoded_size(value: object) -> int:
    """The size of `value` in bytes when it is encoded as JSON."""
    return len(msgspec.json.encode(value))


def _message_tokens(message: Message) -> int:
    size, framing = encoded_size(message.text), _TOKENS_PER_MESSAGE
    if isinstance(message, AssistantMessage):
        size += sum(encoded_size(call.arguments) + len(call.name) for call in message.calls)
        framing += _TOKENS_PER_CALL * len(message.calls)
        if message.echo:
            size += encoded_size(message.reasoning)
            framing += _TOKENS_PER_REASONING_BLOCK
    else:
        framing += _TOKENS_PER_IMAGE * len(message.images)
    return estimate_tokens(size) + framing


class TokenEstimator:
    """Estimates a conversation's tokens from its bytes, calibrated by the provider's counts."""

    def __init__(self) -> None:
        self.scale = 1.0
        """The factor by which the last estimate fell short of the provider's count, if it did."""
        self._last_count: tuple[int, int] | None = None
        """The estimate for the last request, and the provider's count of it."""
        self._cached_total: tuple[list[Message], int] = [], 0

    def estimate_messages(self, messages: Iterable[Message]) -> int:
        """Estimate the tokens in `messages` alone, without a system prompt or tools."""
        return int(self.scale * sum(map(_message_tokens, messages)))

    def estimate_request(
        self, request: ModelRequest, messages: Sequence[Message] | None = None
    ) -> int:
        """Estimate the tokens in `request`, with `messages` in place of its own if given."""
        return int(self.scale * self._unscaled(request, messages))

    def current_tokens(self, request: ModelRequest) -> int:
        """The best figure for `request`: the provider's last count plus an estimate of the rest."""
        raw = self._unscaled(request)
        if not self._last_count:
            return int(self.scale * raw)
        estimated, counted = self._last_count
        # Some servers count only what missed their cache, so never go below half the estimate.
        return max(counted + int(self.scale * (raw - estimated)), raw // 2)

    def record_count(self, request: ModelRequest, input_tokens: int) -> None:
        """Calibrate later estimates with the provider's token count for `request`."""
        estimated = self._unscaled(request)
        self._last_count = (estimated, input_tokens)
        self.scale = min(_MAX_SCALE, max(1, input_tokens / estimated))

    def discard_count(self) -> None:
        """Drop the provider's last count, which no longer applies once history is rewritten."""
        self._last_count = None

    def _unscaled(self, request: ModelRequest, messages: Sequence[Message] | None = None) -> int:
        fixed = estimate_tokens(encoded_size([request.system, request.tools]))
        fixed += _TOKENS_PER_REQUEST + _TOKENS_PER_MESSAGE * len(request.tools)
        messages = list(request.messages if messages is None else messages)
        # Each request extends the last, so only what is new needs measuring.
        earlier, total = self._cached_total
        if messages[: len(earlier)] != earlier:
            earlier, total = [], 0
        total += sum(map(_message_tokens, messages[len(earlier) :]))
        self._cached_total = messages, total
        return fixed + total
