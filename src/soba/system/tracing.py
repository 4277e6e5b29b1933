"""Switching OpenTelemetry on, and carrying a trace from one process to the next.

Nothing here imports OpenTelemetry unless it is in use.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from soba.core.version import __version__

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

MISSING_EXTRA = "A collector is named, but no spans are exported without Soba's `otel` extra."

_SDK = "opentelemetry.sdk.trace"
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_TRACEPARENT = r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}"


def is_on() -> bool:
    """Whether this process may export spans, because it or its app has loaded the SDK."""
    return _SDK in sys.modules


def start_exporting(service: str) -> bool:
    """Export spans to the collector that the standard variables name, if they name one.

    Returns False if they do, and the `otel` extra is not installed.
    """
    is_refused = os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none"
    if is_refused or not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        return True
    import logging

    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        return False
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": service}))
    # While a collector is down, the exporter warns at each retry. One error a batch is enough.
    logging.getLogger(OTLPSpanExporter.__module__).setLevel(logging.ERROR)
    try:
        provider = TracerProvider(resource=resource)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        logging.getLogger("soba").warning("No spans are exported. Check OTEL_*: %s", error)
    else:
        trace.set_tracer_provider(provider)
    return True


def tracer() -> "Tracer":
    """Soba's tracer. Call it only if `is_on`."""
    from opentelemetry import trace

    return trace.get_tracer("soba", __version__)


def current_traceparent() -> str | None:
    """The W3C `traceparent` of the current span, if there is one."""
    if not is_on():
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    TraceContextTextMapPropagator().inject(headers := dict[str, str]())
    return headers.get("traceparent")


def valid_traceparent(value: str | None) -> str | None:
    """Return a `traceparent` from another process, or None if it is not one."""
    return value if value and re.fullmatch(_TRACEPARENT, value) else None


@contextlib.contextmanager
def continuing(traceparent: str | None) -> Iterator[None]:
    """Make the block's spans children of another process's span, or else the start of a trace."""
    if not is_on():
        yield
        return
    from opentelemetry import context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers = {"traceparent": traceparent} if traceparent else {}
    token = context.attach(TraceContextTextMapPropagator().extract(headers, context.Context()))
    try:
        yield
    finally:
        context.detach(token)


@contextlib.contextmanager
def server_span(name: str, traceparent: str | None) -> Iterator["Span | None"]:
    """Make a span for a request from another process, if spans are exported."""
    if not is_on():
        yield None
        return
    from opentelemetry.trace import SpanKind

    # An exception's text may quote the request.
    with (
        continuing(traceparent),
        tracer().start_as_current_span(
            name, kind=SpanKind.SERVER, record_exception=False, set_status_on_exception=False
        ) as span,
    ):
        yield span
