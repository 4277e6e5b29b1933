"""Showing the user a foreground command's output while it runs."""

import asyncio
from collections.abc import Callable

_INTERVAL_SECONDS = 0.05


class LivePreview:
    """Sends a changing screen as text that only grows, up to a limit.

    A line that was redrawn is sent again after a carriage return.
    """

    def __init__(self, limit: int, send: Callable[[str], None]) -> None:
        self._room = limit
        self._send = send
        self._settled = ""
        """The final text that has come since the last update."""
        self._screen = ""
        """The screen at the last update."""
        self._timer: asyncio.TimerHandle | None = None
        self._next_update = 0.0

    def add(self, text: str) -> None:
        """Take text that can no longer change."""
        if len(self._settled) < len(self._screen) + self._room:
            self._settled += text

    def schedule(self, screen: Callable[[], str]) -> None:
        """Send what has changed, now or, if the last update was a moment ago, soon."""
        if self._timer or self._room <= 0:
            return
        loop = asyncio.get_running_loop()

        def update() -> None:
            self._timer, self._next_update = None, loop.time() + _INTERVAL_SECONDS
            self._update(screen())

        if loop.time() < self._next_update:
            self._timer = loop.call_at(self._next_update, update)
        else:
            update()

    def finish(self) -> None:
        """Send the rest, once all of the text has been added."""
        if self._timer:
            self._timer.cancel()
        self._update("")

    def _update(self, screen: str) -> None:
        change = _change(self._screen, self._settled + screen).encode()[: self._room]
        self._settled, self._screen = "", screen
        self._room -= len(change)
        if change:
            self._send(change.decode(errors="ignore"))


def _change(old: str, new: str) -> str:
    """The text to print after `old`, so that the output ends as `new` does."""
    if new.startswith(old):
        return new[len(old) :]
    old_lines, new_lines, first = old.split("\n"), new.split("\n"), 0
    while first + 1 < min(len(old_lines), len(new_lines)) and old_lines[first] == new_lines[first]:
        first += 1
    changed = "\n".join(new_lines[first:])
    if first + 1 == len(old_lines):
        return f"\r{changed}"
    return changed if old.endswith("\n") else f"\n{changed}"
