"""Answering an app's Chat Completions request with a model on any wire."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec.structs import replace

from soba.core.budget import FAILURES_AFTER_WORK, BudgetReserved, BudgetSpent
from soba.core.errors import ModelError, SobaError
from soba.core.events import Event, ReasoningDelta, TextDelta
from soba.core.hub_protocol import CompletionChunk
from soba.core.protocols import ModelReply, ModelRequest
from soba.gateway.chat_request import translate_request
from soba.gateway.completion_cost import CompletionUsage, estimate_input_tokens, output_limit
from soba.models.client import ModelClient
from soba.models.errors import ProviderError, provider_error
from soba.models.fallbacks import drop_rejected_option, lacks_responses_route
from soba.models.reply_limits import ReplyLimit, limited_replies
from soba.models.request_settings import RequestSettings
from soba.models.wires import chat, load_wire
from soba.models.wires.surrogates import SurrogateJoiner
from soba.runtimes.model_runtime import ModelRuntime

_HTTP_STATUSES = {
    "overflow": 400,
    "rejected": 400,
    "not_found": 404,
    "rate_limit": 429,
    "timeout": 504,
}

# Only these are forwarded. Other fields could make a provider spend more than the request was
# matched for, or route it elsewhere.
_FORWARDED_FIELDS = (
    *("messages", "stream", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "stop", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "logprobs", "top_logprobs"),
    *("verbosity", "prompt_cache_key"),
)
UNSUPPORTED_FIELDS = ("functions", "function_call", "audio", "prediction", "web_search_options")
"""Request fields that are rejected, because dropping them silently would change the answer."""

_Documents = AsyncGenerator[tuple[dict[str, Any], bool], None]
"""Each document of an answer, and whether it is all of the answer."""
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def error_body(message: str, code: str, status: int) -> dict[str, Any]:
    """Build an error response body in OpenAI's format."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_chunk(completion_id: str, message: str, code: str, status: int) -> CompletionChunk:
    """Build the last chunk of a completion that failed."""
    body = msgspec.json.encode(error_body(message, code, status))
    return CompletionChunk(completion_id, [msgspec.Raw(body)], status, last=True)


def busy_chunk(completion_id: str, reason: str) -> CompletionChunk:
    """Build the refusal of a machine with no free slot. A 429 never moves to another runtime."""
    refusal = error_chunk(completion_id, f"The machine is busy. {reason}", "busy", 429)
    return replace(refusal, retry_after=1)


def budget_chunk(completion_id: str, error: BudgetSpent) -> CompletionChunk:
    """Build a budget's refusal. It is a 503, on which a hub of any release tries the next match."""
    refusal = error_chunk(completion_id, str(error), error.code, 503)
    return replace(refusal, retry_after=1 if isinstance(error, BudgetReserved) else None)


async def complete(
    completion_id: str, runtime: ModelRuntime, body: dict[str, Any], used: CompletionUsage
) -> AsyncGenerator[CompletionChunk, None]:
    """Answer a request as a stream of chunks, keeping `used` up to date.

    Never raises SobaError: a failure is the last chunk. Retrying is left to the app.
    """
    try:
        client = await runtime.client(lambda event: None)
        documents = _response_documents(runtime, client, body, used)
        used.sent, used.input_tokens = True, estimate_input_tokens(body)
        async with contextlib.aclosing(documents):
            async for document, is_whole in documents:
                data = [
                    msgspec.Raw(
                        msgspec.json.encode(document | {"model": f"{runtime.id}/{runtime.model}"})
                    )
                ]
                if is_whole:
                    yield CompletionChunk(
                        completion_id, data, 200, last=True, cost=used.dollars(runtime)
                    )
                    return
                yield CompletionChunk(completion_id, data)
        yield CompletionChunk(completion_id, last=True, cost=used.dollars(runtime))
    except SobaError as error:
        await runtime.recover(error)
        used.awaiting_whole_reply &= error.code == "timeout"
        if not (error.code in FAILURES_AFTER_WORK or (used.reader and used.reader.output_bytes())):
            used.input_tokens = 0
        yield replace(_failure_chunk(completion_id, error, runtime), cost=used.dollars(runtime))


def _failure_chunk(completion_id: str, error: SobaError, runtime: ModelRuntime) -> CompletionChunk:
    """Turn an error into the last chunk, with the provider's status and code if safe."""
    status = _HTTP_STATUSES.get(error.code, 502)
    code = "context_length_exceeded" if error.code == "overflow" else error.code
    cause, wait = error if isinstance(error, ProviderError) else error.__cause__, None
    # A provider's 401 is not passed on: the app would take it to be about the app's own key.
    if isinstance(cause, ProviderError) and error.code != "auth":
        status = cause.status if 400 <= cause.status < 600 else status
        code = (
            code if error.code == "overflow" else runtime.secrets.scrub(cause.provider_code) or code
        )
        wait = None if cause.wait is None else math.ceil(min(cause.wait, 86_400))
    message = runtime.secrets.scrub(str(error))
    return replace(error_chunk(completion_id, message, code, status), retry_after=wait)


def _response_documents(
    runtime: ModelRuntime, client: ModelClient, body: dict[str, Any], used: CompletionUsage
) -> _Documents:
    if client.request_settings.wire != "openai":
        try:
            request, settings = translate_request(
                body, client.request_settings, runtime.info.reasoning
            )
            return _translate(client, request, settings, body, used)
        except ModelError:
            if not client.request_settings.dialect.served_with_responses:
                raise
    return _forward_with_limit_field(client, body, used)


