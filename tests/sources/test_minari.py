import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from minari.data_collector import EpisodeBuffer
from minari.storage import remotes

import offline_rl as orl
from support import strategies
from support.data import NUMBER, assert_same, dataset_of, episode, random_episode, small_job, warned

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("MINARI_REMOTE", f"folder://{tmp_path / 'remote'}")
    return tmp_path / "minari"


def made_by_minari(storage="hdf5"):
    rng = np.random.default_rng(0)
    buffers = []
    for steps, terminated in ((3, True), (2, False)):
        is_last = np.arange(steps) == steps - 1
        buffers.append(
            EpisodeBuffer(
                seed=2**63 + steps,
                observations=rng.uniform(-0.1, 0.1, (steps + 1, 4)).astype(np.float32),
                actions=rng.integers(2, size=steps),
                rewards=rng.normal(size=steps),
                terminations=is_last & terminated,
                truncations=is_last & (not terminated),
                infos={"wind": rng.normal(size=(steps + 1, 2))},
            )
        )
    env = gym.make("CartPole-v1", max_episode_steps=7)
    scores = {"ref_min_score": 1.0, "ref_max_score": 9.0}
    return minari.create_dataset_from_buffers("tests/pole-v0", buffers, env=env, data_format=storage, **scores)


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_each_storage_imports_by_id_path_or_object_with_its_environment_and_scores(storage, minari_root):
    theirs = made_by_minari(storage)
    sources = ["minari://tests/pole-v0", minari_root / "tests/pole-v0", minari_root / "tests/pole-v0/data", theirs]
    ours, *others = (orl.import_dataset(source, name="data") for source in sources)
    assert {dataset.version for dataset in others} == {1}
    for imported, stored, end in zip(ours.episodes(), theirs, ["terminated", "truncated"], strict=True):
        assert_same(
            (imported.observations, imported.actions, imported.rewards),
            (stored.observations, stored.actions, stored.rewards),
        )
        assert_same(np.stack([info["wind"] for info in imported.infos]), stored.infos["wind"])
        assert (imported.end, imported.tags) == (end, {"seed": 2**63 + len(imported)})
    assert ours.summary()["environment"] == {"id": "CartPole-v1", "args": {"max_episode_steps": 7}}
    assert ours.summary()["reference_scores"] == {"random": 1, "expert": 9}


class FolderRemote:
    """Stands in for the server behind Minari's own download code."""

    fails = False

    def __init__(self, name, token):
        self.root = Path(name)

    def list_datasets(self, prefix):
        return ["tests/pole-v0"]

    def get_dataset_metadata(self, dataset_id):
        return json.loads((self.root / dataset_id / "data/metadata.json").read_text())

    def download_dataset(self, dataset_id, path):
        shutil.copytree(self.root / dataset_id, path / dataset_id)
        if self.fails:
            raise ConnectionError("the line went dead")


def test_a_dataset_that_is_not_local_is_downloaded_and_a_failed_download_leaves_nothing(minari_root, monkeypatch):
    made_by_minari()
    shutil.copytree(minari_root, "remote")
    shutil.rmtree(minari_root / "tests/pole-v0")
    monkeypatch.setitem(remotes._registry, "folder", lambda: FolderRemote)
    with monkeypatch.context() as patch:
        patch.setattr(FolderRemote, "fails", True)
        with pytest.raises(orl.InputError, match="could not download tests/pole-v0: the line went dead"):
            orl.import_dataset("minari://tests/pole-v0", name="data")
    assert not (minari_root / "tests/pole-v0").exists()
    assert orl.import_dataset("minari://tests/pole-v0", name="data").summary()["steps"] == 5


def test_the_entry_point_that_a_dataset_names_is_never_imported(minari_root, tmp_path, monkeypatch):
    made_by_minari()
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    path = minari_root / "tests/pole-v0/data/metadata.json"
    metadata = {key: value for key, value in json.loads(path.read_text()).items() if not key.endswith("_space")}
    for env_id in ("CartPole-v1", "planted:Pole-v0"):
        spec = json.dumps(json.loads(metadata["env_spec"]) | {"id": env_id, "entry_point": "planted:Pole"})
        path.write_text(json.dumps(metadata | {"env_spec": spec, "eval_env_spec": spec}))
        if env_id == "CartPole-v1":
            assert orl.import_dataset(path, name="data").spaces["agent"].action == Discrete(2)
        else:
            with pytest.raises(orl.InputError, match="does not store its spaces"):
                orl.import_dataset(path, name="data")
    assert not (tmp_path / "imported").exists()


