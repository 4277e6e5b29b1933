"""The server's side of the Responses wire."""

import itertools

from support.chat import error as error
from support.official import conforms
from support.script import Fail, check, pieces

ADAPTER = "openai-responses"
ROUTE = "/responses"
STREAM_TYPE = "text/event-stream"
OVERFLOW = "Your input exceeds the context window of this model ({tokens} > {window})."
THROTTLED = Fail(429, error("Rate limit reached", "rate_limit_exceeded"), {"retry-after-ms": "1"})
SPENT = Fail(429, error("You exceeded your current quota", "insufficient_quota"))

_ids = itertools.count(1)


def validate(body):
    check(body["store"] is False, "this server stores nothing")
    check(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below its minimum")
    for rule in body.get("context_management", []):
        check(rule["compact_threshold"] >= 1000, "compact_threshold: integer_below_min_value")
    waiting, thought = set(), None
    items = body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        check("created_by" not in item, "Unknown parameter: created_by")
        match item["type"]:
            case "reasoning":
                thought = item["id"].removeprefix("rs_")
                check(item.get("encrypted_content") == f"sealed-{thought}", "bad encrypted content")
                check("id" in following, "a reasoning item lacks its required following item")
            case "function_call":
                waiting.add(item["call_id"])
                if item.get("id", "").startswith("fc_after_"):
                    check(item["id"].split("_")[2] == thought, "a call lacks its reasoning item")
            case "function_call_output":
                check(item["call_id"] in waiting, "No tool call found for function call output")
                waiting.remove(item["call_id"])
    check(not waiting, f"No tool output found for function call {waiting}")


def check_types(body):
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    conforms(body, ResponseCreateParamsBase, extra=["stream"])


def history(body):
    return body["input"]


def tool_names(body):
    return [tool["name"] for tool in body.get("tools", [])]


def tool_results(body):
    return [item["output"] for item in body["input"] if item["type"] == "function_call_output"]


def output_limit(body):
    return body.get("max_output_tokens", 0)


def _output(turn):
    number = next(_ids)
    items = []
    if turn.compacts:
        sealed = {"encrypted_content": f"compacted-{number}", "created_by": "server"}
        items.append({"type": "compaction", "id": f"cmp_{number}", **sealed})
    if turn.reasoning:
        summary = [{"type": "summary_text", "text": turn.reasoning}]
        sealed = {"summary": summary, "encrypted_content": f"sealed-{number}"}
        items.append({"type": "reasoning", "id": f"rs_{number}", **sealed})
    if turn.text:
        items.append(
            {
                "type": "message",
                "id": f"msg_{number}",
                "role": "assistant",
                "status": "completed",
                "phase": "commentary" if turn.calls else "final_answer",
                "content": [{"type": "output_text", "text": turn.text, "annotations": []}],
            }
        )
    for call in turn.calls:
        item_id = f"fc_after_{number}_{call.id}" if turn.reasoning else f"fc_{call.id}"
        named = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        items.append({"type": "function_call", "id": item_id, "status": "completed", **named})
    return items


def whole(turn):
    cut = turn.ending == "length"
    return {
        "id": f"resp_{next(_ids)}",
        "object": "response",
        "created_at": 1,
        "model": "scripted",
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "error": None,
        "output": _output(turn),
        "usage": {
            "input_tokens": turn.input_tokens,
            "output_tokens": turn.output_tokens,
            "total_tokens": (turn.input_tokens or 0) + turn.output_tokens,
            "input_tokens_details": {"cached_tokens": turn.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _item_events(item, index):
    at = {"item_id": item["id"], "output_index": index}
    empty, opening, kind, text = {}, [], "function_call_arguments", item.get("arguments", "")
    if item["type"] == "reasoning":
        (part,), empty, kind = item["summary"], {"summary": []}, "reasoning_summary_text"
        at, text = at | {"summary_index": 0}, part["text"]
        opening = [{"type": "response.reasoning_summary_part.added", "part": part | {"text": ""}}]
    elif item["type"] == "message":
        (part,), empty, kind = item["content"], {"content": []}, "output_text"
        at, text = at | {"content_index": 0, "logprobs": []}, part["text"]
        opening = [{"type": "response.content_part.added", "part": part | {"text": ""}}]
    elif item["type"] == "function_call":
        empty = {"arguments": ""}
    deltas = [{"type": f"response.{kind}.delta", "delta": piece} for piece in pieces(text)]
    field = "arguments" if item["type"] == "function_call" else "text"
    closing = [{"type": f"response.{kind}.done", field: text}] if text else []
    return [
        {"type": "response.output_item.added", "output_index": index, "item": item | empty},
        *(event | at for event in opening + deltas + closing),
        {"type": "response.output_item.done", "output_index": index, "item": item},
    ]


def stream(turn):
    response = whole(turn)
    begun = response | {"status": "in_progress", "output": [], "usage": None}
    content = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(response["output"]):
        content += _item_events(item, index)
    return content, [{"type": f"response.{response['status']}", "response": response}]


def stream_error():
    return {"type": "error", "code": "server_error", "message": "The server is overloaded"}
