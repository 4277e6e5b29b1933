"""Soba: a coding agent for the terminal and for embedding.

The names in `__all__` are the public API, as are those of `soba.events` and `soba.testing`. Every
other module below this package is private.
"""

import importlib
from typing import TYPE_CHECKING

from soba.core.version import __version__

if TYPE_CHECKING:
    from soba import events as events
    from soba import testing as testing
    from soba.api import Session, SessionStatus, arun, open_session, run, stream
    from soba.core.approvals import ApprovalRequest, Decision
    from soba.core.errors import ConfigError, NoRuntime, SessionError, SobaError, ToolError
    from soba.core.results import Result, Usage
    from soba.engine.app_tools import Tool
    from soba.events import Event
    from soba.hub_client import Hub
    from soba.session.rewind_result import RewindResult

__all__ = [
    "ApprovalRequest",
    "ConfigError",
    "Decision",
    "Event",
    "Hub",
    "NoRuntime",
    "Result",
    "RewindResult",
    "Session",
    "SessionError",
    "SessionStatus",
    "SobaError",
    "Tool",
    "ToolError",
    "Usage",
    "__version__",
    "arun",
    "open_session",
    "run",
    "stream",
]

# The modules that hold the public names, cheapest to import first. They are loaded on first use,
# because every command imports this package and most commands need none of them.
_MODULES = ("core.errors", "core.approvals", "core.results", "core.events", "api", "hub_client")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            modules = (importlib.import_module(f"soba.{module}") for module in _MODULES)
            return next(getattr(module, name) for module in modules if hasattr(module, name))
        if name in ("events", "testing"):
            return importlib.import_module(f"soba.{name}")
        raise AttributeError(f"module 'soba' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
