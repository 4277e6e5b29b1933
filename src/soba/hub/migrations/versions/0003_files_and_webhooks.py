"""Runs' files, webhooks, and usage by user and day."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Add the columns, tables and indexes."""
    _add_files()
    _add_metadata()


def _add_metadata() -> None:
    op.add_column("runs", sa.Column("metadata", sa.LargeBinary()))


def _add_files() -> None:
    op.create_table(
        "files",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("app_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text()),
        sa.Column("role", sa.Text()),
        sa.Column("name", sa.Text()),
        sa.Column("size", sa.BigInteger()),
        sa.Column("created", sa.Double(), nullable=False),
    )
    op.create_index("files_by_run", "files", ["run_id", "created"])
    op.create_table(
        "file_chunks",
        sa.Column("file_id", sa.Text(), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