async def _forward_with_limit_field(
    client: ModelClient, body: dict[str, Any], used: CompletionUsage
) -> _Documents:
    """Forward a request, and again if the model wants its limit as `max_completion_tokens`.

    The app cannot correct that itself when the limit is one that a budget added.
    """
    settings = client.request_settings
    try:
        async with contextlib.aclosing(_forward(client, body, used)) as documents:
            async for document in documents:
                yield document
    except ProviderError as error:
        refused = error.status == 400 and "max_tokens" in body
        fallback = drop_rejected_option(settings, error, has_images=False) if refused else None
        if not fallback or fallback[0].dialect.limit_field == settings.dialect.limit_field:
            raise
        client.request_settings = replace(client.request_settings, dialect=fallback[0].dialect)
        async with contextlib.aclosing(_forward(client, body, used)) as documents:
            async for document in documents:
                yield document


async def _forward(client: ModelClient, body: dict[str, Any], used: CompletionUsage) -> _Documents:
    """Send the request on as Chat Completions, and yield the provider's own documents."""
    sent = {key: body[key] for key in _FORWARDED_FIELDS if key in body} | {
        "model": client.request_settings.model
    }
    dialect, streamed = client.request_settings.dialect, bool(body.get("stream"))
    if dialect.completion_limit or dialect.only_max_tokens:
        newer, older = sent.pop("max_completion_tokens", None), sent.pop("max_tokens", None)
        if limit := newer or older:
            sent[dialect.limit_field] = limit
    if streamed and dialect.takes_stream_options:
        sent["stream_options"] = {"include_usage": True}
    wants_usage = (body.get("stream_options") or {}).get("include_usage")
    settings = replace(client.request_settings, max_output=output_limit(body) or client.max_output)
    used.reader = reader = chat.Reader(settings, lambda event: None)
    surrogates = SurrogateJoiner()
    used.awaiting_whole_reply = not streamed
    with limited_replies():
        reply_limit = ReplyLimit(reader)
    async with contextlib.aclosing(client.documents(chat.ROUTE, sent)) as documents:
        async for data, is_whole in documents:
            used.awaiting_whole_reply = False
            if data == "[DONE]":
                continue
            reply_limit.before_reading(data)
            document = _parse_document(reader, surrogates, data, is_whole)
            if is_whole and streamed:
                document = _as_chunk(document)
            if is_whole or document.get("choices") or wants_usage:
                yield document, is_whole and not streamed
    reply_limit.after_reading()
    if not reader.finished:
        raise ModelError("cut_off", "The model's answer stopped before the end.")


def _parse_document(
    reader: chat.Reader, surrogates: SurrogateJoiner, data: bytes | str, is_whole: bool
) -> dict[str, Any]:
    try:
        data = surrogates.repair(data)
        document = _decode(data)
        if document.get("error"):
            raise provider_error(200, document)
        try:
            (reader.read_whole if is_whole else reader.read_chunk)(data)
        except ModelError as error:
            if isinstance(error, ProviderError) or error.retry:
                raise
            reader.finished = True  # an ending such as a content filter, which the app sees itself
    except (ValueError, RecursionError) as error:
        raise ModelError("bad_response", "The model's answer cannot be read.") from error
    return document


def _as_chunk(completion: dict[str, Any]) -> dict[str, Any]:
    choice = completion["choices"][0]
    delta = choice.pop("message")
    for index, call in enumerate(delta.get("tool_calls") or ()):
        call["index"] = index
    return completion | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}


async def _translate(
    client: ModelClient,
    request: ModelRequest,
    settings: RequestSettings,
    body: dict[str, Any],
    used: CompletionUsage,
) -> _Documents:
    """Send the request on the model's own wire, and yield the reply as Chat Completions."""
    streamed = bool(body.get("stream"))
    envelope = {"id": f"chatcmpl-{os.urandom(12).hex()}", "created": int(time.time())}
    envelope["object"] = "chat.completion.chunk" if streamed else "chat.completion"

    def chunk(delta: dict[str, Any], finish: str | None = None) -> tuple[dict[str, Any], bool]:
        choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish}
        return envelope | {"choices": [choice]}, False

    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    used.reader = reader = load_wire(settings.wire).Reader(settings, queue.put_nowait)
    with limited_replies():
        task = asyncio.create_task(client.send(settings, request, reader))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while event := await queue.get():
            if streamed and isinstance(event, TextDelta | ReasoningDelta):
                field = "content" if isinstance(event, TextDelta) else "reasoning_content"
                yield chunk({field: event.text})
        reply = task.result()
    except ProviderError as cause:
        if not lacks_responses_route(settings, cause):
            raise
        client.request_settings = replace(
            client.request_settings, wire="openai", may_lack_responses=False
        )
        async with contextlib.aclosing(_forward(client, body, used)) as documents:
            async for document in documents:
                yield document
        return
    finally:
        task.cancel()
        await asyncio.wait([task])

    message = reply.message
    finish = "length" if reply.truncated else "tool_calls" if message.calls else "stop"
    calls = [
        {
            "index": n,
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": c.arguments},
        }
        for n, c in enumerate(message.calls)
    ]
    fields: dict[str, Any] = {"tool_calls": calls} if calls else {}
    if streamed:
        yield chunk(fields, finish)
        if (body.get("stream_options") or {}).get("include_usage"):
            yield envelope | {"choices": [], "usage": _usage_fields(reply)}, False
        return
    fields |= {"role": "assistant", "content": message.text or None}
    fields |= {"reasoning_content": message.reasoning} if message.reasoning else {}
    choice = {"index": 0, "message": fields, "finish_reason": finish}
    yield envelope | {"choices": [choice], "usage": _usage_fields(reply)}, True


def _usage_fields(reply: ModelReply) -> dict[str, Any] | None:
    if not (usage := reply.usage):
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
