"""Turns a run's events into spans, under OpenTelemetry's conventions for generative AI.

Import it only if `tracing.is_on`.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from soba.core import events
from soba.core.events import Emit, Event
from soba.core.results import Result, Usage
from soba.system import tracing

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "claude-code": "anthropic",
    "codex": "openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
"""The conventions' names for the runtimes whose ids differ from them."""


@contextlib.contextmanager
def traced_run(prompt: str, listener: Emit | None, *, remote: bool = False) -> Iterator[Emit]:
    """Make a run's span the current one, and give the listener that must get the run's events.

    A `remote` run gets only that span, as the process that serves it makes those of its steps.
    """
    with tracing.tracer().start_as_current_span(
        "invoke_agent soba",
        kind=SpanKind.CLIENT if remote else SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "soba"},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        spans = _RunSpans(span, prompt)

        def observe(event: Event) -> None:
            spans.observe_run(event)
            if not remote:
                spans.observe_step(event)
            if listener:
                listener(event)

        try:
            yield observe
        except BaseException as error:
            _mark_failed(span, getattr(error, "code", None) or type(error).__name__)
            raise
        finally:
            spans.end_tools()


class _RunSpans:
    """The spans of one run. A request's lasts from the end of the last step to its usage."""

    def __init__(self, span: Span, prompt: str) -> None:
        self._span = span
        self._parent = trace.set_span_in_context(span)
        self._with_content = os.environ.get(_CONTENT_VARIABLE, "").lower() == "true"
        self._model: dict[str, str] = {}
        self._tools: dict[str, Span] = {}
        self._children: dict[str, _RunSpans] = {}
        self._repeats_childs_usage = False
        """Whether the next `usage` event is the parent's copy of a child's."""
        self._step_ended = time.time_ns()
        if prompt:
            self._add_content(span, "gen_ai.input.messages", [_message("user", prompt)])

    def observe_run(self, event: Event) -> None:
        """Note what an event says about the run as a whole."""
        if isinstance(event, events.RunStarted):
            self._span.set_attribute("soba.run.id", event.run_id)
            self._span.set_attribute("gen_ai.conversation.id", event.session_id)
        elif isinstance(event, events.Routed):
            self._span.set_attribute("soba.cost_class", event.cost_class)
        elif isinstance(event, events.RunFinished):
            self._record_result(event.result)
        if isinstance(event, events.RunStarted | events.Routed):
            self._model = _model_attributes(event)
            self._span.set_attributes(self._model)

    def observe_step(self, event: Event) -> None:
        """Start or end the span of a request or a tool call."""
        if isinstance(event, events.ChildEvent):
            self._observe_child(event)
        elif isinstance(event, events.UsageReported) and self._repeats_childs_usage:
            self._repeats_childs_usage = False
        elif isinstance(event, events.UsageReported):
            span = self._start_request()
            span.set_attributes(_usage_attributes(event.usage, event.cost))
            self._end_step(span)
        elif isinstance(event, events.RetryNotice):
            _mark_failed(span := self._start_request(), "retry")
            self._end_step(span)
        elif isinstance(event, events.ToolStarted):
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": event.name,
                "gen_ai.tool.call.id": event.call_id,
            }
            self._tools[event.call_id] = span = tracing.tracer().start_span(
                f"execute_tool {event.name}", self._parent, attributes=attributes
            )
            self._add_content(span, "gen_ai.tool.call.arguments", event.arguments)
        elif isinstance(event, events.ToolFinished) and event.call_id in self._tools:
            span = self._tools.pop(event.call_id)
            self._add_content(span, "gen_ai.tool.call.result", event.text)
            if event.is_error:
                _mark_failed(span, "tool_error")
            self._end_step(span)

    def end_tools(self) -> None:
        """End the spans of calls whose end was never reported."""
        while self._tools:
            self._tools.popitem()[1].end()

    def _observe_child(self, child: events.ChildEvent) -> None:
        """Give a sub-agent's run a span below that of its call, with spans for its steps."""
        event = child.event
        if isinstance(event, events.RunStarted):
            span = tracing.tracer().start_span(
                f"invoke_agent {child.agent}",
                trace.set_span_in_context(self._tools.get(child.call_id, self._span)),
                attributes={
                    "gen_ai.operation.name": "invoke_agent",
                    "gen_ai.agent.name": child.agent,
                },
            )
            self._children[event.run_id] = _RunSpans(span, "")
        spans = self._children[event.run_id]
        spans.observe_run(event)
        spans.observe_step(event)
        self._repeats_childs_usage = isinstance(event, events.UsageReported)
        if isinstance(event, events.RunFinished):
            self._children.pop(event.run_id).end_tools()
            spans._span.end()

    def _start_request(self) -> Span:
        return tracing.tracer().start_span(
            f"chat {self._model.get('gen_ai.request.model')}",
            self._parent,
            SpanKind.CLIENT,
            {"gen_ai.operation.name": "chat", **self._model},
            start_time=self._step_ended,
        )

    def _end_step(self, span: Span) -> None:
        self._step_ended = time.time_ns()
        span.end(self._step_ended)

    def _record_result(self, result: Result) -> None:
        self._span.set_attributes(_usage_attributes(result.usage, result.cost))
        self._span.set_attribute("soba.run.status", result.status)
        self._span.set_attribute("gen_ai.response.model", result.model)
        finish_reason = "stop" if result.status == "completed" else "error"
        answer = _message("assistant", result.text) | {"finish_reason": finish_reason}
        self._add_content(self._span, "gen_ai.output.messages", [answer])
        if result.error:  # its message may quote the run
            _mark_failed(self._span, result.error.code)

    def _add_content(self, span: Span, name: str, content: Any) -> None:
        if self._with_content:
            text = content if isinstance(content, str) else msgspec.json.encode(content).decode()
            span.set_attribute(name, text)


def _model_attributes(event: events.RunStarted | events.Routed) -> dict[str, str]:
    return {
        "gen_ai.provider.name": _PROVIDER_NAMES.get(event.runtime, event.runtime),
        "gen_ai.request.model": event.model,
        "soba.runtime": event.runtime,
    }


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def _usage_attributes(usage: Usage, cost: float | None) -> dict[str, float]:
    attributes: dict[str, float] = {} if cost is None else {"soba.cost": cost}
    if usage != Usage():  # or else the provider has reported none
        attributes |= {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        }
    return attributes


def _mark_failed(span: Span, error_type: object) -> None:
    span.set_attribute("error.type", str(error_type))
    span.set_status(StatusCode.ERROR)
