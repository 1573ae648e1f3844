"""The registry's tables, and a connection on which they are up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from offline_rl.errors import InputError

REVISION = "0001"
"""The newest migration. Knowing it saves importing Alembic on every command."""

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
    # What makes two imports the same.
    sa.Column("identity", sa.String(64)),
    # A deleted version keeps its row, so that its number never comes to mean other data.
    sa.Column("deleted", sa.Boolean, nullable=False, server_default=sa.false()),
)


@contextmanager
def transaction(path: Path) -> Iterator[sa.Connection]:
    """Holds the write lock throughout, so that processes take turns at migrating and at numbering versions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 60, "isolation_level": None})
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    try:
        with engine.begin() as connection:
            if (found := _revision(connection)) != REVISION:
                _migrate(connection, found, path)
            yield connection
    except sa.exc.DatabaseError as error:
        raise InputError(f"The registry {path} cannot be used: {error.orig}.") from None
    finally:
        engine.dispose()


def _revision(connection: sa.Connection) -> Any:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(sa.text("SELECT version_num FROM alembic_version"))


def _migrate(connection: sa.Connection, found: str | None, path: Path) -> None:
    from alembic import command
    from alembic.config import Config

    if found is not None and found > REVISION:
        raise InputError(f"The registry {path} was written by a newer release (revision {found}). Upgrade offline-rl.")
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "offline_rl.registry:migrations")
    command.upgrade(config, "head")
