"""Bringing a worker's session up to date with the runs that took place elsewhere."""

from collections.abc import Callable

from msgspec.structs import replace

from soba.core.messages import UserMessage
from soba.core.missed_runs import MissedRuns
from soba.engine.catch_up import add_missed_runs
from soba.session.session_log import SessionLog
from soba.store.log_entries import DETACHED_THREAD


def catch_up(log: SessionLog, missed: MissedRuns, mask: Callable[[str], str]) -> None:
    """Add those of the `missed` runs that the log lacks, and a note on where the session is.

    A hub sends runs again until it has seen this machine act, so the log may have some already.
    """
    reached = {one.caught_up_to for one in log.messages() if isinstance(one, UserMessage)}
    held = max((count for count, run in enumerate(missed.runs, 1) if run.id in reached), default=0)
    if log.conversation.thread and missed.runs[held:]:
        log.conversation.keep_thread(DETACHED_THREAD)  # the agent's own session lacks these runs
    add_missed_runs(log.conversation, replace(missed, runs=missed.runs[held:]), mask, hosted=False)
