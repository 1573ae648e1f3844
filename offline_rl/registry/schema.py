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
policy_registry = Tables("offline_rl.registry:policy_migrations", revision="0001", version_table="policies_version")
policy_metadata = sa.MetaData()
policy_versions = sa.Table(
    "policy_versions",
    policy_metadata,
    sa.Column("name", sa.String(100), primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("location", sa.Text, nullable=False),
    sa.Column("provenance", sa.JSON, nullable=False),
    sa.Column("rolled_back", sa.Boolean, nullable=False, server_default=sa.false()),
)
