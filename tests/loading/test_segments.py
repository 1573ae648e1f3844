"""Episodes that are larger than the pool, and data that was stored in order."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.connectors.batch import unstack_batch
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.episode_pool import EpisodePool
from offline_rl.loading.read_plan import RankInfo, ReadPosition
from offline_rl.storage import writer
from support.data import assert_same, column, dataset_of, episode


class Smoothing(orl.TargetPiece):
    """Makes the rewards, and so the returns, depend on both neighbours."""

    look_back = look_ahead = 2

    def forward(self, window):
        window["reward"] = window.view("reward", [-2, 0, 2]).mean(dim=2) + window["obs"][..., 0] / 1000


class CentredReturns(orl.TargetPiece):
    """Is fitted to returns, and reads those of the next step."""

    look_ahead = 1

    def build(self, setup):
        self.register_buffer("mean", torch.zeros(()))

    def fit(self, windows):
        self.mean.copy_(torch.cat([window["returns"][window["acted"]] for window in windows()]).mean())

    def forward(self, window):
        window["next_return"] = window.view("returns", 1) - self.mean


def samples(data):
    """Every sample of an epoch, keyed by its first reward, which is unique."""
    by_reward = {}
    for batch in data.batches(1, epochs=1):
        flat = {key: vars(value) if isinstance(value, orl.History) else value for key, value in batch.items()}
        assert by_reward.setdefault(float(batch["reward"][0]), flat) is flat
    return by_reward


def loader_for_rank(data, rank_info, batch_size):
    return DataLoader(data.loader.spec, torch.device("cpu"), rank_info, batch_size)


@pytest.fixture
def pool_sizes(monkeypatch):
    sizes = []
    original_init = EpisodePool.__init__

    def record(pool, *arguments):
        original_init(pool, *arguments)
        sizes.append(sum(tensor.nbytes for tensor in pool.columns.values()))

    monkeypatch.setattr(EpisodePool, "__init__", record)
    return sizes


@pytest.mark.parametrize("sequences", [None, orl.Sequences(5, 3)], ids=["steps", "sequences"])
@pytest.mark.parametrize(
    "targets",
    [["returns", "n_step"], [Smoothing(), "returns", CentredReturns(), orl.NStep(3)]],
    ids=["plain", "custom"],
)
def test_segments_give_the_samples_that_whole_episodes_give(targets, sequences, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 600)
    rng = np.random.default_rng(0)
    shapes = [(403, 404, "terminated"), (300, 301, "truncated"), (7, 8, "truncated"), (251, 251, "unfinished")]
    dataset = dataset_of(
        *(
            episode(np.arange(observations) + 1000 * index, [0] * steps, rng.normal(size=steps), end)
            for index, (steps, observations, end) in enumerate(shapes)
        )
    )
    pieces = {"env_to_module": [orl.FrameStacking(3)], "learner": targets, "module_to_env": []}
    whole, streamed = (
        orl.OfflineData(dataset, connectors=pieces, sequences=sequences, memory=memory, discount=0.999)
        for memory in ("2GB", 30_000)
    )
    assert sum(shard.cut is not None for shard in streamed.spec.reader.shards) > 8
    expected, actual = samples(whole), samples(streamed)
    assert expected.keys() == actual.keys()
    for key, sample in expected.items():
        if not sample["final_discount"].any():
            # Nothing lies beyond a terminal step, so any observation may stand for it.
            del sample["final_obs"], actual[key]["final_obs"]
        assert_same(sample, actual[key], 2e-5)


def test_one_episode_of_a_million_steps_streams_with_its_whole_returns(pool_sizes):
    steps, budget = 1_000_000, 12_000_000
    dataset = dataset_of(episode(np.arange(steps + 1), end="truncated"))
    batches = list(orl.OfflineData(dataset, memory=budget, discount=1).batches(8192, epochs=1))
    seen, returns, final = (
        torch.cat([batch[key] for batch in batches]).flatten() for key in ("obs", "returns", "final_obs")
    )
    assert len(seen.unique()) == steps
    assert torch.equal(returns, steps - seen)
    assert (final == steps).all()
    assert max(pool_sizes) <= budget / 2


def test_episodes_of_images_stream_through_a_pool_smaller_than_one(pool_sizes):
    spaces = orl.AgentSpaces(Box(0, 255, (84, 84, 3), np.uint8), Discrete(2))
    frames = np.random.default_rng(0).integers(0, 256, (1201, 84, 84, 3), np.uint8)
    dataset = dataset_of(
        orl.Episode(observations=frames, actions=np.zeros(1200, int), rewards=np.ones(1200), end="terminated"),
        spaces=spaces,
    )
    seen = set()
    for batch in orl.OfflineData(dataset, memory="8MB").batches(32, epochs=1):
        assert np.array_equal(batch["next_obs"], frames[batch["step"].numpy() + 1])
        seen.update(column(batch["step"]))
    assert len(seen) == 1200
    assert max(pool_sizes) <= 4e6 < frames.nbytes / 6


@pytest.mark.parametrize("seed", range(3))
def test_data_stored_in_order_of_return_is_well_mixed(seed, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 1000)
    dataset = dataset_of(*(episode(range(41), rewards=[rank / 400] * 40) for rank in range(400)))
    data = orl.OfflineData(dataset, memory=100_000)
    assert len(data.loader._plan.shard_groups(0)) > 20
    means = np.array([batch["reward"].mean() for batch in data.batches(256, seed=seed, epochs=1)])
    # Read in order they would deviate by 0.29, in windows dealt at random by 0.075, and fully shuffled by 0.018.
    assert means.std() < 0.045


def test_learners_that_share_one_long_episode_serve_each_step_once(monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 600)
    dataset = dataset_of(episode(range(1001)))
    seen = []
    for rank in range(3):
        loader = loader_for_rank(orl.OfflineData(dataset, memory=50_000, discount=1), RankInfo(rank, 3), batch_size=3)
        assert loader.resident
        for chunk in loader.chunks(3, seed=0, start=ReadPosition(), epochs=1):
            seen += [(batch["obs"].item(), batch["returns"].item()) for batch in unstack_batch(chunk.batches)]
    assert sorted(seen) == [(step, 1000 - step) for step in range(1000)]


@pytest.mark.parametrize(("learners", "batch_size"), [(2, 256), (3, 256), (4, 64)])
@pytest.mark.parametrize("memory", ["2GB", 150_000])
def test_every_sequence_is_drawn_equally_often_with_any_number_of_learners(learners, batch_size, memory, monkeypatch):
    """Short episodes have many more sequences for their rows, and a batch of two leaves two learners idle."""
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 10_000)
    lengths = [8] * 400 + [200] * 16
    served = []
    dataset = dataset_of(*(episode(np.arange(steps + 1) + 1000 * index) for index, steps in enumerate(lengths)))
    for rank in range(learners):
        data = orl.OfflineData(dataset, sequences=orl.Sequences(32, 0), memory=memory)
        rank_info = RankInfo(rank, learners)
        loader = loader_for_rank(data, rank_info, batch_size)
        starts = [value for batch in loader.in_order() for value in column(batch["obs"].values[:, 0])]
        assert len(starts) == 512 * len(rank_info.share_of(batch_size // 32)) // (batch_size // 32)
        served += starts
    assert sorted(served) == [
        1000 * index + step for index, steps in enumerate(lengths) for step in range(0, steps, 32)
    ]
