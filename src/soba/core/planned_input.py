"""The interface through which the runner has an app's files written into a workspace."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from msgspec import Struct

from soba.core.input_files import InputFile
from soba.core.protocols import ToolProtocol


class PlannedInput(Struct, frozen=True):
    """Where a file goes, and the call that writes it. There is no `tool` if it is there already."""

    path: str
    tool: ToolProtocol | None = None
    arguments: dict[str, Any] = {}
    was_taken: Callable[[], bool] = bool
    """Whether the call has failed because another program took the path first."""


class InputDestination(Protocol):
    """A folder that takes a run's files. It is injected, as the engine cannot import tools."""

    def check(self, name: str) -> None:
        """Raise ToolError if no file may be written at `name`."""

    def plan(self, file: InputFile) -> AbstractAsyncContextManager[PlannedInput]:
        """Choose a file's path, and hold it for the block. Raises ToolError or OSError."""
