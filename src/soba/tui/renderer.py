"""A prompt_toolkit renderer that stays correct when a resize rewraps the live area."""

import os
from typing import Any

from prompt_toolkit.application import Application
from prompt_toolkit.data_structures import Point
from prompt_toolkit.layout import Layout
from prompt_toolkit.renderer import Renderer


class ReflowingRenderer(Renderer):
    """A renderer that finds the top of the live area after the window has been narrowed.

    The terminal wraps the last frame onto more rows, and all of them must be erased.
    """

    def erase(self, leave_alternate_screen: bool = True) -> None:
        """Erase the last frame, including the rows that rewrapping added."""
        self._adjust_for_reflow()
        super().erase(leave_alternate_screen)

    def render(self, app: Application[Any], layout: Layout, is_done: bool = False) -> None:
        """Draw a frame, starting from where the last one now begins."""
        self._adjust_for_reflow()  # a frame can come before the resize signal does
        super().render(app, layout, is_done)

    def _adjust_for_reflow(self) -> None:
        screen, width = self._last_screen, self.output.get_size().columns
        if (
            not screen
            or not self._last_size
            or width >= self._last_size.columns
            or _truncates_on_resize()
        ):
            return
        rows = self._cursor_pos.x // width
        styled: dict[str, bool] = self._style_string_has_style or {}
        for y in range(self._cursor_pos.y):
            cells = screen.data_buffer[y].items()
            drawn = (x + c.width for x, c in cells if c.char != " " or styled.get(c.style))
            rows += max(1, -(-max(drawn, default=0) // width))
        self._cursor_pos, self._last_screen = Point(x=width - 1, y=rows), None


def _truncates_on_resize() -> bool:
    """Whether the terminal cuts rows instead of rewrapping, as xterm and the Linux console do.

    Erasing extra rows there would erase finished output.
    """
    term = os.environ.get("TERM", "")
    return term == "linux" or (term.startswith("xterm") and "XTERM_VERSION" in os.environ)
