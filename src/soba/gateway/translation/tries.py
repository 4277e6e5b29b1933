"""Asking a model until its reply meets the request's `tool_choice`."""

import contextlib
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from soba.config.presets import LOCAL_SERVERS
from soba.core.events import ReasoningDelta, TextDelta
from soba.core.models import FREE
from soba.core.protocols import ModelReply
from soba.gateway.forced_calls import REMINDERS, NoToolCall
from soba.gateway.model_call import ModelCall
from soba.gateway.request import GatewayRequest
from soba.gateway.translation.errors import RefusedReply
from soba.gateway.translation.sender import ReplyPart as ReplyPart
from soba.gateway.translation.sender import RequestSender
from soba.gateway.translation.tool_choice import check_tool_choice, permitted_tools

ReplyParts = AsyncGenerator[ReplyPart, None]
"""A reply's deltas if the request is streamed, and then always the whole reply, with its calls.

A stream's deltas add up to the reply's text and reasoning.
"""


async def translate(call: ModelCall, request: GatewayRequest) -> ReplyParts:
    """Have the model reply to a request, on whichever wire it uses.

    The reply's usage is that of all its tries. Raises InvalidRequest or ModelError.
    """
    check_tool_choice(request)
    try:
        async with contextlib.aclosing(_last_try(call, request)) as parts:
            async for part in parts:
                if isinstance(part, ModelReply):
                    yield _with_earlier_usage(call, part)
                elif request.stream:
                    yield part
    except RefusedReply as error:
        error.reply = _with_earlier_usage(call, error.reply)
        raise


async def _last_try(call: ModelCall, request: GatewayRequest) -> ReplyParts:
    """Make the tries that the request needs, and yield the parts of the one that serves it."""
    sender, held = RequestSender(call, request), None
    if request.tool_choice.required:
        held = await _forced_call(call, sender)
    elif _output_format_blocks_calls(call, request):
        held = await _whole_reply(sender, "")
        if not held.message.calls:
            held = None
            call.used.end_try(call.runtime)
    if held:
        if held.message.reasoning:
            yield ReasoningDelta(text=held.message.reasoning)
        if held.message.text:
            yield TextDelta(text=held.message.text)
        yield held
        return
    async with contextlib.aclosing(sender.send(with_output=True)) as parts:
        async for part in parts:
            yield part


async def _forced_call(call: ModelCall, sender: RequestSender) -> ModelReply:
    for reminder in REMINDERS:
        reply = await _whole_reply(sender, reminder)
        if reply.message.calls:
            return reply
        call.used.end_try(call.runtime)
    raise NoToolCall(truncated=reply.truncated)


async def _whole_reply(sender: RequestSender, reminder: str) -> ModelReply:
    """Make a try at a tool call, of which the app sees nothing until it has succeeded."""
    try:
        async with contextlib.aclosing(sender.send(reminder, with_output=False)) as parts:
            (reply,) = [part async for part in parts if isinstance(part, ModelReply)]
    except RefusedReply as error:
        silent = replace(error.reply.message, text="", reasoning="")
        error.reply = replace(error.reply, message=silent)
        raise
    return reply


def _with_earlier_usage(call: ModelCall, reply: ModelReply) -> ModelReply:
    if reply.usage and call.used.earlier:
        return replace(reply, usage=reply.usage + call.used.earlier.usage)
    return reply


def _output_format_blocks_calls(call: ModelCall, request: GatewayRequest) -> bool:
    """Whether the model must first be asked without the format, to let it call a tool.

    A local server applies a format as a grammar from the first token on. No budget reserves for
    the second try, so it has to be free.
    """
    settings = call.client.request_settings
    is_local = settings.wire == "ollama" or settings.provider in LOCAL_SERVERS
    is_free = call.runtime.info.pricing == FREE
    return bool(request.output and permitted_tools(request)) and is_local and is_free