@settings(max_examples=30)
@given(strategies.agent_spaces, strategies.lengths)
def test_nested_spaces_go_through_minari_and_back(tmp_path_factory, spaces, lengths):
    ends = ["terminated", "truncated", "unfinished"]
    written = [random_episode(spaces, steps, seed, ends[seed % 3]) for seed, steps in enumerate(lengths)]
    dataset = dataset_of(*written, spaces=spaces)
    folder = orl.export_dataset(dataset, tmp_path_factory.mktemp("export") / "random-v0")
    for ours, theirs in zip(written, minari.MinariDataset(folder / "data"), strict=True):
        assert_same((ours.observations, ours.actions), (theirs.observations, theirs.actions))
    assert orl.import_dataset(folder, name="back").fingerprint == dataset.fingerprint


def test_an_export_by_id_loads_in_minari_with_its_environment_and_lossless_images():
    spaces = orl.AgentSpaces(Dict(view=Box(0, 255, (32, 32, 3), np.uint8)), Discrete(2))
    written = random_episode(spaces, 3, 0, infos=[{"lives": 3}] * 4)
    orl.export_dataset(
        dataset_of(written, spaces=spaces, env="Pendulum-v1", env_args={"g": 2}), "minari://mine/views-v1"
    )
    loaded = minari.load_dataset("mine/views-v1")
    assert loaded[0].observations["view"].tobytes() == written.observations["view"].tobytes()
    assert (loaded[0].infos["lives"].tolist(), loaded.recover_environment().unwrapped.g) == ([3] * 4, 2)


def test_what_minari_cannot_hold_is_named_and_an_unknown_observation_stays_unknown():
    dataset = dataset_of(episode([0, 1], [0, 1], end="truncated", action_logps=[0, 0], infos=[{}, {"rare": 1}]))
    with pytest.warns(orl.OfflineRLWarning) as warnings:
        folder = orl.export_dataset(dataset, "out")
    assert "left out: action_logp, info.rare" in str(warnings[0].message)
    assert "1 episodes have no final observation" in str(warnings[1].message)
    assert minari.MinariDataset(folder / "data").total_steps == 2
    assert len(next(orl.import_dataset(folder, name="back").episodes()).observations) == 2


def test_an_export_that_cannot_work_is_refused(tmp_path):
    team = orl.MultiAgentEpisode(agents={"a": episode([0, 1])})
    (tmp_path / "taken.hdf5").write_text("mine")
    nested = orl.AgentSpaces(Dict(a=NUMBER), Discrete(2))
    for dataset, out, message in [
        (dataset_of(team, spaces={"a": orl.AgentSpaces(NUMBER, Discrete(2))}), "out", "has several agents"),
        (dataset_of(replace(episode([0, 1]), rewards=None)), "out", "Minari needs rewards"),
        (dataset_of(random_episode(nested, 1, 0), spaces=nested), "out.hdf5", "D4RL's layout is flat"),
        (dataset_of(episode([0, 1])), "taken.hdf5", "already exists"),
    ]:
        with pytest.raises(orl.InputError, match=message):
            orl.export_dataset(dataset, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "taken.hdf5"]


def test_a_zipped_dataset_imports_as_its_folder_does():
    folder = orl.export_dataset(dataset_of(episode([0, 1, 2])), "exported-v0")
    archive = shutil.make_archive("zipped", "zip", base_dir=folder.name)
    assert (
        orl.import_dataset(archive, name="zipped").fingerprint == orl.import_dataset(folder, name="plain").fingerprint
    )


def test_a_stored_version_is_refused_as_a_source():
    with pytest.raises(orl.InputError, match="needs no import"):
        orl.import_dataset(dataset_of(episode([0, 1])).path, name="again")


