import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import offline_rl as orl
from offline_rl.registry import schema
from support.data import dataset_of, episode

pytestmark = pytest.mark.usefixtures("database")


def test_a_name_opens_its_newest_version_and_older_ones_stay():
    first, second = dataset_of(episode([0, 1])), dataset_of(episode([0, 1, 2]))
    assert (first.version, second.version) == (1, 2)
    assert orl.open_dataset("data").fingerprint == second.fingerprint
    assert orl.open_dataset("data@1").fingerprint == first.fingerprint != second.fingerprint
    assert [(row["name"], row["version"], row["steps"]) for row in orl.list_datasets()] == [
        ("data", 1, 1),
        ("data", 2, 2),
    ]


def test_a_copied_version_opens_without_the_registry(tmp_path, home, monkeypatch):
    shutil.copytree(dataset_of(episode([0, 1, 2])).path, tmp_path / "copy")
    shutil.rmtree(home)
    monkeypatch.delenv("OFFLINE_RL_DATABASE_URL")
    assert [len(stored) for stored in orl.open_dataset("copy").episodes()] == [2]


def test_the_home_folder_can_be_moved(tmp_path, home, monkeypatch):
    dataset_of(episode([0, 1, 2]))
    monkeypatch.setenv("OFFLINE_RL_HOME", str(home.rename(tmp_path / "moved")))
    assert [len(stored) for stored in orl.open_dataset("data").episodes()] == [2]


def test_imports_at_the_same_time_get_distinct_versions():
    with ThreadPoolExecutor(6) as threads:
        datasets = list(threads.map(lambda steps: dataset_of(episode(range(steps))), range(2, 8)))
    assert sorted(dataset.version for dataset in datasets) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("reference", "message"), [("dta", "Did you mean 'data'"), ("data@3", "Its newest is 1")])
def test_an_unknown_reference_says_what_exists(reference, message):
    dataset_of(episode([0, 1]))
    with pytest.raises(orl.InputError, match=message):
        orl.open_dataset(reference)


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".", "a@1", "x'; DROP TABLE dataset_versions; --"])
def test_a_name_cannot_be_a_path_or_a_query(name):
    with pytest.raises(orl.InputError, match="cannot name a dataset"):
        dataset_of(episode([0, 1]), name=name)


def test_the_migrations_build_exactly_the_declared_tables():
    with schema.registry.reading() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.registry.revision
        assert compare_metadata(context, schema.metadata) == []


def test_a_registry_from_a_newer_release_is_refused():
    with schema.registry.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(orl.InputError, match="newer release"):
        orl.list_datasets()


def test_a_deleted_versions_number_is_not_given_again_and_the_one_before_is_the_newest():
    dataset_of(episode([0, 1]))
    dataset_of(episode([0, 1, 2]))
    orl.delete_dataset("data@2")
    assert [row["version"] for row in orl.list_datasets(newest=True)] == [1]
    assert dataset_of(episode([3, 4])).version == 3


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("mysql://me:secret@127.0.0.1/db", 2, "must be like"),
        ("postgresql://me:secret@127.0.0.1:1/db", 1, "cannot be used"),
    ],
)
def test_a_database_that_cannot_be_used_is_named_without_its_password(cli, monkeypatch, url, status, message):
    monkeypatch.setenv("OFFLINE_RL_DATABASE_URL", url)
    outcome = cli("datasets", "list")
    assert (outcome.status, message in outcome.err, "secret" in outcome.err) == (status, True, False)
