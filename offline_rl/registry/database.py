"""Connections to the registry's database: SQLite in the home folder, or PostgreSQL."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

import sqlalchemy as sa

from offline_rl.errors import InputError, StorageError
from offline_rl.extras import require_extra
from offline_rl.registry.home import home_folder

URL_VARIABLE = "OFFLINE_RL_DATABASE_URL"
_ADVISORY_LOCK_KEY = int.from_bytes(b"offl-rl")
"""The key of the PostgreSQL advisory lock that serialises writers."""

# Alembic keeps its context in globals.
_migration_lock = Lock()


@dataclass(frozen=True)
class Tables:
    """A set of tables in the registry's database. They are migrated on connection if they are out of date."""

    migrations: str
    """Alembic's scripts, as `package:folder`."""
    revision: str
    """The newest revision. Knowing it saves importing Alembic on every command."""
    version_table: str

    def reading(self) -> AbstractContextManager[sa.Connection]:
        return self._connection(writes=False)

    def writing(self) -> AbstractContextManager[sa.Connection]:
        """One transaction. Writers are serialised, so what is read in it stays true until it ends."""
        return self._connection(writes=True)

    @contextmanager
    def _connection(self, writes: bool) -> Iterator[sa.Connection]:
        engine = _engine(_url(), os.getpid())
        try:
            with engine.connect() as connection:
                if self._stored_revision(connection) != self.revision:
                    with _migration_lock, _write_transaction(connection):
                        self._migrate(connection)
                if writes:
                    with _write_transaction(connection):
                        yield connection
                else:
                    yield connection
        except sa.exc.DatabaseError as error:
            unwritable = getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_READONLY", "SQLITE_FULL"))
            error_class = StorageError if isinstance(error, sa.exc.OperationalError) and not unwritable else InputError
            raise error_class(
                f"The registry {_display_name(engine.url)} cannot be used: {str(error.orig).strip()}."
            ) from None

    def _stored_revision(self, connection: sa.Connection) -> Any:
        if connection.dialect.name == "sqlite":
            exists = sa.text("SELECT 1 FROM sqlite_master WHERE name = :name")
        else:
            exists = sa.text("SELECT to_regclass(:name)")
        if connection.scalar(exists, {"name": self.version_table}) is None:
            return None
        return connection.exec_driver_sql(f"SELECT version_num FROM {self.version_table}").scalar()

    def _migrate(self, connection: sa.Connection) -> None:
        from alembic import command
        from alembic.config import Config

        stored_revision = self._stored_revision(connection)
        if stored_revision is not None and stored_revision > self.revision:
            raise InputError(
                f"The registry {_display_name(connection.engine.url)} was written by a newer release "
                f"(revision {stored_revision}). Upgrade offline-rl."
            )
        config = Config(attributes={"connection": connection, "version_table": self.version_table})
        config.set_main_option("script_location", self.migrations)
        command.upgrade(config, "head")


@contextmanager
def _write_transaction(connection: sa.Connection) -> Iterator[None]:
    connection.rollback()
    with connection.begin():
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK_KEY)))
        yield


def _url() -> sa.URL:
    if not (text := os.environ.get(URL_VARIABLE)):
        url = sa.URL.create("sqlite", database=str(home_folder() / "registry.db"))
        Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
        return url
    try:
        url = sa.make_url(text)
        if "@" in f"{url.host}{url.database}":
            raise ValueError("a part of the password would be taken for the host")
        if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            return url.set(drivername="postgresql+psycopg")
    except (sa.exc.ArgumentError, ValueError):
        pass
    raise InputError(
        f"{URL_VARIABLE} must be like postgresql://USER:PASSWORD@HOST/DATABASE, with %40 for an @ in the password. "
        "For SQLite, unset it."
    )


def _display_name(url: sa.URL) -> str:
    """The database's name for messages, without the password or the query, which may also hold one."""
    return str(url.database) if url.drivername == "sqlite" else f"postgresql://{url.host or ''}/{url.database or ''}"


@lru_cache(maxsize=2)
def _engine(url: sa.URL, pid: int) -> sa.Engine:
    """Cached per process id, since a forked process must not share connections."""
    if url.drivername == "sqlite":
        return sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 60, "isolation_level": None})
    require_extra("psycopg", "postgresql", "A registry on PostgreSQL")
    connect_args = {} if "connect_timeout" in url.query else {"connect_timeout": 10}
    return sa.create_engine(url, pool_pre_ping=True, pool_size=8, max_overflow=40, connect_args=connect_args)
