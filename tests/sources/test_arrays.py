"""npz files, d3rlpy 2.x, and folders of array files."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from support.data import flat_file, outline, warned, write_hdf5

FIXTURES = Path(__file__).parents[1] / "fixtures"
NUMBERS, ACTIONS = np.arange(5.0)[:, None], np.array([0, 1, 0, 1, 1])


def imported(**arrays):
    np.savez_compressed("data.npz", **arrays)
    return orl.import_dataset("data.npz", name="data")


def test_d4rls_keys_and_their_aliases():
    ends = np.array([0, 1, 0, 0, 0])
    d4rl = imported(observations=NUMBERS, actions=ACTIONS, rewards=np.ones(5), terminals=ends)
    assert outline(d4rl) == {"0": ([0, 1], "terminated"), "1": ([2, 3, 4], "unfinished")}
    assert imported(states=NUMBERS, action=ACTIONS, rews=np.ones(5), dones=ends).fingerprint == d4rl.fingerprint


def test_stable_baselines_marks_starts():
    starts = np.array([1, 0, 1, 0, 0], bool)
    dataset = imported(
        obs=NUMBERS, actions=ACTIONS[:, None], rewards=np.ones(5), episode_starts=starts, episode_returns=np.ones(2)
    )
    assert outline(dataset) == {"0": ([0, 1], "terminated"), "1": ([2, 3, 4], "terminated")}
    assert (dataset.spaces["agent"].action, dataset.summary()["warnings"]) == (Discrete(2), [])


class TouchesFileWhenUnpickled:
    """Creates a file if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("touched").resolve(),)


def test_imitation_has_split_points_and_its_pickled_infos_are_not_read():
    pickled = np.array([TouchesFileWhenUnpickled()] * 3)
    dataset = imported(obs=NUMBERS, acts=ACTIONS[:3], indices=[2], terminal=[True, False], infos=pickled)
    assert outline(dataset) == {"0": ([0, 1, 2], "terminated"), "1": ([3, 4], "truncated")}
    assert warned(dataset, "pickles, and were left out unread: infos")
    with pytest.raises(orl.InputError, match="'obs' is a pickle"):
        imported(obs=pickled, acts=ACTIONS[:3], terminals=np.ones(3))
    assert not Path("touched").exists()


def test_files_that_the_real_d3rlpy_2_wrote():
    dataset = orl.import_dataset(FIXTURES / "d3rlpy2.h5", name="data")
    assert outline(dataset) == {"0": ([0, 1, 2], "terminated"), "1": ([3, 4], "truncated")}
    assert (dataset.spaces["agent"].action, dataset.returns().tolist()) == (Discrete(3), [6, 9])
    _, second = orl.import_dataset(FIXTURES / "d3rlpy2_tuple.h5", name="data").episodes()
    numbers, bytes_ = second.observations
    assert (numbers.tolist(), bytes_.dtype, second.actions.tolist()) == ([[3], [4]], np.uint8, [[0.75, -0.75], [1, -1]])


def test_a_folder_of_array_files_is_one_dataset_with_bounds_that_cover_all():
    Path("logs").mkdir()
    flat_file("logs/monday.h5", rows=2, actions=[0.5, 1.0])
    np.savez("logs/tuesday.npz", obs=NUMBERS[:1], actions=[-3.0], dones=[1])
    dataset = orl.import_dataset("logs", name="data")
    assert outline(dataset) == {"monday.h5:0": ([0, 1], "unfinished"), "tuesday.npz:0": ([0], "terminated")}
    assert dataset.spaces["agent"].action == Box(-3, 1, (1,))


def test_an_option_that_a_format_would_ignore_is_refused():
    with pytest.raises(orl.InputError, match=r"`encoding=...` does not apply to arrays of steps"):
        orl.import_dataset(flat_file("flat.h5"), name="data", encoding="cp1251")


@pytest.mark.parametrize(
    ("flags", "ends"),
    [
        ({"dones": [0, 1, 0, 0, 1], "terminated": [0, 0, 0, 0, 1]}, ["truncated", "terminated"]),
        ({"dones": [0, 1, 0, 0, 1], "timeouts": [0, 1, 0, 0, 0]}, ["truncated", "terminated"]),
        ({"episode_starts": [1, 0, 1, 0, 0], "terminals": [0, 0, 0, 0, 1]}, ["truncated", "terminated"]),
        ({"terminations": [0, 0, 0, 0, 0], "truncations": [0, 1, 0, 0, 0]}, ["truncated", "unfinished"]),
    ],
)
def test_every_kind_of_end_flag_counts_in_npz_and_hdf5_alike(flags, ends):
    arrays = {"obs": NUMBERS, "action": ACTIONS, "reward": np.ones(5), **flags}
    for dataset in (imported(**arrays), orl.import_dataset(write_hdf5("data.h5", **arrays), name="other")):
        assert [(episode.total_reward, episode.end) for episode in dataset.episodes()] == list(
            zip([2, 3], ends, strict=True)
        )