def edit_metadata(root, change):
    path = root / "tests/pole-v0/data/metadata.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_spec(root, **fields):
    edit_metadata(
        root, lambda old: old | {"env_spec": json.dumps(json.loads(old["env_spec"]) | fields), "eval_env_spec": None}
    )
    return orl.import_dataset("minari://tests/pole-v0", name="data")


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize("claimed", [1, 3])
def test_a_wrong_episode_count_in_the_metadata_is_ignored_with_a_warning(storage, claimed, minari_root):
    made_by_minari(storage)
    edit_metadata(minari_root, lambda old: old | {"total_episodes": claimed})
    dataset = orl.import_dataset("minari://tests/pole-v0", name="data")
    assert (len(dataset.index), warned(dataset, f"counts {claimed} episodes, but there are 2")) == (2, True)


def test_raw_images_of_a_release_before_jpeg(minari_root):
    spaces = orl.AgentSpaces(Box(0, 255, (32, 32, 3), np.uint8), Discrete(2))
    stored = dataset_of(random_episode(spaces, 3, 0), spaces=spaces, name="first")
    orl.export_dataset(stored, "minari://tests/pole-v0")
    edit_metadata(
        minari_root, lambda old: {key: old[key] for key in old.keys() - {"jpeg_encoding"}} | {"minari_version": "0.5.2"}
    )
    assert orl.import_dataset("minari://tests/pole-v0", name="data").fingerprint == stored.fingerprint


def test_gymnasiums_wrappers_are_applied_and_with_others_there_are_no_rollouts(minari_root):
    made_by_minari()
    spec = json.loads(gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5).spec.to_json())
    evaluation = orl.train(
        small_job(edit_spec(minari_root, additional_wrappers=spec["additional_wrappers"]))
    ).evaluation
    assert evaluation.mean_return == evaluation.mean_length / 2
    dataset = edit_spec(
        minari_root, additional_wrappers=[{"name": "Shaped", "entry_point": "lab:Shaped", "kwargs": {}}]
    )
    assert (dataset.manifest.environment, warned(dataset, "no rollouts", "Shaped")) == (None, True)


def test_an_environment_of_another_package_needs_its_module_allowed(minari_root, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    made_by_minari()
    Path("pole_lab.py").write_text(
        "import gymnasium\ngymnasium.register('LabPole-v0', 'gymnasium.envs.classic_control:CartPoleEnv')"
    )
    job = small_job(edit_spec(minari_root, id="LabPole-v0", entry_point="pole_lab.envs:Pole"))
    with pytest.warns(orl.OfflineRLWarning, match=r"allow=\['pole_lab'\]"):
        assert orl.train(job).evaluation is None
    assert orl.train(job, allow=["pole_lab"]).evaluation.max_length <= 7


def test_an_argument_that_the_environment_no_longer_takes_only_costs_the_rollouts(minari_root):
    made_by_minari()
    with pytest.warns(orl.OfflineRLWarning, match=r"Training without rollouts.*old_physics"):
        assert orl.train(small_job(edit_spec(minari_root, kwargs={"old_physics": True}))).record.status == "finished"


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_text_is_a_category(storage):
    missions = ["go to the red key", "open the door"]
    text_space = gym.spaces.Text(20, charset=" abcdefghijklmnopqrstuvwxyz")
    buffers = [
        EpisodeBuffer(
            observations={"mission": [mission] * 9, "direction": np.arange(9) % 4},
            actions=np.full(8, action),
            rewards=np.ones(8),
            terminations=np.arange(8) == 7,
            truncations=np.zeros(8, bool),
        )
        for action, mission in enumerate(missions)
    ]
    spaces = {"observation_space": Dict(mission=text_space, direction=Discrete(4)), "action_space": Discrete(2)}
    theirs = minari.create_dataset_from_buffers("tests/grid-v0", buffers, data_format=storage, **spaces)
    dataset = orl.import_dataset(theirs, name="data")
    assert dataset.spaces["agent"].naming.vocabularies == {"obs.mission": missions}
    policy = orl.load_policy(orl.train(small_job(dataset, {"name": "bc", "learning_rate": 0.03}, 60)).path)
    assert [policy.act({"mission": mission, "direction": 1})[0] for mission in missions] == [0, 1]
