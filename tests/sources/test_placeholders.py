"""Numbers such as -9999 that stand for a missing value."""

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from support.data import dataset_of, episode, flat_file, outline, table, warned, write_hdf5

ROWS = 1000


def log(rows=ROWS, **columns):
    rng = np.random.default_rng(0)
    defaults = {
        "episode": np.arange(rows) // 100,
        "obs_inside": rng.normal(20, 1, rows),
        "obs_outside": rng.normal(0, 5, rows),
        "action": rng.uniform(20, 22, rows),
        "reward": rng.normal(0, 1, rows),
    }
    return pd.DataFrame(defaults | columns)


def log_with(column, value, row=123, **columns):
    frame = log(**columns)
    frame.loc[row, column] = value
    return frame


def test_one_setpoint_of_9999_is_refused_with_its_column_its_row_and_what_to_do():
    log_with("action", 9999, row=12_345, rows=20_000).to_csv("log.csv", index=False)
    expected = r"'action' is 9999 at line 12347 of log.csv. That is likely a placeholder.* between 20.* and 2[12].*"
    with pytest.raises(orl.InputError, match=expected + "placeholders='missing'.*placeholders='keep'"):
        orl.import_dataset("log.csv", name="data")


@pytest.mark.parametrize("value", [-9999, 999, -999.25, -999.9, 9999.9, -32768, 65535, 999999])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_well_known_values_are_found_in_either_precision(value, dtype):
    frame = log_with("obs_outside", value).astype({"obs_inside": dtype, "obs_outside": dtype})
    with pytest.raises(orl.InputError, match=f"'obs_outside' is {value} at row 123 "):
        orl.import_dataset(frame, name="data")


@pytest.mark.parametrize("count", [1, 50, 300, 900])
def test_placeholders_are_found_however_many_there_are_and_do_not_hide_each_other(count):
    frame = log_with("obs_inside", -9999, row=range(count))
    frame.loc[950, "obs_inside"] = -999
    with pytest.raises(orl.InputError, match=r"is -9999 at row 0 .* same goes for -999 in 'obs_inside'"):
        orl.import_dataset(frame, name="data")


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (log_with("reward", -9999), "'reward' is -9999"),
        (log_with("action", 9999, action=np.arange(ROWS) % 3), "'action' is 9999"),
        (log_with("obs_inside", -999, obs_inside=np.linspace(0, 1100, ROWS)), "'obs_inside' is -999"),
        (log_with("next_obs_inside", -9999, next_obs_inside=20.0, next_obs_outside=0.0), "'next_obs_inside' is -9999"),
        (pd.DataFrame({"obs": [[1.0, 2.0], [2.0, -9999.0]], "action": [0, 1]}), r"'obs'\[1\] is -9999 at row 1 "),
    ],
)
def test_every_role_that_is_learned_from_is_examined(frame, expected):
    with pytest.raises(orl.InputError, match=expected):
        orl.import_dataset(frame, name="data")


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (log(obs_inside=np.arange(ROWS)), {}),
        (log(obs_inside=np.resize([499, 599, 999], ROWS)), {}),
        (log(obs_inside=np.linspace(0, 65535, ROWS).astype(np.uint16)), {}),
        (log(obs_inside=np.linspace(-32768, 32767, ROWS).astype(np.int16)), {}),
        (log_with("obs_inside", 5000), {}),
        (log_with("reward", 1000, reward=0.0), {}),
        (log_with("reward", -999), {}),
        (log(reward=np.resize([0, 0, 19.99, 0, 999], ROWS)), {}),
        (log_with("episode", 9999, row=ROWS - 1), {}),
        (log(obs_inside=np.resize([1, 2, 9999], ROWS)), {"categorical": "obs_inside"}),
        (log(action=np.resize([1, 2, 999], ROWS)), {"action_space": "discrete:1000"}),
        (log_with("note", -9999, note=1), {"columns": {"extra": "note"}}),
    ],
)
def test_real_values_that_resemble_placeholders_are_imported(frame, options):
    dataset = orl.import_dataset(frame, name="data", **options)
    assert dataset.summary()["steps"] == ROWS
    assert not warned(dataset, "laceholder")


def test_treated_as_missing_they_give_the_dataset_that_blanks_would():
    for missing in ("cut", "ffill:2"):
        marked, blank = (log_with("action", value) for value in (9999, np.nan))
        marked.loc[500:504, "obs_inside"] = -9999
        blank.loc[500:504, "obs_inside"] = np.nan
        dataset = orl.import_dataset(marked, name="marked", placeholders="missing", missing=missing)
        assert dataset.fingerprint == orl.import_dataset(blank, name="blank", missing=missing).fingerprint
        assert dataset.spaces["agent"].action.high <= 22
        assert warned(dataset, "-9999 in 'obs_inside', treated as missing: 5 (first: row 500 ")
    with pytest.raises(orl.InputError, match=r"'action' is missing, NaN or a placeholder at row 123 .*missing='cut'"):
        orl.import_dataset(marked, name="marked", placeholders="missing")


