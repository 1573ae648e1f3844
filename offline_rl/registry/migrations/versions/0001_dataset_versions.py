"""Names and versions of datasets."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "dataset_versions",
        sa.Column("name", sa.String(100), primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("location", sa.Text, nullable=False),
        sa.Column("episodes", sa.BigInteger, nullable=False),
        sa.Column("steps", sa.BigInteger, nullable=False),
        sa.Column("mean_return", sa.Double),
        sa.Column("created", sa.String(32), nullable=False),
        sa.Column("identity", sa.String(64)),
        sa.Column("deleted", sa.Boolean, nullable=False, server_default=sa.false()),
    )
