"""The Python API: a session, and shortcuts for a single run."""

from soba.api.opening import open_session
from soba.api.session import Session, SessionStatus
from soba.api.single_run import arun, run, stream
from soba.engine.app_tools import Tool
from soba.session.rewind_result import RewindResult

__all__ = [
    "RewindResult",
    "Session",
    "SessionStatus",
    "Tool",
    "arun",
    "open_session",
    "run",
    "stream",
]
