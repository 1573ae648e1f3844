"""Tables, npz files, HDF5 files and dicts are read by one set of rules."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl as orl
from support.data import outline, small_job, table, warned, write_hdf5

ARRAYS = ("npz", "hdf5", "dict")


def saved(kind, **arrays):
    arrays = {name: np.asarray(values) for name, values in arrays.items()}
    if kind == "npz":
        np.savez("data.npz", **arrays)
        return "data.npz"
    if kind == "parquet":
        pq.write_table(pa.table({name: values.tolist() for name, values in arrays.items()}), "data.parquet")
        return "data.parquet"
    return write_hdf5("data.h5", **arrays) if kind == "hdf5" else arrays


def imported(kind, options=None, **arrays):
    return orl.import_dataset(saved(kind, **arrays), name=kind, **options or {})


def flag_every(rows, length):
    """Flags the last row of each run of `length` rows."""
    return np.arange(rows) % length == length - 1


def steps(rows):
    return {"obs": np.arange(float(rows)), "action": np.arange(rows) % 2, "reward": np.arange(1.0, rows + 1)}


def lengths_and_ends(dataset):
    return [(len(episode), episode.end) for episode in dataset.episodes()]


@pytest.mark.parametrize(
    ("arrays", "options", "expected"),
    [
        (steps(100) | {"done": np.zeros(100)}, {"episode_length": 25}, [(25, "truncated")] * 4),
        (steps(5), {"episode_length": 2}, [(2, "truncated"), (2, "truncated"), (1, "unfinished")]),
        (
            steps(8) | {"done": [0, 1, 0, 0, 1, 0, 0, 0]},
            {"episode_length": 3},
            [(2, "terminated"), (3, "truncated"), (3, "truncated")],
        ),
        (steps(4) | {"terminals": [0, 1, 0, 0]}, {"episode_length": 2}, [(2, "terminated"), (2, "truncated")]),
        (steps(10) | {"done": np.zeros(10), "terminal": flag_every(10, 5)}, {}, [(5, "truncated")] * 2),
        (steps(5) | {"is_first": [1, 0, 1, 0, 0]}, {}, [(2, "terminated"), (3, "terminated")]),
        (steps(4) | {"not_done": [1, 0, 1, 1]}, {}, [(2, "terminated"), (2, "unfinished")]),
        (steps(4) | {"episode_id": [7, 8, 7, 8], "t": [1, 0, 0, 1]}, {}, [(2, "unfinished")] * 2),
        (steps(4) | {"over": [0, 1, 0, 1]}, {"columns": {"truncated": "over"}}, [(2, "truncated")] * 2),
        (steps(3) | {"propensity": [0.5, 0.25, 0.5]}, {}, [(1, "terminated")] * 3),
        (
            steps(5) | {"obs": [0, 1, np.nan, 3, 4], "done": flag_every(5, 5)},
            {"missing": "cut"},
            [(2, "truncated"), (2, "terminated")],
        ),
        (steps(6) | {"action": [0.0, 1, 2] * 2, "done": flag_every(6, 6)}, {}, [(6, "terminated")]),
        (steps(6) | {"done": flag_every(6, 3)}, {"reward_delay": 1}, [(2, "terminated")] * 2),
        ({"obs": np.arange(100.0).reshape(50, 2), "acts": np.arange(50) % 3}, {}, [(1, "terminated")] * 50),
    ],
)
def test_every_container_gives_the_same_dataset(arrays, options, expected):
    as_table = imported("parquet", options, **arrays)
    assert lengths_and_ends(as_table) == expected
    assert {imported(kind, options, **arrays).fingerprint for kind in ARRAYS} == {as_table.fingerprint}


@pytest.mark.parametrize("kind", ARRAYS)
def test_an_observation_more_than_there_are_actions_is_the_final_one(kind, cli):
    arrays = {"obs_state": np.arange(11.0)[:, None], "actions": np.arange(10) % 2, "dones": flag_every(10, 10)}
    dataset = imported(kind, {"columns": {"obs": "obs_state"}}, **arrays)
    assert outline(dataset) == {"0": (list(range(11)), "terminated")}
    assert (dataset.summary()["steps"], dataset.spaces["agent"].action) == (10, Discrete(2))


def test_each_episode_may_have_its_final_observation():
    dataset = imported("hdf5", **steps(5) | {"obs": np.arange(7.0), "timeouts": [0, 1, 0, 0, 1]})
    assert outline(dataset) == {"0": ([0, 1, 2], "truncated"), "1": ([3, 4, 5, 6], "truncated")}
    assert dataset.returns().tolist() == [3, 12]


def test_final_observations_stay_in_place_whatever_the_batches(monkeypatch):
    arrays = steps(9) | {"obs": np.arange(12.0), "timeouts": flag_every(9, 3)}
    whole = imported("npz", **arrays)
    for size in (1, 60, 90):
        monkeypatch.setattr("offline_rl.sources.arrays.columns.BATCH_BYTES", size)
        assert imported("hdf5", **arrays).fingerprint == whole.fingerprint


def test_a_time_limit_is_never_bridged_by_a_transition():
    assert outline(imported("npz", {"episode_length": 2}, **steps(4))) == {
        "0": ([0, 1], "truncated"),
        "1": ([2, 3], "truncated"),
    }


def test_rows_that_only_close_an_episode_do_not_count_towards_its_length():
    dataset = table("obs,action\n0,0\n1,1\n2,\n3,1\n4,0\n5,", episode_length=2)
    assert list(outline(dataset).values()) == [([0, 1, 2], "truncated"), ([3, 4, 5], "truncated")]


def test_a_terminal_without_done_at_irregular_steps_is_refused():
    arrays = steps(6) | {"done": np.zeros(6), "terminal": [0, 1, 0, 0, 0, 1]}
    with pytest.raises(orl.InputError, match="'truncated': 'terminal'"):
        imported("dict", **arrays)
    dataset = imported("dict", {"columns": {"terminated": "terminal"}}, **arrays)
    assert lengths_and_ends(dataset) == [(2, "terminated"), (4, "terminated")]


@pytest.mark.parametrize("done", [np.zeros(10), flag_every(10, 5)])
def test_a_scope_rl_dict_has_truncated_episodes_and_joint_propensities(done):
    metadata = {"size": 10, "step_per_trajectory": 5, "action_type": "continuous", "n_actions": None, "info": {}}
    logged = {"state": np.eye(10), "action": np.ones((10, 2)).cumsum(0) % 2, "reward": np.ones(10), "done": done}
    dataset = orl.import_dataset(
        metadata | logged | {"terminal": flag_every(10, 5), "pscore": np.full((10, 2), 0.5)}, name="a"
    )
    assert lengths_and_ends(dataset) == [(5, "truncated")] * 2
    assert isinstance(dataset.spaces["agent"].action, Box)
    assert next(dataset.episodes()).action_logps == pytest.approx(np.log([0.25] * 5))


class TestOGBench:
    def arrays(self, terminals):
        rows = np.arange(len(terminals), dtype=np.float32)
        return {"observations": rows[:, None], "actions": rows[:, None] / 7, "terminals": np.array(terminals, bool)}

    @pytest.mark.parametrize(
        "extra_arrays", [{}, {"qpos": np.eye(6)}, {"valids": [1, 1, 0] * 2, "terminals": [0, 1, 1] * 2}]
    )
    def test_the_flagged_row_is_the_final_observation(self, extra_arrays):
        dataset = imported("npz", **self.arrays([0, 0, 1] * 2) | extra_arrays)
        assert outline(dataset) == {"0": ([0, 1, 2], "truncated"), "1": ([3, 4, 5], "truncated")}
        assert dataset.summary()["steps"] == 4
        assert warned(dataset, "'terminated': 'terminals'")

    def test_other_demonstrations_keep_their_last_step(self):
        assert lengths_and_ends(imported("npz", **self.arrays([0, 1, 0, 0, 1]))) == [
            (2, "terminated"),
            (3, "terminated"),
        ]
        explicit = imported("npz", {"columns": {"terminated": "terminals"}}, **self.arrays([0, 0, 1] * 2))
        assert lengths_and_ends(explicit) == [(3, "terminated")] * 2


class TestRewardDelay:
    def test_each_reward_follows_its_action_and_stays_in_its_episode(self, cli):
        source = saved("npz", **steps(7) | {"reward": [0, 1, 2, 3, 0, 5, 6], "terminals": [0, 0, 0, 1, 0, 0, 0]})
        assert cli("datasets", "import", source, "--name=data", "--reward-delay=1").status == 0
        dataset = orl.open_dataset("data")
        first, second = dataset.episodes()
        assert (first.rewards.tolist(), first.actions.tolist(), second.rewards.tolist()) == (
            [1, 2, 3],
            [0, 1, 0],
            [5, 6],
        )
        assert outline(dataset) == {"0": ([0, 1, 2, 3], "terminated"), "1": ([4, 5, 6], "truncated")}
        assert warned(dataset, "reward was not logged, left out: 2")
        assert not warned(dataset, "follow no action")

    def test_a_closing_row_holds_the_last_reward(self):
        dataset = table("obs,action,reward,done\n0,1,,0\n1,0,5,0\n2,,7,1", reward_delay=1)
        (episode,) = dataset.episodes()
        assert (episode.rewards.tolist(), episode.end, dataset.summary()["warnings"]) == ([5, 7], "terminated", [])

    def test_a_longer_delay_cannot_say_how_the_episode_ended(self):
        dataset = imported("dict", {"reward_delay": 2}, **steps(5) | {"done": flag_every(5, 5)})
        (episode,) = dataset.episodes()
        assert (episode.rewards.tolist(), episode.end) == ([3, 4, 5], "truncated")
        assert warned(dataset, "follow no action of their episode, left out: 2")

    def test_each_unit_of_a_running_log_keeps_its_own_costs(self):
        units = (("a", 1), ("b", 10))
        rows = [f"2024-01-01 0{t}:00,{unit},{t},{t % 2},{t * size}" for t in range(3) for unit, size in units]
        dataset = table("\n".join(["time,group,obs,action,cost", *rows]), reward_delay=1, episode_every="1d")
        assert {episode.group: episode.rewards.tolist() for episode in dataset.episodes()} == {
            "a": [-1, -2],
            "b": [-10, -20],
        }

    def test_needs_rewards(self):
        with pytest.raises(orl.InputError, match=r"`reward_delay=...` needs rewards"):
            table("obs,action\n1,0", reward_delay=1)


@pytest.mark.parametrize("kind", ["hdf5", "dict"])
def test_a_group_of_observations_is_a_dict_unless_arrays_in_it_are_named(kind):
    parts = {"angles": np.eye(4, 2), "camera": np.ones((4, 8, 8, 3), np.uint8)}
    rest = {"action": [0, 1, 0, 1]}
    source = {"observations": parts} | rest
    if kind == "hdf5":
        source = write_hdf5("data.h5", **{f"observations__{name}": part for name, part in parts.items()}, **rest)
    space = orl.import_dataset(source, name="whole", episode_every="file").spaces["agent"].observation
    assert isinstance(space, Dict)
    assert space["camera"] == Box(0, 255, (8, 8, 3), np.uint8)
    named = orl.import_dataset(source, name="named", episode_every="file", columns={"obs": "observations/angles"})
    assert next(named.episodes()).observations.tolist() == parts["angles"].tolist()


def test_arrays_without_a_role_keep_their_values_and_types():
    extra_arrays = {"seed": np.arange(3) + 2**60, "frame": np.ones((3, 2), np.uint8), "time": [0.1, 0.2, 0.1]}
    dataset = imported("hdf5", **steps(3), done=[0, 0, 1], infos__goal__reached=[True, False, True], **extra_arrays)
    (episode,) = dataset.episodes()
    assert {name: (values.tolist(), values.dtype) for name, values in episode.extras.items()} == {
        name: (np.array(values).tolist(), np.array(values).dtype) for name, values in extra_arrays.items()
    }
    assert [info["goal"]["reached"] for info in episode.infos[:3]] == [True, False, True]


def test_arrays_of_text_are_categories():
    dataset = imported("npz", obs=["rain", "sun", "rain"], action=[b"stay", b"go", b"stay"], done=[0, 0, 1])
    assert dataset.spaces["agent"].naming.vocabularies == {"obs": ["rain", "sun"], "action": ["go", "stay"]}
    assert orl.load_policy(orl.train(small_job(dataset)).path).act("sun")[0] in ("go", "stay")


def test_the_action_space_is_inferred_across_all_files():
    Path("runs").mkdir()
    for number, actions in enumerate([[0.0, 1.0, 1.0], [0.5, 0.25, 1.0]]):
        np.savez(f"runs/{number}.npz", **steps(3) | {"action": actions})
    dataset = orl.import_dataset("runs", name="data", episode_every="file")
    assert (list(outline(dataset)), dataset.spaces["agent"].action) == (["0.npz", "1.npz"], Box(0, 1, (1,)))


def test_an_append_may_spell_its_arrays_differently():
    first = imported("npz", **steps(3), done=[0, 0, 1])
    later = write_hdf5("later.h5", observations=[7.0, 8], actions=[1, 2], rewards=[0, 1], terminals=[0, 1])
    dataset = orl.import_dataset(later, name=first.name, append=True)
    assert (lengths_and_ends(dataset), dataset.spaces["agent"].action) == (
        [(3, "terminated"), (2, "terminated")],
        Discrete(3),
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": np.ones((4, 5, 2)), "action": np.ones((4, 5), int)}, "4 episodes of 5 steps"),
        ({"obs": np.ones((4, 6)), "action": np.ones((4, 5, 2)), "reward": np.ones((4, 5))}, "episode_length=5"),
        (
            steps(6) | {"obs": np.ones(9), "done": flag_every(6, 3)},
            "'(action|reward|done)' must be numbers with 9 rows",
        ),
        (steps(2) | {"done": [np.nan, 1]}, "'done' is NaN at row 0"),
        (steps(4), "nothing says where its episodes end"),
        ({"obs": np.ones(4), "action": [0, 1, 0, 1], "session_id": ["a", "a", "b", "b"]}, "'episode': 'session_id'"),
    ],
)
def test_what_could_be_misread_is_refused(arrays, message):
    with pytest.raises(orl.InputError, match=message):
        imported("npz", **arrays)


@pytest.mark.parametrize(
    "extra_arrays",
    [
        {"obs_rgb": np.ones((6, 8, 8, 3), np.uint8), "obs_mean": np.ones(3), "next_obs_mask": np.ones(6)},
        {"timestep": np.arange(6) % 3 * 4, "log_prob": np.ones((6, 2)), "agent": np.ones((6, 2))},
        {"not_done": np.full(6, 0.99), "Q": np.ones(6), "q": np.ones(6), "note": [b"\xff"] * 6},
        {"infos/action_log_probs": [b"unknown"] * 6, "reward": np.ones(6, np.longdouble)},
    ],
)
def test_incidental_arrays_change_no_episode(extra_arrays):
    dataset = imported(
        "dict", **{"states": np.arange(6.0), "action": [0, 1] * 3, "terminals": flag_every(6, 3)} | extra_arrays
    )
    assert outline(dataset) == {"0": ([0, 1, 2], "terminated"), "1": ([3, 4, 5], "terminated")}


@pytest.mark.parametrize(
    ("extra_arrays", "options"),
    [
        ({"episode_id": [4, 4, 9, 9]}, {}),
        ({"episode_starts": [1, 0, 1, 0]}, {}),
        ({"not_done": [1, 0, 1, 0]}, {}),
        ({"time": [0, 0.1, 0, 0.1]}, {"episode_length": 2}),
        ({"indices": [2], "terminals": [True, False]}, {}),
    ],
)
def test_final_observations_are_found_by_any_sign_of_an_end(extra_arrays, options):
    dataset = imported("npz", options, **steps(4) | {"obs": np.arange(6.0)} | extra_arrays)
    assert [observations for observations, _ in outline(dataset).values()] == [[0, 1, 2], [3, 4, 5]]


def test_a_final_observation_without_a_delayed_reward_ends_the_episode_early():
    dataset = imported("npz", {"reward_delay": 1}, **steps(3) | {"obs": np.arange(4.0), "done": [0, 0, 1]})
    assert outline(dataset) == {"0": ([0, 1, 2], "truncated")}
    with pytest.raises(orl.InputError, match="no episodes to store"):
        imported("npz", {"reward_delay": 1}, **steps(3), done=np.ones(3))


def test_files_with_different_arrays_share_an_action_space_but_not_episode_ids():
    Path("runs").mkdir()
    np.savez("runs/a.npz", **steps(4) | {"action": [0.0, 1, 1, 0]}, episode=[0, 0, 1, 1])
    np.savez("runs/b.npz", **steps(4) | {"action": [0.0, 1, 0, 0]}, episode=[0, 0, 1, 1])
    np.savez("runs/c.npz", **steps(2) | {"action": [0.3, 0.4]}, episode=[0, 0], wind=[1, 2])
    dataset = orl.import_dataset("runs", name="data")
    assert (lengths_and_ends(dataset), dataset.spaces["agent"].action) == ([(2, "unfinished")] * 5, Box(0, 1, (1,)))


def test_controls_at_their_limits_stay_continuous():
    dataset = imported("npz", **steps(6) | {"action": [[-1.0, 1], [1, -1]] * 3}, done=flag_every(6, 6))
    assert dataset.spaces["agent"].action == Box(-1, 1, (2,))


def test_a_first_visit_starts_no_episode_and_a_last_episode_that_is_not_done_is_unfinished():
    assert (
        lengths_and_ends(imported("parquet", **steps(3), propensity=[0.5] * 3, is_first=[1, 0, 0]))
        == [(1, "terminated")] * 3
    )
    dataset = imported("parquet", **steps(4), done=[0, 1, 0, 0], episode_start=[1, 0, 1, 0])
    assert lengths_and_ends(dataset) == [(2, "terminated"), (2, "unfinished")]
