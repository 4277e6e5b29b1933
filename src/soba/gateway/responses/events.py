"""The events in which an output item is streamed. `StreamEncoder` numbers them."""

import os
from collections.abc import Iterator
from typing import Any

Item = dict[str, Any]
"""An input or output item, or an event, as JSON."""

FINAL_EVENTS = ("response.completed", "response.incomplete")

# For each type of call that is streamed: the field with its text, and the stem of its events.
_CALL_TEXT = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
# For each type of item with parts: their field, the field of a part's index, and its events' stem.
_PARTS = {
    "message": ("content", "content_index", "response.content_part"),
    "reasoning": ("summary", "summary_index", "response.reasoning_summary_part"),
}
# For each type of part: the field with its text, and the stem of that text's events.
_PART_TEXT = {
    "output_text": ("text", "response.output_text"),
    "refusal": ("refusal", "response.refusal"),
    "summary_text": ("text", "response.reasoning_summary_text"),
}


def new_id(prefix: str) -> str:
    """Return a random id for a response or an item."""
    return f"{prefix}_{os.urandom(16).hex()}"


class ItemEvents:
    """Builds the events of one output item, from whatever the item holds at the time."""

    def __init__(self, item: Item, output_index: int) -> None:
        self.item = item
        self._output_index = output_index
        self._address = {"item_id": item.get("id"), "output_index": output_index}

    def added(self) -> Item:
        """The first event, in which the item is still empty."""
        kind, empty = self.item["type"], dict(self.item)
        if kind in _PARTS:
            empty[_PARTS[kind][0]] = []
        elif kind in _CALL_TEXT:
            empty[_CALL_TEXT[kind][0]] = ""
        if "status" in empty:
            empty["status"] = "in_progress"
        return self._item_event("added", empty)

    def done(self) -> Item:
        """The last event, with the whole item."""
        return self._item_event("done", dict(self.item))

    def part_added(self, part: Item, index: int = 0) -> Item:
        """The event that opens a part of a message or of a summary."""
        _, index_field, stem = _PARTS[self.item["type"]]
        empty = part | {_PART_TEXT[part["type"]][0]: ""}
        return {"type": f"{stem}.added", **self._address, index_field: index, "part": empty}

    def part_delta(self, part: Item, text: str, index: int = 0) -> Item:
        """The event with more of a part's text."""
        return self._text_event(part, "delta", index) | {"delta": text}

    def part_done(self, part: Item, index: int = 0) -> Iterator[Item]:
        """The events that close a part."""
        _, index_field, stem = _PARTS[self.item["type"]]
        field = _PART_TEXT[part["type"]][0]
        yield self._text_event(part, "done", index) | {field: part.get(field, "")}
        yield {"type": f"{stem}.done", **self._address, index_field: index, "part": part}

    def content(self) -> Iterator[Item]:
        """The events between the first and the last, for an item that is already whole."""
        kind = self.item["type"]
        if kind in _CALL_TEXT:
            field, stem = _CALL_TEXT[kind]
            text = self.item.get(field, "")
            yield {"type": f"{stem}.delta", **self._address, "delta": text}
            yield {"type": f"{stem}.done", **self._address, field: text}
        elif kind in _PARTS:
            for index, part in enumerate(self.item.get(_PARTS[kind][0]) or ()):
                if part.get("type") in _PART_TEXT:
                    yield self.part_added(part, index)
                    yield self.part_delta(part, part.get(_PART_TEXT[part["type"]][0], ""), index)
                    yield from self.part_done(part, index)

    def _item_event(self, stage: str, item: Item) -> Item:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._output_index, "item": item}

    def _text_event(self, part: Item, stage: str, index: int) -> Item:
        kind, index_field = f"{_PART_TEXT[part['type']][1]}.{stage}", _PARTS[self.item["type"]][1]
        event: Item = {"type": kind, **self._address, index_field: index}
        return event | {"logprobs": []} if part["type"] == "output_text" else event


def whole_item_events(item: Item, output_index: int) -> list[Item]:
    """Return all the events of an item that is already whole."""
    events = ItemEvents(item, output_index)
    return [events.added(), *events.content(), events.done()]


def opening_events(response: Item) -> list[Item]:
    """Return the events with which a response begins."""
    begun = response | {"status": "in_progress", "output": []}
    begun |= {"usage": None, "incomplete_details": None}
    return [
        {"type": f"response.{stage}", "response": begun} for stage in ("created", "in_progress")
    ]


def final_event(response: Item) -> Item:
    """Return the event with which a response ends."""
    stage = "incomplete" if response.get("status") == "incomplete" else "completed"
    return {"type": f"response.{stage}", "response": response}


def whole_response_events(response: Item) -> Iterator[Item]:
    """Yield the stream of a response that is already whole."""
    yield from opening_events(response)
    for output_index, item in enumerate(response["output"]):
        yield from whole_item_events(item, output_index)
    yield final_event(response)
