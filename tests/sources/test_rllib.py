"""Imports of recordings made by the real RLlib: see fixtures/make_rllib.py."""

import base64
import json
import pickle
import tarfile
from pathlib import Path

import gymnasium as gym
import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import offline_rl as orl
from offline_rl.sources.files import find_files
from offline_rl.sources.rllib.safe_pickle import load_array
from offline_rl.sources.rllib.sample_batches import batch_columns
from support.data import assert_same, warned


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rllib")
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "rllib.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder, json.loads((folder / "expected.json").read_text())


def as_lists(episode):
    return {"observations": episode.observations.tolist(), "actions": episode.actions.tolist(), "end": episode.end}


@pytest.mark.parametrize("kind", ["episodes", "json", "json_compressed"])
def test_episodes_that_are_split_over_rows_and_files_come_back_whole(recordings, kind):
    folder, expected = recordings
    episodes = list(orl.import_dataset(folder / kind, name="data").episodes())
    assert {episode.id: as_lists(episode) for episode in episodes} == expected[kind]
    assert all(episode.action_logps is not None and "action_dist_inputs" in episode.extras for episode in episodes)


@pytest.mark.parametrize("kind", ["tabular", "tabular_plain"])
def test_tabular_files_keep_their_order_and_no_transition_spans_rows_that_rllib_lost(recordings, kind):
    folder, expected = recordings
    dataset = orl.import_dataset(folder / kind, name="data")
    assert dataset.summary()["steps"] == len(list((folder / kind).rglob("*.parquet"))) == 36
    assert warned(dataset, "next observation differs")
    for episode in dataset.episodes():
        whole = expected[kind][episode.id.partition("#")[0]]
        start = whole["observations"].index(episode.observations[0].tolist())
        assert episode.observations.tolist() == whole["observations"][start : start + len(episode) + 1]
        assert episode.actions.tolist() == whole["actions"][start : start + len(episode)]


def test_multi_agent_batches_give_an_agent_per_policy(recordings):
    folder, expected = recordings
    for episode in orl.import_dataset(folder / "json_multi_agent", name="data").episodes():
        by_agent = {agent: as_lists(trajectory) for agent, trajectory in episode.agents.items()}
        assert by_agent == dict.fromkeys(["a_0", "b_0"], expected["json"][episode.id])


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("array", [np.eye(2, 3, dtype=">f8"), np.eye(2, 3, dtype="u1", order="F"), np.array([True])])
def test_plain_arrays_are_read(array, protocol):
    assert_same(load_array(pickle.dumps(array, protocol)), array.astype(array.dtype.newbyteorder("=")))


class TouchesFileWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("touched").resolve(),)


@pytest.mark.parametrize(
    "content",
    [TouchesFileWhenUnpickled(), np.array([TouchesFileWhenUnpickled()]), np.array(["text"]), [1.0], {"a": np.ones(1)}],
)
def test_any_other_pickle_is_refused_by_column_and_nothing_is_run(content):
    packed = base64.b64encode(lz4.frame.compress(pickle.dumps(content))).decode()
    step = {"eps_id": ["a"], "actions": [0], "rewards": [1.0], "obs": [[0.0]]}
    Path("batch.json").write_text(json.dumps({"type": "SampleBatch", **step, "new_obs": packed}))
    pq.write_table(pa.table(step | {"new_obs": [packed]}), "steps.parquet")
    for path in ("batch.json", "steps.parquet"):
        with pytest.raises(orl.InputError, match=r"column 'new_obs' .* Only plain arrays are read"):
            orl.import_dataset(path, name="data")
    assert not Path("touched").exists()


def test_an_array_of_objects_in_an_episode_is_refused_and_nothing_is_run(recordings):
    item = pq.read_table(next((recordings[0] / "episodes").rglob("*.parquet")))["item"][0].as_py()
    state = msgpack.unpackb(item)
    state["actions"]["data"][0] = {
        b"nd": True,
        b"type": "|O",
        b"kind": b"O",
        b"data": pickle.dumps(TouchesFileWhenUnpickled()),
    }
    pq.write_table(pa.table({"item": [msgpack.packb(state)]}), "episodes.parquet")
    with pytest.raises(orl.InputError, match=r"column 'item' of episodes\.parquet holds an array of objects"):
        orl.import_dataset("episodes.parquet", name="data")
    assert not Path("touched").exists()


def pendulum(**changes):
    steps = {"eps_id": [1, 1], "t": [0, 1], "obs": [[1, 0, 0.5]] * 2, "actions": [[0.053], [-1.7]], "rewards": [-1, -1]}
    Path("batch.json").write_text(json.dumps({"type": "SampleBatch", "action_logp": [-1.0, -2.0]} | steps | changes))
    return "batch.json"


def test_normalised_actions_are_stored_as_the_environment_got_them(cli):
    command = ["datasets", "import", pendulum(), "--name=data"]
    for flags, advice in (
        ([], "--no-actions-normalised"),
        (["--env=Pendulum-v1"], "--no-actions-normalised"),
        (["--actions-normalised"], "Pass --env"),
    ):
        assert advice in cli(*command, *flags).err
    space = gym.make("Pendulum-v1").action_space
    for flag, actions, logps in (
        ("--actions-normalised", [0.106, -2], [-1 - np.log(2), -2 - np.log(2)]),
        ("--no-actions-normalised", [0.053, -1.7], [-1, -2]),
    ):
        assert cli(*command, "--env=Pendulum-v1", flag).status == 0
        dataset = orl.open_dataset("data")
        (episode,) = dataset.episodes()
        assert [*episode.actions.ravel(), *episode.action_logps] == pytest.approx(actions + logps, abs=1e-6)
        assert dataset.spaces["agent"].action == space


