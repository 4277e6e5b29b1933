"""Runs' files, webhooks, and usage by user and day."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Add the columns, tables and indexes."""
    op.add_column("runs", sa.Column("traceparent", sa.Text()))
    _add_files()
    _add_metadata()
    _add_webhooks()
    _add_usage_and_erasure()


def _add_usage_and_erasure() -> None:
    op.add_column("runs", sa.Column("erased", sa.Boolean()))
    op.add_column(
        "sessions", sa.Column("erasures", sa.Integer(), nullable=False, server_default="0")
    )
    op.add_column("reservations", sa.Column("day", sa.Text()))
    op.add_column("reservations", sa.Column("model", sa.Text()))
    op.create_index("runs_by_app", "runs", ["app_id", "created"])
    op.create_index("runs_by_status", "runs", ["app_id", "status", "created"])
    op.create_index("runs_by_user_status", "runs", ["app_id", "user_id", "status", "created"])
    keys = ("app_id", "user_id", "day", "cost_class", "model")
    counts = (
        *("requests", "input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens"),
        *("reasoning_tokens", "without_cost", "without_tokens", "estimated"),
    )
    op.create_table(
        "daily_usage",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in keys),
        sa.Column("dollars", sa.Double(), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in counts),
    )
    op.create_index("daily_usage_by_day", "daily_usage", ["app_id", "day"])
    op.create_table(
        "counted_completions",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("created", sa.Double(), nullable=False, index=True),
    )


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


def _add_webhooks() -> None:
    op.add_column("machines", sa.Column("dismissed", sa.Boolean()))
    op.create_table(
        "webhooks",
        sa.Column("app_id", sa.Text(), primary_key=True),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("secret", sa.Text(), nullable=False),
        sa.Column("old_secret", sa.Text()),
        sa.Column("old_secret_until", sa.Double()),
        sa.Column("gone", sa.Boolean(), nullable=False),
        sa.Column("paused_until", sa.Double(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("dropped", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "webhook_deliveries",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("app_id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text()),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("claim", sa.Text()),
        sa.Column("due", sa.Double(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
    )
    op.create_index("webhook_deliveries_by_due", "webhook_deliveries", ["app_id", "due"])
    op.create_index("webhook_deliveries_by_age", "webhook_deliveries", ["app_id", "created"])
