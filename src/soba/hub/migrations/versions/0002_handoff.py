"""An index of runs by their session."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Let a session's history be read without searching all of a user's runs."""
    op.create_index("runs_by_session", "runs", ["session_id", "created"])
