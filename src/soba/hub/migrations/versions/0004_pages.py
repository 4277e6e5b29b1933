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
