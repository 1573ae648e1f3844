import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from support.data import small_job, warned


def imported(source, name="arm", **options):
    return orl.import_dataset(source, name=name, **options)


def write_demos(path, demos, attributes=None):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update({"total": 999, "env_args": json.dumps({"env_name": "Lift", "type": 1})})
        for number, arrays in demos.items():
            group = file.create_group(f"data/demo_{number}")
            group.attrs.update((attributes or {}).get(number, {}))
            group.update(arrays)
    return path


def robomimic_demo(number, length=4):
    """As dataset_states_to_obs.py writes it: `dones` is set at every step of success."""
    rows = np.arange(length + 1)
    observations = {
        "eef_pos": np.stack([rows * 0 + number, rows], axis=1).astype(float),
        "agentview_image": np.tile(rows.astype(np.uint8)[:, None, None, None], (1, 12, 12, 3)),
    }
    succeeded = (rows[:-1] >= 2) & (number != 2)
    return {
        **{f"obs/{name}": values[:-1] for name, values in observations.items()},
        **{f"next_obs/{name}": values[1:] for name, values in observations.items()},
        "actions": np.linspace(-1, 1, 2 * length).reshape(length, 2),
        "rewards": succeeded * 1.0,
        "dones": succeeded * 1,
        "states": np.zeros((length, 3 + number)),
    }


@pytest.fixture
def lift():
    write_demos("lift.hdf5", {number: robomimic_demo(number, 4 + number % 3) for number in (0, 2, 10)})
    with h5py.File("lift.hdf5", "a") as file:
        file["mask/train"] = np.array(["demo_10", "demo_0"], "S")
        file["mask/valid"] = np.array(["demo_2"], "S")
    return "lift.hdf5"


@pytest.fixture
def isaac():
    def demo(length):
        return {
            "actions": np.linspace(0, 1, length, dtype=np.float32)[:, None],
            "obs/joint_pos": np.arange(length, dtype=np.float32)[:, None],
            "obs/actions": np.zeros((length, 1), np.float32),
            "obs/datagen_info/target_eef_pose/arm": np.zeros((length, 4, 4), np.float32),
            "initial_state/articulation/robot/joint_position": np.zeros((1, 9), np.float32),
            "states/articulation/robot/joint_position": np.ones((length, 9), np.float32),
        }

    demos = {
        0: demo(3),
        1: demo(5),
        2: {"initial_state/articulation/robot/joint_position": np.zeros((1, 9))},
        3: demo(2),
    }
    return write_demos(
        "stack.hdf5", demos, {0: {"success": True, "seed": 7}, 1: {"success": False}, 3: {"success": True}}
    )


def test_a_demonstration_stays_whole_and_ends_in_its_next_observation(lift):
    dataset = imported(lift)
    episodes = list(dataset.episodes())
    assert [(episode.id, episode.rewards.tolist(), episode.end) for episode in episodes] == [
        ("demo_0", [0, 0, 1, 1], "terminated"),
        ("demo_2", [0] * 6, "truncated"),
        ("demo_10", [0, 0, 1, 1, 1], "terminated"),
    ]
    assert episodes[2].observations["eef_pos"].tolist() == [[10, row] for row in range(6)]
    assert episodes[2].observations["agentview_image"][:, 0, 0, 0].tolist() == list(range(6))
    assert warned(dataset, "states (has rows of shape (5,) in demo_2")
    assert imported(lift, columns={"next_obs": []}).summary()["steps_without_successor"] == 1


def test_a_mask_chooses_the_demonstrations_and_another_can_be_appended(lift):
    assert imported(lift, split="train").index["episode_id"].to_pylist() == ["demo_0", "demo_10"]
    assert imported(lift, split="valid", append=True).index["episode_id"].to_pylist() == ["demo_0", "demo_10", "demo_2"]
    with pytest.raises(orl.InputError, match=r"no split 'test'. The choices are: train, valid"):
        imported(lift, split="test")


def test_several_files_are_one_dataset_and_a_copy_counts_once(lift):
    write_demos("more.hdf5", {0: robomimic_demo(1)})
    shutil.copy(lift, "same.hdf5")
    dataset = imported("*.hdf5")
    assert dataset.index["episode_id"].to_pylist()[-2:] == ["lift.hdf5:demo_10", "more.hdf5:demo_0"]
    assert warned(dataset, "copy of a file", "3")
    write_demos("more.hdf5", {0: robomimic_demo(5)})
    with pytest.raises(orl.InputError, match="have changed since they were imported"):
        imported("more.hdf5", append=True)


