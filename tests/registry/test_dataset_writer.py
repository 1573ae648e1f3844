import gymnasium as gym
import numpy as np
import pytest

import offline_rl as orl
from support.data import SIMPLE, episode, outline


def test_a_writer_puts_episodes_on_disk_as_they_come_and_registers_them_at_the_end(home, monkeypatch):
    monkeypatch.setattr("offline_rl.registry.dataset_writer.FILE_BYTES", 1)
    with orl.DatasetWriter("live", spaces=SIMPLE) as writer:
        writer.add(episode([0, 1]))
        assert (len(list(home.rglob("*.parquet"))), orl.list_datasets()) == (1, [])
        with pytest.raises(orl.InputError, match="NaN"):
            writer.add(episode([0, np.nan]))
        writer.add(episode([2, 3]))
    assert outline(orl.open_dataset("live")) == {"0": ([0, 1], "terminated"), "1": ([2, 3], "terminated")}
    with pytest.raises(orl.InputError, match="closed"):
        writer.add(episode([4, 5]))


def test_a_crash_loses_no_episode_that_was_added():
    with pytest.raises(ZeroDivisionError), orl.DatasetWriter("live", spaces=SIMPLE) as writer:  # noqa: PT012
        writer.add(episode([0, 1]))
        writer.add(episode([0, 1 / 0]))
    assert orl.open_dataset("live").summary()["episodes"] == 1


def test_the_wrapper_records_episodes_including_unfinished_ones():
    observations = []
    with orl.RecordEpisodes(gym.make("CartPole-v1", max_episode_steps=3), "played") as env:
        for steps in (3, 0, 2, 1):
            observations.append([env.reset(seed=steps)[0], *(env.step(step % 2)[0] for step in range(steps))])
    episodes = list(env.dataset.episodes())
    assert [(recorded.actions.tolist(), recorded.end) for recorded in episodes] == [
        ([0, 1, 0], "truncated"),
        ([0, 1], "unfinished"),
        ([0], "unfinished"),
    ]
    assert episodes[1].observations.tolist() == np.array(observations[2]).tolist()
    assert env.dataset.summary()["environment"] == {"id": "CartPole-v1", "args": {"max_episode_steps": 3}}