def test_a_row_whose_action_and_reward_are_placeholders_closes_its_episode():
    text = "obs,action,reward,done\n1,0,1,0\n2,1,1,1\n3,-9999,-9999,0\n4,1,1,1\n5,-9999,-9999,0"
    dataset = table(text, placeholders="missing")
    assert list(outline(dataset).values()) == [([1, 2, 3], "terminated"), ([4, 5], "terminated")]


def test_detection_uses_the_whole_column_when_it_is_read_in_parts(monkeypatch, tmp_path):
    monkeypatch.setattr("offline_rl.sources.tables.reader.FILE_BYTES", 100)
    frame = log(obs_inside=np.append(np.arange(900) + 90.0, [1] * 99 + [999]))
    frame.loc[800:899, "obs_outside"] = -9999
    folder = tmp_path / "logs"
    folder.mkdir()
    for episode_id, episode_rows in frame.groupby("episode"):
        episode_rows.to_json(folder / f"{episode_id}.jsonl", orient="records", lines=True)
    with pytest.raises(orl.InputError, match=r"'obs_outside' is -9999 at line 1 of \S*8.jsonl, and in 100 rows"):
        orl.import_dataset(folder, name="data")
    assert orl.import_dataset(folder, name="data", placeholders="missing", missing="cut").summary()["steps"] == 900


def test_kept_placeholders_are_not_blamed_on_a_missed_reset_and_do_not_hide_one(cli):
    frame = log_with("obs_inside", -9999, row=[123, 456])
    frame.to_csv("log.csv", index=False)
    assert cli("datasets", "import", "log.csv", "--name=kept", "--placeholders=keep").status == 0
    dataset = orl.open_dataset("kept")
    assert min(episode.observations.min() for episode in dataset.episodes()) == -9999
    assert not warned(dataset, "missed reset")
    frame.loc[750:799, "obs_inside"] += 200
    assert warned(orl.import_dataset(frame, name="reset", placeholders="keep"), "missed reset", ": 1 (first: row 750 ")


def test_an_append_may_use_another_placeholders_option():
    orl.import_dataset(log(), name="data")
    night = log_with("action", 9999)
    with pytest.raises(orl.InputError, match="likely a placeholder"):
        orl.import_dataset(night, name="data", append=True)
    dataset = orl.import_dataset(night, name="data", append=True, placeholders="missing", missing="cut")
    assert dataset.summary()["steps"] == 2 * ROWS - 1


@pytest.mark.parametrize("column", ["obs_outside", "action", "kwh", "late"])
def test_an_append_is_judged_together_with_the_stored_values(column):
    def night(**columns):
        return log(**{"kwh": 3.0, "late": 0.0, "action": np.resize([1499, 2499], ROWS)} | columns)

    orl.import_dataset(night(), name="data", columns={"cost": "kwh", "reward": [], "outcome": "late"})
    with pytest.raises(orl.InputError, match=f"'{column}' is -9999 .* other values lie between (?!-3 )"):
        orl.import_dataset(night(**{column: -9999}), name="data", append=True)


def test_a_column_of_nothing_but_placeholders_gets_a_warning():
    assert warned(orl.import_dataset(log(obs_inside=-9999.0), name="data"), "Possible placeholders", "'obs_inside'")


@pytest.mark.parametrize("kind", ["dict", "npz", "hdf5", "d3rlpy"])
def test_arrays_are_refused_unless_their_placeholders_are_missing_or_kept(kind):
    observations = np.array([[1, 5], [2, 6], [3, -9999], [4, 5]], np.float32)
    source = {"observations": observations, "actions": np.arange(4) % 2, "terminals": np.arange(4) == 3}
    if kind == "npz":
        np.savez("data.npz", **source)
        source = "data.npz"
    elif kind == "hdf5":
        source = write_hdf5("data.h5", **source)
    elif kind == "d3rlpy":
        steps = {"observations_0": observations, "actions_0": source["actions"], "rewards_0": np.ones(4)}
        source = write_hdf5("data.h5", num_episodes=1, terminated_0=True, **steps)
    with pytest.raises(orl.InputError, match=r"'observations(_0)?'\[1\] is -9999 at row 2 .*placeholders='keep'"):
        orl.import_dataset(source, name="data")
    assert orl.import_dataset(source, name="data", placeholders="missing", missing="cut").summary()["steps"] == 3
    assert orl.import_dataset(source, name="data", placeholders="keep").summary()["steps"] == 4


def test_saturated_pixels_and_episodes_from_python_are_not_examined():
    images = np.ones((7, 8, 8), np.uint16)
    images[3, 0, 0] = 65535
    assert orl.import_dataset(flat_file("data.h5", observations=images), name="images").summary()["steps"] == 7
    assert dataset_of(episode([1, 2, -9999, 3])).summary()["steps"] == 3
