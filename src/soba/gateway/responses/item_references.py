"""Ids that hold their items, so that an `item_reference` can be resolved with nothing stored.

Such an id is a list of items in base64, of which the first is the one that it names. A streamed
item gets its id before its content exists, and clients refuse a change of id. So a stream ends with
one more reasoning item, which is empty, and whose id holds the items before it.
"""

import base64
import contextlib
from typing import Any

import msgspec

from soba.core.json_values import MAX_JSON_VALUES, has_too_many_values
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.model_call import Documents
from soba.gateway.responses.events import FINAL_EVENTS, Item, new_id, whole_item_events

INCLUDE_ITEMS_IN_IDS = "soba.items_in_ids"
"""The value in `include` that asks for these ids."""

_PREFIX = "item_soba1_"


def adapt_to_client(body: dict[str, Any], user_agent: str) -> dict[str, Any]:
    """Ask for these ids on behalf of the Vercel AI SDK, which by default sends references.

    Other clients send whole items back, and are spared the long ids and the extra item.
    """
    include = body.get("include") or []
    if "ai-sdk" in user_agent and body.get("store") is not False and isinstance(include, list):
        return body | {"include": [*include, INCLUDE_ITEMS_IN_IDS]}
    return body


async def with_items_in_ids(documents: Documents) -> Documents:
    """Yield an answer, changed so that references to its items can be resolved."""
    async with contextlib.aclosing(documents):
        async for document, is_whole in documents:
            if is_whole:
                output = document["output"]
                document["output"] = [_holding_itself(item, output) for item in output]
            elif document.get("type") in FINAL_EVENTS and (output := _output_of(document)):
                last: Item = {"type": "reasoning", "id": new_id("rs"), "summary": []}
                last["id"] = _encode([last, *output])
                for event in whole_item_events(last, len(output)):
                    yield event, False
                output.append(last)
            yield document, is_whole


def _output_of(event: Item) -> list[Item]:
    return (event.get("response") or {}).get("output") or []


def _holding_itself(item: Item, output: list[Item]) -> Item:
    if item["type"] == "function_call":  # always sent back whole
        return item
    # A provider ties its reasoning to the ids of the calls that follow, which the client drops.
    calls = [call for call in output if call["type"] == "function_call"]
    return item | {"id": _encode([item, *calls] if item["type"] == "reasoning" else [item])}


def _encode(items: list[Item]) -> str:
    kept = [
        {key: item.get(key) for key in ("type", "id", "call_id")}
        if item["type"] == "function_call"
        else item
        for item in items
    ]
    return _PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(kept)).decode()


def resolve_references(items: list[Item]) -> list[Item]:
    """Replace each reference with its item, or raise InvalidRequest. The items are not checked."""
    known: dict[str, Item] = {}
    call_item_ids: dict[str, str] = {}
    for item_id, held in _decode_ids(items).items():
        known[item_id] = held[0]
        for item in held[1:]:
            match item:
                case {"type": "function_call", "id": str(held_id), "call_id": str(call_id)}:
                    call_item_ids[call_id] = held_id
                case {"id": str(held_id)}:
                    known[held_id] = item
    resolved, seen = [], set[str]()
    for item in items:
        match item:
            case {"type": "function_call", "call_id": str(call_id)} if call_id in call_item_ids:
                resolved.append(item | {"id": call_item_ids[call_id]})
            case {"id": str(item_id)} if item_id in known and _is_reference(item):
                if item_id not in seen:  # a message is referred to once for each of its parts
                    resolved.append(known[item_id])
                seen.add(item_id)
            case {"id": str(item_id)} if item_id.startswith(_PREFIX) and item_id in known:
                resolved.append(item | {"id": known[item_id].get("id")})
            case _:
                resolved.append(item)
    if any(map(_is_reference, resolved)):
        raise InvalidRequest(
            "An `item_reference` cannot be resolved, as nothing is stored here. Send the item "
            "itself. With the Vercel AI SDK, set `providerOptions.openai.store` to false."
        )
    return resolved


def _is_reference(item: Item) -> bool:
    """Whether an input item only names another. Its `type` is optional."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _decode_ids(items: list[Item]) -> dict[str, list[Item]]:
    """Return what each readable id holds. An app may have written the ids itself."""
    texts, held = {}, {}
    for item in items:
        if isinstance(item_id := item.get("id"), str) and item_id.startswith(_PREFIX):
            with contextlib.suppress(ValueError):
                texts[item_id] = base64.urlsafe_b64decode(item_id.removeprefix(_PREFIX))
    # Each is counted as valid JSON, as an open quote in one would hide the values of the next.
    for item_id, text in list(texts.items()):
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except (ValueError, RecursionError):
            del texts[item_id]
    if has_too_many_values(b",".join(texts.values())):
        raise InvalidRequest(f"The items' ids hold over {MAX_JSON_VALUES:,} JSON values.")
    for item_id, text in texts.items():
        with contextlib.suppress(ValueError, RecursionError):
            if decoded := msgspec.json.decode(text, type=list[Item]):
                held[item_id] = decoded
    return held
