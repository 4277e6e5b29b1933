"""The events of a Messages stream."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec

Json = dict[str, Any]


def new_message(model: str) -> Json:
    """Return a message with no content yet, as `message_start` holds it."""
    return {
        "id": f"msg_{os.urandom(12).hex()}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def block_start(index: int, block: Json) -> Json:
    """Return the event that opens a block."""
    return {"type": "content_block_start", "index": index, "content_block": block}


def block_delta(index: int, kind: str, **fields: str) -> Json:
    """Return an event that adds to an open block."""
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}


def block_stop(index: int) -> Json:
    """Return the event that closes a block."""
    return {"type": "content_block_stop", "index": index}


def block_events(index: int, block: Json) -> Iterator[Json]:
    """Yield a whole block as events. Clients read its content only from the deltas."""
    match block:
        case {"type": "text", "text": text}:
            yield block_start(index, block | {"text": ""})
            yield block_delta(index, "text_delta", text=text)
        case {"type": "thinking", "thinking": thinking}:
            yield block_start(index, block | {"thinking": "", "signature": ""})
            yield block_delta(index, "thinking_delta", thinking=thinking)
            yield block_delta(index, "signature_delta", signature=block.get("signature", ""))
        case {"type": "tool_use", "input": arguments}:
            yield block_start(index, block | {"input": {}})
            text = msgspec.json.encode(arguments).decode()
            yield block_delta(index, "input_json_delta", partial_json=text)
        case _:
            yield block_start(index, block)
    yield block_stop(index)


def end_events(message: Json) -> Iterator[Json]:
    """Yield the events that follow a message's last block."""
    delta = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
    yield {"type": "message_stop"}


def message_events(message: Json) -> Iterator[Json]:
    """Yield a whole message as a stream."""
    unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
    yield {"type": "message_start", "message": message | unfinished}
    for index, block in enumerate(message["content"]):
        yield from block_events(index, block)
    yield from end_events(message)
