"""Mark the runs whose machines have yet to complete their receipts."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Add `runs.awaits_receipt`."""
    op.add_column("runs", sa.Column("awaits_receipt", sa.Boolean()))
