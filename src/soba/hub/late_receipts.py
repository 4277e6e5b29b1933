"""Completes the receipt of a run that the hub ended, when its machine returns."""

import sqlalchemy as sa

from soba.core.hub_protocol import EventBatch, EventsAck
from soba.hub.runs import RunRow


def store_late_events(db: sa.Connection, run: RunRow, batch: EventBatch) -> EventsAck:
    """Take a batch from the machine of a run that has already ended. The run's row is locked."""
    return EventsAck(run.id, run.attempt, 0, over=True)
