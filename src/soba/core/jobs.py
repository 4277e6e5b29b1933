"""What a front end is told of a job: a command that runs in the background."""

from msgspec import Struct


class JobStatus(Struct, frozen=True):
    """One job, as it stands now."""

    id: int
    command: str
    running: bool
    exit_code: int | None
    """None if the job is running, or was stopped."""
    seconds: float
    """How long it has run."""
