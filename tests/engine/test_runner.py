"""The stamps on a run's events."""

from datetime import UTC, datetime

from support.command import events_of
from support.script import bash


def test_every_event_has_a_time_and_a_top_level_run_has_no_parent(soba, server):
    before = datetime.now(UTC).replace(microsecond=0)
    server.play(bash("echo hi"), "Done.")
    lines = events_of(soba("--json", "task"))
    times = [datetime.fromisoformat(line["time"]) for line in lines]
    assert before <= times[0] and times == sorted(times) and times[-1] <= datetime.now(UTC)
    assert not any("parent_run_id" in line for line in lines)
    assert {event.parent_run_id for event in soba.events("Done.")} == {None}
