"""The queue of runs, and when each machine was last heard from.

A replica of the first release may still be writing rows, so every new column has a default.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Add the columns, tables and indexes."""
    _add_queue()
    op.create_index("runs_by_session", "runs", ["session_id", "created"])


def _add_queue() -> None:
    op.add_column("machines", sa.Column("last_seen", sa.Double()))
    for column in (
        sa.Column("priority", sa.Text(), nullable=False, server_default="interactive"),
        sa.Column("wait_seconds", sa.Double(), nullable=False, server_default="0"),
        sa.Column("queued", sa.Double()),
        sa.Column("admitted", sa.Double()),
        sa.Column("check_after", sa.Double(), nullable=False, server_default="0"),
    ):
        op.add_column("runs", column)
    unfinished = sa.text("finished IS NULL")
    op.create_index(
        "runs_open_by_app",
        "runs",
        ["app_id", "dispatched", "user_id"],
        sqlite_where=unfinished,
        postgresql_where=unfinished,
    )
