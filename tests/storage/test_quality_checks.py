import json

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from support.data import dataset_of, episode, flat_file, outline, table, warned


@pytest.fixture(params=["arrays", "table"])
def import_columns(request):
    def from_columns(observations, terminals, timeouts=None, actions=None, **options):
        rows = len(observations)
        columns = {"observations": np.array(observations, float), "terminals": np.array(terminals, bool)}
        columns |= {"timeouts": np.array(timeouts or [0] * rows, bool), "actions": actions or np.arange(rows) % 2}
        source = flat_file("flat.h5", rows, **columns) if request.param == "arrays" else pd.DataFrame(columns)
        return orl.import_dataset(source, name="data", **options)

    return from_columns


def test_a_jump_with_no_flag_is_a_missed_reset(import_columns):
    positions = [0.1 * row + (20 if row >= 6 else 0) for row in range(10)]
    assert warned(import_columns(positions, [0] * 10), "missed reset", "1 (first: row 6 of")
    assert not warned(import_columns(positions, [row == 5 for row in range(10)]), "missed reset")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("any", [([0, 1, 2], "terminated"), ([3], "terminated"), ([4], "terminated"), ([5], "truncated")]),
        ("last-terminal", [([0, 1, 2, 3, 4], "terminated"), ([5], "truncated")]),
        ("timeouts", [([0, 1, 2, 3, 4, 5], "truncated")]),
    ],
)
def test_a_run_of_terminals_names_the_option_that_chooses_the_rule(import_columns, rule, expected):
    dataset = import_columns(range(6), [0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 0, 1], boundaries=rule)
    assert list(outline(dataset).values()) == expected
    assert warned(dataset, "run of terminals", "boundaries='last-terminal'") == (rule == "any")
    assert dataset.manifest.origin["options"] == ({} if rule == "any" else {"boundaries": rule})


def test_terminals_that_all_fall_on_step_500_look_like_time_limits(import_columns):
    columns = range(1200), [row % 500 == 499 for row in range(1200)]
    assert warned(import_columns(*columns), "look like time limits", "time_limit=500")
    with_limit = import_columns(*columns, time_limit=500)
    assert with_limit.summary()["ends"] == {"terminated": 0, "truncated": 2, "unfinished": 1}
    assert warned(with_limit, "stored as truncated: 2")
    assert not warned(with_limit, "look like time limits")


def test_an_action_out_of_bounds_is_reported_with_its_row_and_can_be_clipped(import_columns):
    settings = {"actions": [300.0, 600.0, 500.0], "action_space": "box:300:500"}
    assert warned(import_columns(range(3), [0, 0, 1], **settings), "action is [600.0] at row 1 of", "clip_actions=True")
    clipped = import_columns(range(3), [0, 0, 1], **settings, clip_actions=True)
    assert next(clipped.episodes()).actions.ravel().tolist() == [300, 500, 500]
    assert warned(clipped, "was clipped: 1")
    assert not warned(clipped, "out of bounds")


def test_duplicate_episodes_and_constant_columns_are_named():
    lengths = {"a": 2, "b": 3, "c": 2}
    rows = "".join(
        f"{episode_id},{step},7,{step}\n" for episode_id, length in lengths.items() for step in range(length)
    )
    dataset = table(f"episode,obs_speed,obs_site,action\n{rows}")
    assert warned(dataset, "1 episodes repeat an earlier one exactly: c.")
    assert warned(dataset, "are constant, so they tell a policy nothing: obs_site.")


def test_check_recomputes_the_imports_warnings_from_the_stored_steps():
    dataset = dataset_of(episode([1, 1, 1]), episode([1, 1, 1]))
    expected = dataset.summary()["warnings"]
    path = dataset.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"check_warnings": []}))
    assert orl.check_dataset("data") == expected
    assert len(expected) == 3


@pytest.mark.parametrize("file", ["data/part-00000.parquet", "index.parquet"])
def test_verify_names_a_file_that_changed_or_is_gone(file):
    dataset = dataset_of(episode([0, 1]))
    assert orl.verify_dataset("data") == 2
    with (dataset.path / file).open("ab") as opened:
        opened.write(b"!")
    with pytest.raises(orl.InputError, match=f"{file} has changed"):
        orl.verify_dataset("data")
    (dataset.path / file).unlink()
    with pytest.raises(orl.InputError, match=f"{file} cannot be read"):
        orl.verify_dataset("data")


@pytest.mark.parametrize(("period", "is_reset"), [(2 * np.pi, False), (4.0, True)])
def test_an_angle_that_wraps_around_is_no_missed_reset(period, is_reset):
    arrays = {"observations": np.arange(200)[:, None] * 0.05 % period, "actions": np.arange(200) % 2}
    assert warned(orl.import_dataset(arrays, name="data", episode_length=200), "missed reset") == is_reset