def test_isaac_labs_files_have_only_a_mark_of_success(isaac):
    dataset = imported(isaac)
    assert list(dataset.spaces["agent"].observation) == ["actions", "joint_pos"]
    assert [(len(episode), episode.rewards, episode.end, episode.tags) for episode in dataset.episodes()] == [
        (3, None, "truncated", {"seed": 7, "success": True}),
        (5, None, "truncated", {"success": False}),
        (2, None, "truncated", {"success": True}),
    ]
    assert warned(dataset, "without rows", "demo_2")


def test_successes_can_be_kept_or_rewarded(isaac, lift, cli):
    assert cli("datasets", "import", isaac, "--name=good", "--only-successes", "--json").json["steps"] == 5
    assert cli("datasets", "import", isaac, "--name=arm", "--success-reward=2").status == 0
    assert [(episode.rewards.tolist(), episode.end) for episode in orl.open_dataset("arm").episodes()] == [
        ([0, 0, 2], "terminated"),
        ([0] * 5, "truncated"),
        ([0, 2], "terminated"),
    ]
    assert cli("datasets", "filter", "arm", "--name=failed", "--no-success", "--json").json["episodes"] == 1
    assert orl.filter_dataset("arm", success=True).index["episode_id"].to_pylist() == ["demo_0", "demo_3"]
    with pytest.raises(orl.InputError, match="needs a mark of success"):
        imported(lift, only_successes=True)
    with pytest.raises(orl.InputError, match=r"3 of the 3 episodes .* have no mark of success"):
        orl.filter_dataset(imported(lift), success=True)
    assert imported(lift, only_successes=True, columns={"success": "dones"}).summary()["episodes"] == 2


def test_a_demonstration_without_a_mark_is_no_success(isaac):
    with h5py.File(isaac, "a") as file:
        del file["data/demo_0"].attrs["success"]
    dataset = imported(isaac, success_reward=1)
    assert dataset.returns().tolist() == [0, 0, 1]
    assert warned(dataset, "without 'success'", "demo_0")


def test_a_done_flag_that_always_falls_on_one_step_is_a_time_limit():
    demo = {"obs": np.arange(12.0), "dones": np.arange(12) == 11}
    write_demos("fixed.hdf5", {number: demo | {"actions": np.full(12, number / 2)} for number in range(3)})
    assert imported("fixed.hdf5").summary()["ends"]["truncated"] == 3


def test_the_spaces_can_come_from_an_environment_or_an_option():
    demo = {"obs/state": np.zeros((5, 4)), "obs/mode": np.arange(5) % 2 * 7, "actions": np.array([0.0, 1, 1, 0])}
    write_demos("pole.hdf5", {0: demo}, {0: {"ep_meta": json.dumps({"lang": "balance"})}})
    dataset = imported("pole.hdf5", env="CartPole-v1", columns={"obs": "state"})
    (episode,) = dataset.episodes()
    assert (dataset.spaces["agent"].action, len(episode.observations)) == (Discrete(2), 5)
    assert episode.infos[0] == {"task": "balance"}
    spaces = imported("pole.hdf5", action_space="box:-2:2", categorical="mode").spaces["agent"]
    assert (spaces.action, spaces.naming.vocabularies) == (
        Box(-2, 2, (1,)),
        {"obs.mode": ["0", "7"], "obs.task": ["balance"]},
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("obs/eef_pos", None, "'obs/eef_pos' .* is missing from demo_2 of lift.hdf5"),
        ("obs/eef_pos", np.zeros((3, 2)), "has 3 rows in demo_2 of lift.hdf5, but there are 6 actions"),
        ("obs/eef_pos", np.full((6, 2), np.inf), "episode demo_2 of lift.hdf5, 'obs/eef_pos' is infinite at step 0"),
        ("rewards", np.zeros(7), "'rewards' has 7 rows, but there are 6 actions"),
        ("dones", np.full(6, 2), "'dones' is 2 at step 0, but a flag is 0 or 1"),
    ],
)
def test_a_damaged_key_is_refused_and_can_be_left_out(lift, key, value, message):
    with h5py.File(lift, "a") as file:
        del file["data/demo_2"][key]
        if value is not None:
            file["data/demo_2"][key] = value
    with pytest.raises(orl.InputError, match=message) as refusal:
        imported(lift)
    assert imported(lift, **refusal.value.cures[0].options).summary()["steps"] == 15