@pytest.mark.parametrize("kind", ["pendulum_episodes", "pendulum_tabular"])
def test_a_recording_with_default_settings_has_each_step_once_as_the_environment_got_it(recordings, kind):
    folder, expected = recordings
    dataset = orl.import_dataset(folder / kind, name="data", env="Pendulum-v1", actions_normalised=True)
    episodes = sorted(dataset.episodes(), key=len, reverse=True)
    assert [(len(episode), episode.end) for episode in episodes] == [(12, "truncated"), (3, "unfinished")]
    assert np.concatenate([episode.actions for episode in episodes]).ravel() == pytest.approx(expected[kind], abs=1e-6)
    assert warned(dataset, "wrote again in later files")


def write_steps(folder, *transitions):
    Path(folder).mkdir(parents=True)
    for number, (obs, next_obs) in enumerate(transitions):
        step = {"eps_id": ["a"], "obs": [obs], "actions": [0], "rewards": [0.0], "new_obs": [next_obs]}
        pq.write_table(pa.table(step), f"{folder}/{number}.parquet")


@pytest.mark.parametrize("folders", [["."], ["run-1"], ["a", "b"]])
def test_writes_that_were_put_together_as_a_file_each_count_once(folders):
    for folder in folders:
        Path("log", folder).mkdir(parents=True, exist_ok=True)
        for name, rows in (("z", 2), ("m", 6), ("a", 4)):
            steps = {"eps_id": [folder] * rows, "obs": np.arange(rows), "new_obs": np.arange(rows) + 1}
            pq.write_table(pa.table(steps | {"actions": [0] * rows}), f"log/{folder}/{name}.parquet")
    assert orl.import_dataset("log", name="data").summary()["steps"] == 6 * len(folders)


def test_lines_keep_their_order_whatever_columns_they_have():
    lines = [
        {"type": "SampleBatch", "eps_id": [0], "obs": [[t]], "new_obs": [[t + 1]], "actions": [0]} for t in range(4)
    ]
    lines[1] |= {"infos": [{"a": 1}], "vf_preds": [0.5]}
    Path("lines.json").write_text("\n".join(map(json.dumps, lines)))
    (episode,) = orl.import_dataset("lines.json", name="data").episodes()
    assert episode.observations.ravel().tolist() == [0, 1, 2, 3, 4]


def test_steps_that_really_repeat_are_kept():
    write_steps("log/run-1-1", (0, 1), (1, 0))
    write_steps("log/run-1-2", (0, 1), (1, 0))
    assert orl.import_dataset("log", name="data").summary()["steps"] == 4


def test_a_write_that_repeats_stored_rows_is_not_appended():
    write_steps("log/run-1-1", (0, 1), (1, 2))
    orl.import_dataset("log", name="data")
    write_steps("log/run-1-2", (0, 1), (1, 2), (2, 3))
    for source in ("log", "log/run-1-2"):
        with pytest.raises(orl.InputError, match="without `append="):
            orl.import_dataset(source, name="data", append=True)
    assert orl.import_dataset("log", name="data").summary()["steps"] == 3


def test_tuple_actions_are_saved_as_a_list_of_columns(recordings):
    dataset = orl.import_dataset(recordings[0] / "json_tuple", name="data")
    (episode,) = dataset.episodes()
    assert dataset.spaces["agent"].action == gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Discrete(2)])
    assert [part.tolist() for part in episode.actions] == [[0, 1, 2, 1, 0], [1, 1, 0, 0, 1]]


def test_lines_of_one_step_are_converted_together_and_give_the_same_dataset():
    steps = [
        {"eps_id": t // 7, "t": t % 7, "obs": [t, 0.5], "actions": [t % 2, t % 3], "rewards": 1.0} for t in range(50)
    ]
    for name, batches in (("whole", [steps]), ("lines", [[step] for step in steps])):
        lines = [
            {"type": "SampleBatch"} | {key: [step[key] for step in batch] for key in steps[0]} for batch in batches
        ]
        Path(f"{name}.json").write_text("\n".join(map(json.dumps, lines)))
    whole, lines = (orl.import_dataset(f"{name}.json", name=name) for name in ("whole", "lines"))
    assert whole.fingerprint == lines.fingerprint
    (file,) = find_files(Path("lines.json"), str, Path(), 1, lambda files: None)
    assert len(list(batch_columns(file))) == 1


def test_observations_far_outside_the_environments_bounds_are_refused():
    with pytest.raises(orl.InputError, match=r"obs\[1\] is 1\.8 .* Pendulum-v1's bounds of -1 to 1"):
        orl.import_dataset(pendulum(obs=[[1, 1.8, 0]] * 2), name="data", env="Pendulum-v1", actions_normalised=True)


def test_a_discrete_action_cannot_have_a_positive_log_probability():
    with pytest.raises(orl.InputError, match=r"log-probability 0\.5"):
        orl.import_dataset(pendulum(actions=[0, 1], action_logp=[-1, 0.5]), name="data")
