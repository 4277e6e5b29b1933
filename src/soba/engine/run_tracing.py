"""Tracing a run if OpenTelemetry is in use, at no cost if it is not."""

from contextlib import AbstractContextManager, nullcontext

from soba.core.events import Emit
from soba.system import tracing


def traced(
    prompt: str, listener: Emit | None, *, is_child: bool = False, remote: bool = False
) -> AbstractContextManager[Emit | None]:
    """Return a context for a run, which gives the listener to use in place of `listener`.

    A child run's spans are made from its parent's events.
    """
    if is_child or not tracing.is_on():
        return nullcontext(listener)
    from soba.engine.run_spans import traced_run

    return traced_run(prompt, listener, remote=remote)