def test_a_file_of_states_alone_asks_for_its_observation():
    write_demos("raw.hdf5", {0: {"states": np.zeros((3, 5)), "actions": np.zeros((3, 2))}})
    with pytest.raises(orl.InputError, match=r"which keys of raw.hdf5 hold the obs. The keys are: actions, states"):
        imported("raw.hdf5")
    assert imported("raw.hdf5", columns={"obs": "states"}).summary()["steps"] == 3


def test_links_to_other_files_are_refused(lift, isaac):
    with h5py.File(lift, "a") as file:
        file["data/demo_3"] = h5py.ExternalLink(isaac, "data/demo_0")
    with pytest.raises(orl.InputError, match="link to another file"):
        imported(lift)


def test_tables_refuse_the_options_of_robot_data():
    arrays = {"obs": np.zeros(3), "action": np.zeros(3), "ok": np.ones(3)}
    for options in ({"split": "train"}, {"video": False}, {"success_reward": 1}, {"columns": {"success": "ok"}}):
        with pytest.raises(orl.InputError, match=r"does not apply|is for robot data"):
            imported(arrays, **options)


def test_with_a_reward_for_success_the_failures_at_a_time_limit_are_still_truncated():
    demo = {"obs": np.arange(12.0), "dones": np.arange(12) == 11}
    demos = {number: demo | {"actions": np.full(12, number / 2)} for number in range(3)}
    write_demos("fixed.hdf5", demos, {number: {"success": number == 1} for number in demos})
    episodes = imported("fixed.hdf5", success_reward=1).episodes()
    assert [episode.end for episode in episodes] == ["truncated", "terminated", "truncated"]


@pytest.mark.filterwarnings("ignore:.*already holds")
@pytest.mark.parametrize("splits", [("[:1]", "[1:]", None), (None, "[1:]"), ("train", None), ("[1:]", "[:2]")], ids=str)
def test_splits_that_overlap_store_each_episode_once(lift, splits):
    imported(lift, split=splits[0])
    for split in splits[1:]:
        imported(lift, split=split, append=True)
    dataset = imported(shutil.copy(lift, "copy.hdf5"), append=True)
    assert sorted(dataset.index["episode_id"].to_pylist()) == ["demo_0", "demo_10", "demo_2"]


def test_an_episode_that_has_changed_is_refused_under_another_split(lift):
    imported(lift, split="train")
    write_demos(lift, {0: robomimic_demo(5)})
    with pytest.raises(orl.InputError, match="have changed since they were imported"):
        imported(lift, append=True)


def test_quaternion_orders_are_never_merged_or_mixed(lift):
    with h5py.File(write_demos("newer.hdf5", {0: robomimic_demo(1)}), "a") as file:
        file.attrs["format_version"] = 1
    old, new = imported(lift), imported("newer.hdf5", name="newer")
    derived = orl.filter_dataset(orl.merge_datasets(old, old, name="twice"), unique=True)
    for combine in (
        lambda: orl.merge_datasets(derived, new, name="both"),
        lambda: orl.train(small_job(derived, mix={"newer": 1})),
        lambda: imported("newer.hdf5", name="twice", append=True),
    ):
        with pytest.raises(orl.InputError, match=r"order of quaternions\) of newer.* is 1, but that of .* is 0"):
            combine()


@pytest.mark.parametrize("name", [b"demo_1", b"joint_pos", b"seed"])
def test_a_name_that_is_not_text_is_refused_as_damage(isaac, name):
    Path(isaac).write_bytes(Path(isaac).read_bytes().replace(name, name[:-1] + b"\xff"))
    with pytest.raises(orl.InputError, match=r"stack\.hdf5 is cut off, damaged"):
        imported(isaac)


def test_liberos_rows_keep_their_pairing_with_a_warning(isaac):
    before = imported(isaac)
    with h5py.File(isaac, "a") as file:
        file["data"].attrs["problem_info"] = "{}"
    dataset = imported(isaac, name="libero")
    assert dataset.fingerprint == before.fingerprint
    assert (warned(before, "LIBERO"), warned(dataset, "LIBERO", "after the action")) == (False, True)
