"""The queue of runs, budgets with reservations, late receipts, and previews that share rows.

A replica of the first release may still be writing rows, so every new column has a default.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Add the columns, tables and indexes."""
    _add_queue()
    _add_budgets()
    op.add_column("runs", sa.Column("awaits_receipt", sa.Boolean()))
    op.add_column("runs", sa.Column("reserved_seq", sa.Integer()))
    op.add_column("runs", sa.Column("reserved_by", sa.Text()))
    op.add_column("events", sa.Column("parts", sa.LargeBinary()))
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


def _add_budgets() -> None:
    op.add_column("apps", sa.Column("user_budget", sa.Double(), nullable=True))
    op.create_table(
        "user_spending",
        sa.Column("app_id", sa.Text(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("dollars", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("app_id", "month", "user_id"),
    )
    op.create_table(
        "reservations",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("app_id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("dollars", sa.Double(), nullable=False),
        sa.Column("lease", sa.Double(), nullable=False),
        sa.Column("charged", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_reservations_app_id"), "reservations", ["app_id"], unique=False)
