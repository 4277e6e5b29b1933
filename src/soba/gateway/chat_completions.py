"""One Chat Completions request from an app, answered by a model on any wire."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.core.accounting import estimate_cost, estimate_tokens
from soba.core.errors import ModelError, SobaError
from soba.core.events import Event, ReasoningDelta, TextDelta, UsageReported
from soba.core.hub_protocol import CompletionChunk
from soba.core.protocols import ModelReply, ModelRequest
from soba.core.results import Usage
from soba.gateway.chat_request import read_request
from soba.models.client import ModelClient
from soba.models.errors import ProviderError, provider_error
from soba.models.fallbacks import lacks_responses
from soba.models.request_settings import RequestSettings
from soba.models.wires import chat
from soba.runtimes.model_runtime import ModelRuntime

_STATUSES = {"overflow": 400, "rejected": 400, "not_found": 404, "rate_limit": 429, "timeout": 504}

# Whatever else a request holds could have a provider spend more, or elsewhere, than was matched.
_PASSED_ON = (
    *("messages", "stream", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "stop", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "logprobs", "top_logprobs"),
    *("verbosity", "prompt_cache_key"),
)
NOT_SERVED = ("functions", "function_call", "audio", "prediction", "web_search_options")
"""To leave one of these out in silence would change the answer."""

_Documents = AsyncGenerator[tuple[dict[str, Any], bool], None]
"""Each document of an answer, and whether it is all of the answer."""
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class CompletionUsage(Struct):
    """What a completion has used so far, for when it ends before the provider has said."""

    sent_bytes: int = 0
    received_bytes: int = 0
    usage: Usage | None = None
    cost: float | None = None

    def dollars(self, runtime: ModelRuntime) -> float:
        if self.cost is not None:
            return self.cost
        pricing = runtime.info.pricing
        if not pricing:
            return 0
        if self.usage:
            return pricing.cost(self.usage)
        return estimate_cost(pricing, estimate_tokens(self.sent_bytes), self.received_bytes)


def error_body(message: str, code: str, status: int) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_chunk(completion_id: str, message: str, code: str, status: int) -> CompletionChunk:
    body = msgspec.json.encode(error_body(message, code, status))
    return CompletionChunk(completion_id, [msgspec.Raw(body)], status, last=True)


async def complete(
    completion_id: str, runtime: ModelRuntime, body: dict[str, Any], tally: CompletionUsage
) -> AsyncGenerator[CompletionChunk, None]:
    """Never raises a SobaError: a failure is the last piece. Retrying is left to the app."""
    try:
        client = await runtime.client(lambda event: None)
        tally.sent_bytes = len(msgspec.json.encode(body))
        async with contextlib.aclosing(_answer(runtime, client, body, tally)) as documents:
            async for document, whole in documents:
                data = [
                    msgspec.Raw(
                        msgspec.json.encode(document | {"model": f"{runtime.id}/{runtime.model}"})
                    )
                ]
                if whole:
                    yield CompletionChunk(
                        completion_id, data, 200, last=True, cost=tally.dollars(runtime)
                    )
                    return
                yield CompletionChunk(completion_id, data)
        yield CompletionChunk(completion_id, last=True, cost=tally.dollars(runtime))
    except SobaError as error:
        await runtime.recover(error)
        if not tally.received_bytes and error.code != "timeout":
            tally.sent_bytes = 0
        yield replace(_passed_back(completion_id, error, runtime), cost=tally.dollars(runtime))


def _passed_back(completion_id: str, error: SobaError, runtime: ModelRuntime) -> CompletionChunk:
    status = _STATUSES.get(error.code, 502)
    code = "context_length_exceeded" if error.code == "overflow" else error.code
    refused, wait = error if isinstance(error, ProviderError) else error.__cause__, None
    # The provider's own key is not the app's, which a 401 would seem to be about.
    if isinstance(refused, ProviderError) and error.code != "auth":
        status = refused.status if 400 <= refused.status < 600 else status
        code = code if error.code == "overflow" else runtime.secrets.scrub(refused.own_code) or code
        wait = None if refused.wait is None else math.ceil(min(refused.wait, 86_400))
    message = runtime.secrets.scrub(str(error))
    return replace(error_chunk(completion_id, message, code, status), retry_after=wait)


def _answer(
    runtime: ModelRuntime, client: ModelClient, body: dict[str, Any], tally: CompletionUsage
) -> _Documents:
    if client.target.wire != "openai":
        try:
            request, target = read_request(body, client.target, runtime.info.reasoning)
            return _translated(client, request, target, body, tally)
        except ModelError:
            if not client.target.dialect.beside_responses:
                raise
    return _passed_through(client, body, tally)


async def _passed_through(
    client: ModelClient, body: dict[str, Any], tally: CompletionUsage
) -> _Documents:
    sent = {key: body[key] for key in _PASSED_ON if key in body} | {"model": client.target.model}
    if client.target.dialect.completion_limit and (limit := sent.pop("max_tokens", None)):
        sent["max_completion_tokens"] = sent.get("max_completion_tokens") or limit
    if streamed := bool(body.get("stream")):
        sent["stream_options"] = {"include_usage": True}
    wants_usage = (body.get("stream_options") or {}).get("include_usage")
    reader = chat.Reader(client.target, lambda event: _count(event, tally))
    try:
        async with contextlib.aclosing(client.documents(chat.ROUTE, sent)) as documents:
            async for data, whole in documents:
                if data == "[DONE]":
                    continue
                document = _read(reader, data, whole)
                tally.usage, tally.cost = reader.usage, reader.cost
                if whole and streamed:
                    document = _as_chunk(document)
                if whole or document.get("choices") or wants_usage:
                    yield document, whole and not streamed
        if not reader.finished:
            raise ModelError("cut_off", "The model's answer stopped before the end.")
    finally:
        tally.received_bytes += sum(len(part) for call in reader.calls for part in call.arguments)


def _read(reader: chat.Reader, data: bytes | str, whole: bool) -> dict[str, Any]:
    try:
        document = _decode(data)
        if document.get("error"):
            raise provider_error(200, document)
        try:
            (reader.read_whole if whole else reader.read_piece)(data)
        except ModelError:  # an ending such as a content filter, which the app sees for itself
            reader.finished = True
    except (ValueError, RecursionError) as error:
        raise ModelError("bad_response", "The model's answer cannot be read.") from error
    return document


def _as_chunk(whole: dict[str, Any]) -> dict[str, Any]:
    choice = whole["choices"][0]
    delta = choice.pop("message")
    for index, call in enumerate(delta.get("tool_calls") or ()):
        call["index"] = index
    return whole | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}


def _count(event: Event, tally: CompletionUsage) -> None:
    tally.received_bytes += len(getattr(event, "text", "").encode())


async def _translated(
    client: ModelClient,
    request: ModelRequest,
    target: RequestSettings,
    body: dict[str, Any],
    tally: CompletionUsage,
) -> _Documents:
    streamed = bool(body.get("stream"))
    frame = {"id": f"chatcmpl-{os.urandom(12).hex()}", "created": int(time.time())}
    frame["object"] = "chat.completion.chunk" if streamed else "chat.completion"

    def chunk(delta: dict[str, Any], finish: str | None = None) -> tuple[dict[str, Any], bool]:
        choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish}
        return frame | {"choices": [choice]}, False

    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    asking = asyncio.create_task(client.once(target, request, queue.put_nowait))
    asking.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while event := await queue.get():
            _count(event, tally)
            if streamed and isinstance(event, TextDelta | ReasoningDelta):
                field = "content" if isinstance(event, TextDelta) else "reasoning_content"
                yield chunk({field: event.text})
            elif isinstance(event, UsageReported):  # of a reply that failed
                tally.usage, tally.cost = event.usage, event.cost
        reply = asking.result()
    except ProviderError as refused:
        if not lacks_responses(target, refused):
            raise
        client.target = replace(client.target, wire="openai", may_lack_responses=False)
        async with contextlib.aclosing(_passed_through(client, body, tally)) as documents:
            async for document in documents:
                yield document
        return
    finally:
        asking.cancel()
        await asyncio.wait([asking])

    tally.usage, tally.cost = reply.usage, reply.cost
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
            yield frame | {"choices": [], "usage": _usage(reply)}, False
        return
    fields |= {"role": "assistant", "content": message.text or None}
    fields |= {"reasoning_content": message.reasoning} if message.reasoning else {}
    choice = {"index": 0, "message": fields, "finish_reason": finish}
    yield frame | {"choices": [choice], "usage": _usage(reply)}, True


def _usage(reply: ModelReply) -> dict[str, Any] | None:
    if not (usage := reply.usage):
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def with_output_limit(body: dict[str, Any], most_output: int) -> tuple[dict[str, Any], Usage]:
    """`body` with an output limit, and the most that it can then use."""
    limits = {
        key: body[key]
        for key in ("max_tokens", "max_completion_tokens")
        if body.get(key) is not None
    }
    if not all(type(limit) is int and 0 < limit < 2**31 for limit in limits.values()):
        raise ModelError(
            "rejected", "An output limit must be a whole number from 1 to 2,147,483,647."
        )
    limits = limits or {"max_tokens": most_output}
    # A token is at least a byte.
    return body | limits, Usage(len(msgspec.json.encode(body)), max(limits.values()))
