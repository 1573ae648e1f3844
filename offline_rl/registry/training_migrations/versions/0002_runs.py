"""Runs and sweeps."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String(32), nullable=False, unique=True),
        sa.Column("name", sa.Text, nullable=False, index=True),
        sa.Column("location", sa.Text, unique=True),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("scheduled", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("error", sa.Text),
        sa.Column("dataset", sa.Text, index=True),
        sa.Column("dataset_name", sa.Text, index=True),
        sa.Column("algorithm", sa.Text),
        sa.Column("sweep", sa.String(32), index=True),
        sa.Column("needs", sa.JSON, nullable=False),
        sa.Column("created", sa.String(32), nullable=False),
        sa.Column("started", sa.String(32)),
        sa.Column("identity", sa.Text),
        sa.Column("record_changed", sa.BigInteger),
        sa.Column("seconds", sa.Double),
        sa.Column("updated", sa.Double, nullable=False),
        sa.Column("updates", sa.BigInteger),
        sa.Column("mean_return", sa.Double),
        sa.Column("decision", sa.String(16)),
        sa.Column("gain", sa.Double, index=True),
        sa.Column("verdict", sa.JSON),
        sa.Column("verdict_text", sa.Text),
        sa.Column("search_text", sa.Text),
    )
    op.create_index("ix_runs_newest", "runs", ["created", "number", "search_text"])
