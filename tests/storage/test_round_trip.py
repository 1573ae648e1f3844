from dataclasses import replace
from datetime import UTC, datetime

import duckdb
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings

import offline_rl as orl
from offline_rl.storage import writer
from support import strategies
from support.data import NUMBER, SIMPLE, assert_same, dataset_of, episode, random_episode


@settings(max_examples=40)
@given(strategies.agent_spaces, strategies.lengths)
def test_any_nested_space_comes_back_exactly(spaces, lengths):
    written = [random_episode(spaces, steps, seed) for seed, steps in enumerate(lengths)]
    dataset = orl.Dataset(dataset_of(*written, spaces=spaces).path)
    assert dataset.spaces["agent"].to_json() == spaces.to_json()
    for before, after in zip(written, dataset.episodes(), strict=True):
        for field in ("observations", "actions", "rewards"):
            assert_same(getattr(before, field), getattr(after, field))


@pytest.mark.parametrize("shape", [(32, 32, 1), (32, 32, 4), (2, 64, 64)])
def test_images_come_back_byte_for_byte(shape):
    spaces = orl.AgentSpaces(Box(0, 255, shape, np.uint8), Discrete(2))
    written = random_episode(spaces, 3, seed=0)
    (read,) = dataset_of(written, spaces=spaces).episodes()
    assert read.observations.shape == (4, *shape)
    assert read.observations.tobytes() == written.observations.tobytes()


def test_info_keys_that_come_and_go_stay_absent_where_they_were():
    infos = [{}, {"speed": 1.5}, {"speed": 2.5, "result": {"won": True, "by": ("time", None)}}]
    (read,) = dataset_of(episode([0, 1, 2], infos=infos)).episodes()
    assert read.infos == infos


def test_labels_and_extra_columns_survive():
    when = datetime(2024, 5, 1, 12, tzinfo=UTC)
    labels = {"id": "night", "group": "pump 1", "start_time": when, "end_time": when, "tags": {"shift": [1, "b"]}}
    masks = np.array([[1, 0], [1, 1], [0, 1]], bool)
    written = episode([0, 1, 2], action_logps=[-1.0, -2.0], action_masks=masks, extras={"q": np.eye(2)}, **labels)
    (read,) = dataset_of(written).episodes()
    assert {name: getattr(read, name) for name in labels} == labels
    assert_same((read.action_logps, read.action_masks, read.extras["q"]), (np.array([-1.0, -2.0]), masks, np.eye(2)))


def test_a_missing_final_observation_and_missing_rewards_stay_missing():
    dataset = dataset_of(replace(episode([0, 1], [0, 1], end="truncated"), rewards=None))
    (read,) = dataset.episodes()
    assert (len(read.observations), read.rewards, read.end) == (2, None, "truncated")
    assert dataset.summary()["mean_return"] is None


def test_agents_that_act_for_2_and_4_steps_make_one_episode_of_4():
    spaces = {"short": SIMPLE, "long": orl.AgentSpaces(NUMBER, Discrete(3))}
    written = orl.MultiAgentEpisode(agents={"short": episode([0, 1, 2]), "long": episode([0, 1, 2, 3, 4])})
    dataset = dataset_of(written, spaces=spaces)
    (read,) = dataset.episodes()
    assert (dataset.summary()["episodes"], dataset.summary()["steps"], len(read)) == (1, 4, 4)
    assert {agent: trajectory.total_reward for agent, trajectory in read.agents.items()} == {"short": 2, "long": 4}


def test_an_episode_too_long_for_a_row_group_is_cut_into_segments_and_read_whole(monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 200)
    dataset = dataset_of(episode([-2, -1]), episode(range(1001)), episode([-4, -3]))
    assert len(dataset.manifest.files[0].row_groups) > 10
    observations = [read.observations.ravel().tolist() for read in dataset.episodes()]
    assert observations == [[-2, -1], list(range(1001)), [-4, -3]]


def test_pandas_and_duckdb_read_the_files_without_our_code():
    spaces = orl.AgentSpaces(Dict(level=NUMBER, mode=Discrete(3)), Discrete(2))
    observations = {"level": np.array([[0.5], [1.5], [2.5]], np.float32), "mode": np.array([0, 1, 2])}
    written = orl.Episode(observations=observations, actions=np.array([1, 0]), rewards=np.array([5.0, 6.0]))
    folder = dataset_of(written, spaces=spaces).path / "data"
    frame = pd.read_parquet(folder)
    assert frame["obs.mode"].tolist() == [0, 1, 2]
    assert frame["action"].isna().tolist() == [False, False, True]
    query = 'SELECT sum(reward), max("obs.level"[1]) FROM read_parquet(?)'
    assert duckdb.execute(query, [f"{folder}/*.parquet"]).fetchall() == [(11, 2.5)]


class TestFingerprint:
    first, second = episode([0, 1, 2]), episode([5, 6])

    def test_ignores_order_ids_and_file_boundaries(self, monkeypatch):
        plain = dataset_of(self.first, self.second)
        monkeypatch.setattr("offline_rl.registry.dataset_writer.FILE_BYTES", 1)
        other = dataset_of(replace(self.second, id="x"), self.first)
        assert len(other.manifest.files) == 2
        assert other.fingerprint == plain.fingerprint

    def test_changes_with_any_content(self):
        variants = [
            [self.first],
            [self.first, self.first],
            [replace(self.first, end="truncated")],
            [episode([0, 1, 3])],
            [episode([0, 1, 2], [0, 1])],
            [episode([0, 1, 2], rewards=[1, 2])],
        ]
        fingerprints = [dataset_of(*episodes).fingerprint for episodes in variants]
        fingerprints.append(dataset_of(self.first, spaces=orl.AgentSpaces(NUMBER, Discrete(3))).fingerprint)
        assert len(set(fingerprints)) == len(fingerprints)
