"""The server's side of Chat Completions."""

import json

from support.official import conforms
from support.script import Fail, check, pieces

ADAPTER = "openai"
ROUTE = "/chat/completions"
STREAM_TYPE = "text/event-stream"
OVERFLOW = "This model's maximum context length is {window} tokens. You requested {tokens}."


def validate(body):
    waiting, seen = [], set()
    for message in body["messages"]:
        if message["role"] == "tool":
            check(message["tool_call_id"] in waiting, "a tool message answers no call")
            waiting.remove(message["tool_call_id"])
            continue
        check(not waiting, f"tool calls have no results: {waiting}")
        check(message.get("content") or message.get("tool_calls"), "a message is empty")
        for call in message.get("tool_calls", []):
            check(call["id"] and call["id"] not in seen, "a tool call's id is empty or repeated")
            check(_is_object(call["function"]["arguments"]), "arguments are not a JSON object")
            waiting.append(call["id"])
            seen.add(call["id"])
    check(not waiting, f"tool calls have no results: {waiting}")
    check(body.get("tools") != [], "tools is empty")
    check(body.get("stream") or "stream_options" not in body, "stream_options needs stream")


def check_types(body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase

    # Reasoning goes back in the field that it came in, which is not one of OpenAI's own.
    conforms(body, CompletionCreateParamsBase, extra=["stream", "reasoning_content"])


def _is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def history(body):
    """The cache markers move along, and are no part of what is cached."""
    marker = ', "cache_control": {"type": "ephemeral"}'
    return json.loads(json.dumps(body["messages"]).replace(marker, ""))


def tool_names(body):
    return [tool["function"]["name"] for tool in body.get("tools", [])]


def tool_results(body):
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


def output_limit(body):
    return body.get("max_tokens") or body.get("max_completion_tokens") or 0


def error(message, code=None):
    return {"error": {"message": message, "type": "invalid_request_error", "code": code}}


THROTTLED = Fail(429, error("Rate limit reached", "rate_limit_exceeded"), {"retry-after-ms": "1"})
SPENT = Fail(429, error("You exceeded your current quota", "insufficient_quota"))


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def _finish(turn):
    return "length" if turn.ending == "length" else "tool_calls" if turn.calls else "stop"


def _usage(turn):
    return {
        "prompt_tokens": turn.input_tokens,
        "completion_tokens": turn.output_tokens,
        "total_tokens": (turn.input_tokens or 0) + turn.output_tokens,
        "prompt_tokens_details": {"cached_tokens": turn.cached_tokens},
    }


def _call(call, arguments):
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def stream(turn):
    """The pieces that carry the turn's content, and those that end it."""
    content = [delta(role="assistant", content="")]
    content += [delta(reasoning_content=piece) for piece in pieces(turn.reasoning)]
    content += [delta(content=piece) for piece in pieces(turn.text)]
    for index, call in enumerate(turn.calls):
        content.append(delta(tool_calls=[{"index": index, **_call(call, "")}]))
        for piece in pieces(call.arguments, max(7, len(call.arguments) // 20)):
            content.append(delta(tool_calls=[{"index": index, "function": {"arguments": piece}}]))
    end = [delta(_finish(turn)), {"choices": [], "usage": _usage(turn)}, "data: [DONE]\n\n"]
    return content, end


def stream_error():
    return {"error": {"code": 502, "message": "The upstream server is overloaded"}}


def whole(turn):
    message = {"role": "assistant", "content": turn.text or None}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [_call(call, call.arguments) for call in turn.calls]
    choice = {"index": 0, "message": message, "finish_reason": _finish(turn)}
    return {"choices": [choice], "usage": _usage(turn)}
