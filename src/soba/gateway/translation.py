"""Sending a `GatewayRequest` on a model's own wire."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.events import Event, ReasoningDelta, TextDelta
from soba.core.models import Reasoning, ReasoningEffort, ReasoningSupport, ReasoningToggle
from soba.core.protocols import ModelReply, ModelRequest
from soba.gateway.model_call import ModelCall
from soba.gateway.request import GatewayRequest
from soba.models import reasoning
from soba.models.reply_limits import limited_replies
from soba.models.request_settings import RequestSettings
from soba.models.wires import load_wire

ReplyPart = TextDelta | ReasoningDelta | ModelReply
ReplyParts = AsyncGenerator[ReplyPart, None]
"""A reply's deltas if the request is streamed, and then always the whole reply, with its calls.

A stream's deltas add up to the reply's text and reasoning.
"""

_OLLAMA_OPTIONS = ("top_p", "top_k", "stop", "seed", "frequency_penalty", "presence_penalty")


class UntranslatableRequest(ModelError):
    """The model's wire cannot express a field, and dropping it would change the answer."""

    def __init__(self, fields: str) -> None:
        super().__init__(
            "rejected", f"This model's wire cannot take the request: it has no {fields}."
        )


async def translate(call: ModelCall, request: GatewayRequest) -> ReplyParts:
    """Have the model reply to a request, on whichever wire it uses. Raises ModelError."""
    sent, settings = _for_wire(request, call.client.request_settings, call.runtime.info.reasoning)
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    call.used.reader = reader = load_wire(settings.wire).Reader(settings, queue.put_nowait)
    with limited_replies():
        task = asyncio.create_task(call.client.send(settings, sent, reader))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while event := await queue.get():
            if request.stream and isinstance(event, TextDelta | ReasoningDelta):
                yield event
        reply = task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])
    yield reply


def _for_wire(
    request: GatewayRequest, settings: RequestSettings, support: ReasoningSupport | None
) -> tuple[ModelRequest, RequestSettings]:
    allowed = request.tool_choice.allowed
    tools = [tool for tool in request.tools if allowed is None or tool.name in allowed]
    sent = _reasoning(request.reasoning, settings, support)
    fixed = reasoning.refuses_temperature(sent, settings.wire, settings.dialect)
    return ModelRequest(request.system, request.messages, tools), replace(
        settings,
        max_output=request.max_output or settings.max_output,
        temperature=None if fixed else request.temperature,
        reasoning=sent,
        compact_threshold=None,
        extra=_extra_fields(request, settings),
    )


def _reasoning(
    wanted: Reasoning, settings: RequestSettings, support: ReasoningSupport | None
) -> Reasoning:
    # Where the levels are unknown, as in Ollama's listing, the app's level is sent as it is.
    if not support or (settings.wire == "ollama" and support.control == "toggle"):
        return wanted
    can_turn_off = ReasoningToggle(False) in reasoning.supported_choices(support)
    if wanted == ReasoningEffort("none") and can_turn_off:
        return ReasoningToggle(False)
    return reasoning.resolve_reasoning(wanted, support, settings.wire, settings.dialect)[0]


def _extra_fields(request: GatewayRequest, settings: RequestSettings) -> dict[str, Any]:
    """Map what a ModelRequest cannot hold to the wire's own fields."""
    requested = {k: v for k, v in request.sampling.items() if v and (k, v) != ("top_p", 1)}
    output = request.output
    extra: dict[str, Any] = {}
    if settings.wire == "ollama":
        requested |= {key: 0 for key in ("seed", "top_p") if request.sampling.get(key) == 0}
        extra["options"] = {key: requested.pop(key) for key in _OLLAMA_OPTIONS if key in requested}
        if output:
            extra["format"], output = "json" if output.schema is None else output.schema, None
    elif settings.wire == "anthropic":
        if "stop" in requested:
            extra["stop_sequences"] = requested.pop("stop")
        if output and output.schema is not None:
            extra["output_config"] = {"format": {"type": "json_schema", "schema": output.schema}}
            output = None
    missing = [*requested, *(["response_format"] if output else [])]
    if request.tool_choice.required:
        missing.append("tool_choice")
    if missing:
        raise UntranslatableRequest(", ".join(missing))
    return extra
