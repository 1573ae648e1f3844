"""The two databases that the registry runs on."""

import os
import uuid

import pytest

KINDS = ["sqlite", "postgresql"]


def administer(statement):
    import psycopg

    with psycopg.connect(os.environ["OFFLINE_RL_TEST_POSTGRESQL"], autocommit=True) as connection:
        connection.execute(statement)


def new_database(kind):
    """The value of OFFLINE_RL_DATABASE_URL for an empty one."""
    if kind == "sqlite":
        return ""
    if not (server := os.environ.get("OFFLINE_RL_TEST_POSTGRESQL")):
        pytest.skip("there is no PostgreSQL to test on: run `.ci/with-postgresql make test`")
    administer(f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex}')}")
    return f"{server.rpartition('/')[0]}/{name}"
