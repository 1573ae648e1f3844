import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from support.data import column, flat_file, in_order, outline, warned


def flags(rows, *set_rows):
    return np.isin(np.arange(rows), set_rows)


def imported(path="flat.h5", options=None, **arrays):
    return orl.import_dataset(flat_file(path, **arrays), name="data", **options or {})


def lengths_and_ends(dataset):
    return [(len(episode), episode.end) for episode in dataset.episodes()]


def test_a_terminal_a_timeout_and_an_unflagged_tail_make_three_episodes():
    dataset = imported(terminals=flags(7, 2), timeouts=flags(7, 4))
    assert lengths_and_ends(dataset) == [(3, "terminated"), (2, "truncated"), (2, "unfinished")]
    assert column(in_order(orl.OfflineData(dataset))["obs"]) == list(range(7))


def test_a_step_with_both_flags_terminated_and_its_target_is_its_reward():
    dataset = imported(rows=1, terminals=[True], timeouts=[True])
    batch = in_order(orl.OfflineData(dataset))
    assert lengths_and_ends(dataset) == [(1, "terminated")]
    assert [column(batch[key]) for key in ("reward", "discount", "has_target")] == [[1], [0], [True]]


class TestNextObservations:
    def imported(self, **arrays):
        observations = np.array([0.0, 1, 10, 11])
        return imported(rows=4, observations=observations, terminals=flags(4, 1), timeouts=flags(4, 3), **arrays)

    def test_never_come_from_the_next_episode(self):
        batch = in_order(orl.OfflineData(self.imported(next_observations=np.array([1.0, 2, 11, 12]))))
        pairs = list(zip(column(batch["obs"]), column(batch["next_obs"]), strict=True))
        assert pairs == [(0, 1), (1, 2), (10, 11), (11, 12)]

    def test_a_step_without_one_is_cloned_but_has_no_target(self):
        dataset = self.imported()
        batch = in_order(orl.OfflineData(dataset))
        assert column(batch["mask"]) == [True] * 4
        assert column(batch["has_target"]) == [True, True, True, False]
        assert dataset.summary()["steps_without_successor"] == 1

    def test_one_that_differs_from_the_following_row_ends_the_episode(self):
        dataset = imported(rows=4, next_observations=np.array([[1], [9], [3], [4]], np.float32))
        assert [episode.observations.ravel().tolist() for episode in dataset.episodes()] == [[0, 1, 9], [2, 3, 4]]
        assert lengths_and_ends(dataset)[0] == (2, "unfinished")
        assert "first: row 1" in dataset.summary()["warnings"][0]


def test_in_d3rlpy_files_only_episode_terminals_ends_an_episode():
    dataset = imported(terminals=flags(7, 2, 3), episode_terminals=flags(7, 3, 6), discrete_action=True)
    assert lengths_and_ends(dataset) == [(4, "terminated"), (3, "truncated")]


def test_continuous_actions_that_happen_to_be_whole_stay_continuous():
    dataset = imported(rows=3, actions=np.array([20.0, 30.0, 40.0]))
    assert dataset.spaces["agent"].action == Box(20, 40, (1,))


def test_declared_actions_that_never_occur_are_kept_and_reported():
    dataset = imported(rows=3, actions=[0, 2, 3], options={"action_space": "discrete:5"})
    assert dataset.spaces["agent"].action == Discrete(5)
    assert warned(dataset, "never occur, so no policy can learn about them: 1, 4.")


def test_infos_and_log_probabilities_are_kept():
    (episode,) = imported(rows=2, infos__goal=np.eye(2), infos__action_log_probs=[-1.0, -2.0]).episodes()
    assert episode.infos[1]["goal"].tolist() == [0, 1]
    assert episode.action_logps.tolist() == [-1, -2]


def test_a_file_split_into_parts_has_the_same_content(monkeypatch):
    whole = imported(terminals=flags(7, 1, 4))
    monkeypatch.setattr("offline_rl.sources.tables.reader.FILE_BYTES", 40)
    split = orl.import_dataset("flat.h5", name="split")
    assert len(split.manifest.files) > 1
    assert split.fingerprint == whole.fingerprint
    assert outline(split) == outline(whole)
    assert split.index["episode_id"].to_pylist() == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"rewards": [1, 1, 1, 1, np.nan, 1, 1], "terminals": flags(7, 1)},
            r"'rewards' is missing or NaN at row 4 of .*flat\.h5",
        ),
        ({"actions": [0.5, 1, np.inf, 1, 0, 1, 0]}, "action is infinite at row 2"),
        ({"actions": None}, "Cannot tell which columns hold the action"),
        ({"terminals": None}, "nothing says where its episodes end"),
        ({"rewards": np.ones(6)}, "'rewards' must be numbers with 7 rows"),
        ({"terminals": [0, 0, 2, 0, 0, 0, 0]}, "'terminals' is '2' at row 2"),
        ({"rows": 0}, "holds no steps"),
        ({"rewards": h5py.ExternalLink("other.h5", "rewards")}, "is a link to another file"),
        ({"options": {"env": "CartPole-v1"}}, r"observation space of 'CartPole-v1'.*shape \(1,\)"),
        ({"options": {"action_space": "box:2:1"}}, "neither discrete:N nor box:LOW:HIGH"),
        ({"options": {"action_space": "discrete:1"}}, "action is 1 at row 1"),
        ({"options": {"formt": "d4rl"}}, "Did you mean 'format'"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_registered(arrays, message, home):
    with pytest.raises(orl.InputError, match=message):
        imported(**arrays)
    assert orl.list_datasets() == []
    assert not list(home.rglob("*.parquet"))
