import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import offline_rl as orl
from offline_rl.connectors.batch import unstack_batch
from offline_rl.loading.batch_feed import BatchFeed
from offline_rl.loading.prefetch import prefetched
from offline_rl.loading.read_plan import RankInfo, ReadPlan, ReadPosition
from offline_rl.storage import writer
from support.data import assert_same, column, dataset_of, episode, flat_file

STREAMING = 20_000


@pytest.fixture
def dataset(monkeypatch):
    """2,000 steps in many row groups. Each observation is unique, and one more than the one before it."""
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 2000)
    ends = itertools.cycle(["terminated", "truncated"])
    return dataset_of(*(episode(range(start, start + 21), end=next(ends)) for start in range(0, 10_000, 100)))


@pytest.mark.parametrize("memory", ["2GB", STREAMING])
def test_an_epoch_covers_every_step_with_its_own_successor(dataset, memory):
    data = orl.OfflineData(dataset, memory=memory)
    batches = list(data.batches(32, epochs=1))
    assert data.loader.resident == (memory != STREAMING)
    assert {len(batch["obs"]) for batch in batches} == {32}
    seen = {value for batch in batches for value in column(batch["obs"])}
    assert seen == {start + step for start in range(0, 10_000, 100) for step in range(20)}
    assert all((batch["next_obs"] == batch["obs"] + 1).all() for batch in batches)


@pytest.mark.parametrize("memory", ["2GB", STREAMING])
def test_ray_and_local_give_the_same_batches(dataset, memory, embedded_ray, monkeypatch):
    monkeypatch.setattr("offline_rl.loading.shard_reader._TASK_BYTES", 4000)
    local, ray = (
        orl.OfflineData(dataset, connectors=[orl.FrameStacking(2)], engine=engine, memory=memory)
        for engine in ("local", "ray")
    )
    expected = list(local.batches(64, seed=3, epochs=2))
    # Workers have their own copy of the module, so a read in this process would fail.
    monkeypatch.setattr("offline_rl.storage.reader.open_parquet", None)
    for local_batch, ray_batch in zip(expected, ray.batches(64, seed=3, epochs=2), strict=True):
        assert_same(local_batch, ray_batch)
    assert len(expected) > 60


def test_ray_and_local_store_the_same_content(embedded_ray, monkeypatch):
    monkeypatch.setattr("offline_rl.sources.tables.reader.FILE_BYTES", 500)
    path = flat_file("flat.h5", rows=100, terminals=np.arange(100) % 10 == 9)
    local, ray = (orl.import_dataset(path, name=engine, engine=engine) for engine in ("local", "ray"))
    assert len(ray.manifest.files) > 1
    assert (ray.fingerprint, ray.manifest.files) == (local.fingerprint, local.manifest.files)


def test_megabytes_of_recorded_episodes_are_written_through_ray(embedded_ray):
    long = episode(range(200_000))
    assert dataset_of(long, engine="ray").fingerprint == dataset_of(long, engine="local").fingerprint


def test_bad_input_on_a_ray_worker_is_the_same_clear_error(embedded_ray):
    with pytest.raises(orl.InputError, match=r"^'rewards' is missing or NaN at row 1.*leave the row out\.\Z"):
        orl.import_dataset(flat_file("flat.h5", rows=2, rewards=[1, np.nan]), name="data", engine="ray")
    assert orl.list_datasets() == []


def test_the_seed_decides_the_order(dataset):
    orders = [column(next(orl.OfflineData(dataset).batches(64, seed=seed))["obs"]) for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert orders[0] != sorted(orders[0])


@pytest.mark.parametrize("memory", ["2GB", STREAMING])
def test_a_stream_resumes_from_a_position_with_exactly_the_next_batch(dataset, memory):
    def feed(start):
        return BatchFeed(orl.OfflineData(dataset, memory=memory).loader.chunks(64, 0, start), start)

    whole = feed(ReadPosition())
    for _ in range(45):
        whole.take_one()
    resumed = feed(whole.position)
    taken = 0
    while taken < 35:
        for batch in unstack_batch(resumed.take(min(resumed.ready(), 6))):
            assert_same(whole.take_one(), batch)
            taken += 1
        assert resumed.position == whole.position


def test_streaming_fits_the_same_statistics(dataset):
    resident, streamed = (orl.OfflineData(dataset, connectors=[], memory=memory) for memory in ("2GB", STREAMING))
    resident.loader.preload()
    streamed.loader.preload()
    assert_same(dict(resident.connectors.state_dict()), dict(streamed.connectors.state_dict()), 1e-12)


def test_the_number_of_python_calls_does_not_grow_with_the_batch(dataset):
    data = orl.OfflineData(dataset, connectors=[orl.FrameStacking(3), orl.PreviousActionsAndRewards()])
    pool = data.loader._resident_pool

    def calls(rows):
        starts = pool.starts(1)[:rows]
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            data.spec.batch_maker.gather(pool, starts)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(2)
    assert calls(2000) == calls(2)


def test_closing_the_iterator_ends_its_threads(dataset):
    before = set(threading.enumerate())
    batches = orl.OfflineData(dataset, memory=STREAMING).batches(8)
    next(batches)
    assert set(threading.enumerate()) - before
    batches.close()
    assert not set(threading.enumerate()) - before


def test_a_budget_that_is_too_small_says_what_is_needed(dataset):
    with pytest.raises(orl.InputError, match=r"Raise resources\.memory to at least 1MB"):
        orl.OfflineData(dataset, memory=100)


def test_learners_get_equal_disjoint_shares_in_windows_of_half_the_budget():
    sizes = tuple(np.random.default_rng(0).integers(1, 20, 50).tolist())
    shares = [ReadPlan(sizes, sizes, 100, RankInfo(rank, 3), 3).shard_groups(epoch=1) for rank in range(3)]
    rows = [
        [(shard, row) for window in share for shard, start, stop in window for row in range(start, stop)]
        for share in shares
    ]
    assert sorted(itertools.chain(*rows)) == [(shard, row) for shard, size in enumerate(sizes) for row in range(size)]
    assert np.ptp([len(rank_rows) for rank_rows in rows]) <= 1
    windows = itertools.chain(*shares)
    assert max(sum(sizes[shard_slice.shard_index] for shard_slice in window) for window in windows) <= 50


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch's OpenMP cannot be reached by name")
def test_the_prefetch_thread_uses_one_openmp_thread_and_other_threads_keep_theirs():
    torch.set_num_threads(2)
    try:
        assert list(prefetched((torch.get_num_threads() for _ in range(1)), ahead=1)) == [1]
        with ThreadPoolExecutor(1) as later:
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (2, 2)
    finally:
        torch.set_num_threads(1)
