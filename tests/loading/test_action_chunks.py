import numpy as np
import pytest

import offline_rl as orl
from offline_rl.storage import writer
from support.data import NUMBER, dataset_of, episode, in_order

SPACES = orl.AgentSpaces(NUMBER, NUMBER)


def counting(first, steps, end="terminated"):
    """Each step's observation, action and reward are its number."""
    numbers = np.arange(first, first + steps + 1)
    return episode(numbers, numbers[:-1, None].astype("f"), numbers[:-1], end)


def test_a_chunk_stops_at_its_episodes_end_and_its_target_spans_the_executed_steps():
    dataset = dataset_of(counting(1, 3), counting(10, 2, "truncated"), spaces=SPACES)
    batch = in_order(orl.OfflineData(dataset, discount=0.5, action_chunk={"length": 3, "execute": 2}))
    assert batch["action"].tolist() == [[1, 2, 3], [2, 3, 3], [3, 3, 3], [10, 11, 11], [11, 11, 11]]
    assert batch["chunk_mask"].sum(dim=1).tolist() == [3, 2, 1, 2, 1]
    assert batch["reward"].tolist() == [2, 3.5, 3, 15.5, 11]
    assert batch["discount"].tolist() == [0.25, 0, 0, 0.25, 0.5]
    assert batch["next_obs"][[0, 3, 4], 0].tolist() == [3, 12, 12]


@pytest.mark.parametrize("sequences", [None, orl.Sequences(5, 3)], ids=["steps", "sequences"])
def test_chunks_reach_across_the_segments_of_a_streamed_episode(sequences, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 600)
    dataset = dataset_of(counting(0, 1002), spaces=SPACES)
    chunk = {"length": 12, "execute": 1}
    data = orl.OfflineData(dataset, sequences=sequences, action_chunk=chunk, memory=40_000, engine="local")
    assert data.spec.reader.has_segments
    chunks = np.concatenate([batch["action"][batch["mask"]] for batch in data.loader.in_order()])
    assert np.array_equal(chunks[chunks[:, 0].argsort()], np.minimum(np.arange(1002)[:, None] + np.arange(12), 1001))
