"""Previews that are shown before they are stored, and that share rows."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Add a run's reservation of sequence numbers, and the parts of a row of previews."""
    op.add_column("runs", sa.Column("reserved_seq", sa.Integer()))
    op.add_column("runs", sa.Column("reserved_by", sa.Text()))
    op.add_column("events", sa.Column("parts", sa.LargeBinary()))
