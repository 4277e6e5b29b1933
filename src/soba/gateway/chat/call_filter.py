"""Removing from a provider's own documents the tool calls that a request rules out."""

from typing import Any

from soba.gateway.chat.tools import own_tools, tool_name
from soba.gateway.request import ToolChoice


class CallFilter:
    """Filters the documents of one reply, streamed or whole, in their order."""

    def __init__(self, choice: ToolChoice, body: dict[str, Any]) -> None:
        self._parallel = choice.parallel
        self._names: set[str | None] | None = None
        if choice.allowed is not None:
            self._names = set(choice.allowed)
        elif choice.required:
            self._names = set(map(tool_name, own_tools(body)))
        self.kept = 0
        """The number of permitted calls so far."""
        self._ids: dict[str, Any] = {}
        """For each of the stream's indexes, the id of its latest call."""
        self._positions: dict[str, int | None] = {}
        """Likewise, once the call is named: its index for the app, or None if it is removed."""

    def apply(self, document: dict[str, Any]) -> None:
        """Change a chunk, which the wire's reader has accepted, in place."""
        if self._names is None and self._parallel:
            return
        for choice in document.get("choices") or ():
            message = choice.get("delta") or choice.get("message") or {}
            if calls := message.pop("tool_calls", None):
                if "delta" in choice:
                    kept = [one for fragment in calls if (one := self._filter_fragment(fragment))]
                else:
                    kept = [one for one in calls if self._admit(tool_name(one)) is not None]
                message |= {"tool_calls": kept} if kept else {}
            if choice.get("finish_reason") == "tool_calls" and not self.kept:
                choice["finish_reason"] = "stop"

    def _filter_fragment(self, fragment: dict[str, Any]) -> dict[str, Any] | None:
        index, call_id = str(fragment.get("index")), fragment.get("id")
        # Some servers give every call the same index.
        if call_id and self._ids.setdefault(index, call_id) != call_id:
            self._ids[index] = call_id
            self._positions.pop(index, None)
        if index not in self._positions:
            if not (name := tool_name(fragment)):
                return None
            self._positions[index] = self._admit(name)
            fragment |= {"id": self._ids[index]} if index in self._ids else {}
        position = self._positions[index]
        return None if position is None else fragment | {"index": position}

    def _admit(self, name: str | None) -> int | None:
        """Count a new call and return its position, or return None if it is ruled out."""
        is_permitted = self._names is None or name in self._names
        if not is_permitted or (self.kept and not self._parallel):
            return None
        self.kept += 1
        return self.kept - 1
