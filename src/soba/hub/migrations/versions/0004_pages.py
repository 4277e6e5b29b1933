"""What the web pages list and search: runs' titles, keys' use, and apps' health."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    """Add the columns and tables."""
    op.add_column("runs", sa.Column("title", sa.Text()))
    op.add_column("keys", sa.Column("prefix", sa.Text()))
    op.add_column("keys", sa.Column("last_used", sa.Double()))
    op.create_table(
        "endings",
        sa.Column("app_id", sa.Text(), primary_key=True),
        sa.Column("hour", sa.Integer(), primary_key=True),
        sa.Column("cause", sa.Text(), primary_key=True),
        sa.Column("provider", sa.Text(), primary_key=True),
        sa.Column("total", sa.BigInteger(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
    )
    op.create_table(
        "providers",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("probe", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("fix", sa.Text(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("request_at", sa.Double(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
    )
