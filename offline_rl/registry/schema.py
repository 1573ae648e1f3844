"""The registry's tables."""

import sqlalchemy as sa

from offline_rl.registry.database import Tables

registry = Tables("offline_rl.registry:migrations", revision="0001", version_table="alembic_version")

metadata = sa.MetaData()

versions = sa.Table(
    "dataset_versions",
    metadata,
    sa.Column("name", sa.String(100), primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("fingerprint", sa.String(64), nullable=False),
    sa.Column("location", sa.Text, nullable=False),
    sa.Column("episodes", sa.BigInteger, nullable=False),
    sa.Column("steps", sa.BigInteger, nullable=False),
    sa.Column("mean_return", sa.Double),
    sa.Column("created", sa.String(32), nullable=False),
    # A hash of the content and the options, by which a repeated import is recognised.
    sa.Column("identity", sa.String(64)),
    # A deleted version keeps its row, so that its number never comes to mean other data.
    sa.Column("deleted", sa.Boolean, nullable=False, server_default=sa.false()),
)

# Migrated on their own, so that a read-only registry from before they existed still serves its datasets.
training_registry = Tables("offline_rl.registry:training_migrations", revision="0002", version_table="policies_version")
training_metadata = sa.MetaData()

policy_versions = sa.Table(
    "policy_versions",
    training_metadata,
    sa.Column("name", sa.String(100), primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("location", sa.Text, nullable=False),
    sa.Column("provenance", sa.JSON, nullable=False),
    sa.Column("rolled_back", sa.Boolean, nullable=False, server_default=sa.false()),
)

runs = sa.Table(
    "runs",
    training_metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.String(32), nullable=False, unique=True),
    sa.Column("name", sa.Text, nullable=False, index=True),
    # Null once the run is deleted.
    sa.Column("location", sa.Text, unique=True),
    sa.Column("status", sa.String(16), nullable=False),
    # While this is set, only the scheduler changes the status.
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
    # Copied out of the verdict, to sort by.
    sa.Column("decision", sa.String(16)),
    sa.Column("gain", sa.Double, index=True),
    sa.Column("verdict", sa.JSON),
    sa.Column("verdict_text", sa.Text),
    # It is in the index, so that a search reads only the rows that match.
    sa.Column("search_text", sa.Text),
    sa.Index("ix_runs_newest", "created", "number", "search_text"),
)
