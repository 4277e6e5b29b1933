"""Estimating the model requests that end with no report of their cost.

A budget must count these, or an app could spend without limit by cancelling each request just
before its end.
"""

import asyncio
from collections.abc import Callable

from soba.core.events import Emit, Event, ReasoningDelta, RetryNotice, TextDelta, UsageReported
from soba.core.protocols import Model, ModelReply, ModelRequest


class UsageEstimator:
    """Follows a run's requests and events, and charges each request that reports no cost."""

    def __init__(self, charge: Callable[[int, int], None]) -> None:
        """`charge` gets such a request's input tokens, and the bytes of text that came back."""
        self._charge = charge
        self._input_tokens = 0
        self._output_bytes = 0
        self._in_flight = False

    def request_started(self, input_tokens: int) -> None:
        """Note that a request of about this size may be on its way."""
        self._input_tokens, self._in_flight = input_tokens, True

    def observe(self, event: Event) -> None:
        """Take one of the run's events into account."""
        if isinstance(event, TextDelta | ReasoningDelta):
            self._output_bytes += len(event.text.encode())
        elif isinstance(event, UsageReported):
            self._settle(unreported=event.cost is None)
        elif isinstance(event, RetryNotice):
            self.end(cut_short=False)
            self._in_flight = True

    def end(self, *, cut_short: bool) -> None:
        """Close the current request. One that was refused before any text came is free."""
        self._settle(unreported=(cut_short and self._in_flight) or self._output_bytes > 0)

    def _settle(self, *, unreported: bool) -> None:
        output_bytes, self._output_bytes, self._in_flight = self._output_bytes, 0, False
        if unreported:
            self._charge(self._input_tokens, output_bytes)


class UsageEstimatingModel:
    """A wrapper around a model that tells a `UsageEstimator` of each request."""

    def __init__(
        self, model: Model, estimator: UsageEstimator, count_tokens: Callable[[ModelRequest], int]
    ) -> None:
        self._model = model
        self._estimator = estimator
        self._count_tokens = count_tokens

    @property
    def context_window(self) -> int:
        """The wrapped model's window, in tokens."""
        return self._model.context_window

    @property
    def max_output(self) -> int:
        """The wrapped model's limit on one reply, in tokens."""
        return self._model.max_output

    async def complete(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Get a reply. A request that is abandoned is charged, even if the run continues."""
        self._estimator.request_started(self._count_tokens(request))
        try:
            return await self._model.complete(request, emit)
        except BaseException as error:
            self._estimator.end(cut_short=isinstance(error, asyncio.CancelledError))
            raise
