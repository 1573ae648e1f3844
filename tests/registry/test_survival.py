"""Imports in subprocesses that are killed, run out of disk space, or run concurrently."""

import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import offline_rl as orl
from support.data import SIMPLE, dataset_of, episode, flat_file

IMPORT = [Path(sys.executable).with_name("offline-rl"), "datasets", "import", "--name", "data"]


@pytest.fixture
def large_file():
    observations = np.random.default_rng(0).normal(size=(1_000_000, 4)).astype(np.float32)
    return flat_file("large.h5", len(observations), observations=observations)


def assert_only_the_first_version_is_there(first):
    assert [row["fingerprint"] for row in orl.list_datasets()] == [first.fingerprint]
    assert orl.verify_dataset("data") == 2
    assert dataset_of(episode([5, 6])).version == 2


def test_a_killed_import_leaves_the_registry_and_every_version_intact(home, large_file):
    first = dataset_of(episode([0, 1]))
    with subprocess.Popen([*IMPORT, large_file]) as process:
        while process.poll() is None and len(list(home.glob("datasets/*/data/*.parquet"))) < 2:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -9
    assert len(list(home.glob("datasets/*"))) == 2
    assert_only_the_first_version_is_there(first)
    assert set(map(str, home.glob("datasets/*"))) == {version["path"] for version in orl.list_datasets()}
    assert not list(home.glob("scratch/*"))


KILLED_WHILE_DELETING = """
import os, offline_rl, offline_rl.registry.cleanup as cleanup
cleanup._remove_version = lambda folder: os.kill(os.getpid(), 9)
offline_rl.delete_dataset("data")
"""


def test_the_next_writer_finishes_a_killed_deletion_and_leaves_a_live_writer_alone(home):
    deleted = dataset_of(episode([0, 1]))
    with orl.DatasetWriter("live", spaces=SIMPLE) as live:
        assert subprocess.run([sys.executable, "-c", KILLED_WHILE_DELETING]).returncode == -9
        assert deleted.path.exists()
        dataset_of(episode([2, 3]), name="other")
        assert not deleted.path.exists()
        live.add(episode([4, 5]))
    assert orl.verify_dataset("live") == 2


def test_an_import_that_runs_out_of_space_says_so_and_leaves_nothing(home, large_file):
    first = dataset_of(episode([0, 1]))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    result = subprocess.run([*IMPORT, large_file], preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "Error: File too large. Free some room, then try again.\n")
    assert list(home.glob("datasets/*")) == [first.path]
    assert_only_the_first_version_is_there(first)


@pytest.mark.slow
def test_eight_imports_at_once_under_one_name_get_distinct_versions(database):
    files = [flat_file(f"{rows}.h5", rows) for rows in range(1, 9)]
    processes = [subprocess.Popen([*IMPORT, file, "--json"], stdout=subprocess.PIPE) for file in files]
    summaries = [json.loads(process.communicate()[0]) for process in processes]
    assert sorted(summary["version"] for summary in summaries) == list(range(1, 9))
    steps = [orl.open_dataset(f"data@{summary['version']}").summary()["steps"] for summary in summaries]
    assert steps == list(range(1, 9))


ON_A_SMALL_DISK = """
mount -t tmpfs -o size=4m none "$OFFLINE_RL_HOME" || exit 77
"$@" small.h5 >/dev/null
"$@" large.h5; echo $?
cat /dev/zero >"$OFFLINE_RL_HOME/filler" 2>/dev/null
"$@" other.h5; echo $?
rm "$OFFLINE_RL_HOME/filler"
cp -r "$OFFLINE_RL_HOME" kept
"""


def with_mounts(script, *arguments):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("nothing can be mounted here")
    result = subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", *arguments], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("nothing can be mounted here")
    return result


READ_ONLY_HOME_AND_SMALL_TARGET = """
mkdir small && mount -t tmpfs -o size=1m none small || exit 77
mount --bind "$OFFLINE_RL_HOME" "$OFFLINE_RL_HOME" && mount -o remount,bind,ro "$OFFLINE_RL_HOME" || exit 77
"$1" datasets export data --out small/data.hdf5; echo $?
"$1" datasets export data --out "$OFFLINE_RL_HOME/data.hdf5"; echo $?
"$1" datasets import small.h5 --name other; echo $?
"$1" datasets delete data; echo $?
"$1" train job.yaml --out run >/dev/null; echo $?
"""


@pytest.mark.slow
def test_a_full_target_or_a_read_only_home_is_named_and_that_home_can_be_trained_from():
    orl.import_dataset(flat_file("large.h5", 100_000), name="data")
    flat_file("small.h5")
    Path("job.yaml").write_text("{dataset: data, algorithm: bc, training: {updates: 2}}")
    result = with_mounts(READ_ONLY_HOME_AND_SMALL_TARGET, IMPORT[0])
    assert result.stdout.split() == ["2", "2", "2", "2", "0"], result.stderr
    assert (result.stderr.count("MB left"), result.stderr.count("Read-only file system")) == (1, 3)
    assert "Traceback" not in result.stderr


def test_a_full_disk_leaves_the_registry_and_every_version_intact(home, large_file, monkeypatch):
    home.mkdir()
    flat_file("small.h5", 5)
    flat_file("other.h5", 6)
    result = with_mounts(ON_A_SMALL_DISK, *IMPORT)
    assert (result.stdout.split(), result.stderr.count("No space left on device. Free some room")) == (["2", "2"], 2)
    monkeypatch.setenv("OFFLINE_RL_HOME", "kept")
    first = orl.open_dataset("data")
    assert list(Path("kept/datasets").resolve().iterdir()) == [first.path]
    assert_only_the_first_version_is_there(first)
