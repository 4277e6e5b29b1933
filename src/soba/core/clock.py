"""Timestamps, and the ids that start with a date."""

import os
import time


def now(seconds: float | None = None) -> str:
    """The current time, or the given one, as ISO 8601 in UTC to the second."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def event_time() -> str:
    """The current time as ISO 8601 in UTC to the millisecond."""
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{now(seconds).removesuffix('Z')}.{milliseconds:03}Z"


def new_id() -> str:
    """A new id for a session or a run: today's date and a random part."""
    return f"{time.strftime('%Y%m%d', time.gmtime())}-{os.urandom(4).hex()}"
