"""Which columns are used, and what they become."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import offline_rl as orl
from support.data import small_job, table, warned


def first_episode(dataset):
    return next(dataset.episodes())


def action_space(dataset):
    return dataset.spaces["agent"].action


def test_numbered_columns_go_by_number_a_glob_by_the_file_and_a_list_as_given():
    text = "episode,obs_10,obs_2,s_temp,s_flow,action\n0,10,2,3,4,0"
    choices = [None, {"obs": "s_*"}, {"obs": "S_FLOW, s_temp"}, {"obs": ["obs_2", "s_t*"]}]
    observations = [first_episode(table(text, columns=columns)).observations.ravel().tolist() for columns in choices]
    assert observations == [[2, 10], [3, 4], [4, 3], [2, 3]]


def test_an_undetected_role_lists_the_columns_and_the_roles_to_name():
    with pytest.raises(orl.InputError) as refusal:
        table("day,temp,valve\n1,2,3", path="my log.csv", columns={"episode": "day"})
    assert "The columns are: day, temp, valve" in str(refusal.value)
    (cure,) = refusal.value.cures
    assert cure.as_flags() == "--column obs=COLUMNS --column action=COLUMNS --column reward=COLUMNS"


def test_not_inverts_a_flag_and_unused_columns_are_named_unless_kept():
    text = "episode,obs,action,alive,note,wind,q\n0,1,0,yes,a,3,4\n0,2,1,no,,5,6"
    dataset = table(text, columns={"terminated": "not:alive"})
    assert (first_episode(dataset).end, warned(dataset, "were left out: note, wind, q.")) == ("terminated", True)
    kept = first_episode(table(text, columns={"info": "note,wind", "extra": "q"}))
    assert (kept.infos, kept.extras["q"].tolist()) == ([{"note": "a", "wind": 3}, {"wind": 5}, {}], [4, 6])


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (["20.0", "30.0", "40.0"], Box(20, 40, (1,))),
        (["20.0", "30.0", "40.0", ""], Box(20, 40, (1,))),
        (["0", "2", "1", ""], Discrete(3)),
        (["0.0", "2.0", "1.0", ""], Discrete(3)),
        (["-1", "1", "0"], Discrete(3, start=-1)),
        (["TRUE", "false"], Discrete(2)),
    ],
)
def test_whether_actions_are_discrete(actions, space):
    rows = "".join(f"0,{row},{action}\n" for row, action in enumerate(actions))
    assert action_space(table(f"episode,obs,action\n{rows}")) == space
    assert action_space(orl.import_dataset(pd.read_csv("log.csv"), name="frame")) == space


def test_several_action_columns_are_one_action():
    assert action_space(table("episode,obs,action_0,action_1\n0,0,1,4")) == MultiDiscrete([2, 5])
    assert first_episode(table("episode,obs,action_0,action_1\n0,0,1,0.5")).actions.tolist() == [[1, 0.5]]


@pytest.mark.parametrize("cell", ["[1.5, 2]", "[1.5 2. ]", "(1.5, 2)", "[np.float32(1.5), np.float32(2.0)]"])
def test_a_list_in_a_cell(cell):
    assert first_episode(table(f'episode,obs,action\n0,"{cell}",0')).observations.tolist() == [[1.5, 2]]


@pytest.mark.parametrize("file", ["log.csv", "log.jsonl", "log.parquet", None])
def test_dicts_and_nested_lists_in_cells_keep_their_structure(file):
    cells = [{"grid": [[step, 2], [3, 4]], "door": {"state": state}} for step, state in enumerate(["shut", "open"])]
    frame = pd.DataFrame({"episode": 0, "obs": cells, "action": [[0.5, 1.0], [0.0, 0.0]]})
    frame.to_csv("log.csv", index=False)
    frame.to_json("log.jsonl", orient="records", lines=True)
    frame.to_parquet("log.parquet")
    dataset = orl.import_dataset(file or frame, name="data")
    grid = Box(-np.inf, np.inf, (2, 2), np.float64)
    assert dataset.spaces["agent"].observation == Dict(door=Dict(state=Discrete(2)), grid=grid)
    observations = first_episode(dataset).observations
    assert (observations["grid"][1].tolist(), observations["door"]["state"].tolist()) == ([[1, 2], [3, 4]], [1, 0])


def test_images_in_a_data_frame_stay_bytes():
    images = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    frame = pd.DataFrame({"episode": 0, "obs": list(images), "action": [0, 1, None]})
    assert first_episode(orl.import_dataset(frame, name="data")).observations.tobytes() == images.tobytes()


def test_a_mask_gives_the_number_of_actions_and_a_probability_list_gives_the_propensity():
    dataset = table('episode,obs,action,action_mask,action_prob\n0,0,1,"[1,1,0]","[0.75,0.25,0]"')
    episode = first_episode(dataset)
    assert (action_space(dataset), episode.action_masks.tolist()) == (Discrete(3), [[True, True, False]])
    assert np.exp(episode.action_logps) == pytest.approx([0.25])


def test_a_data_frame_an_arrow_table_and_a_ray_dataset_are_the_same(embedded_ray):
    import ray.data

    grids = np.arange(16.0).reshape(4, 2, 2)
    frame = pd.DataFrame({"obs": [grid.tolist() for grid in grids], "action": [0, 1, 1, 0], "done": [0, 1, 0, 1]})
    blocks = ray.data.from_items(
        [row | {"obs": grid} for row, grid in zip(frame.to_dict("records"), grids, strict=True)]
    )
    datasets = [orl.import_dataset(source, name="data") for source in (frame, pa.table(frame), blocks)]
    assert {(dataset.version, dataset.summary()["episodes"]) for dataset in datasets} == {(1, 2)}


class TestPoliciesUseTheTablesColumnsAndCategories:
    def trained(self, rows, categorical=(), **columns):
        dataset = orl.import_dataset(pd.DataFrame(rows * 8), name="data", columns=columns, categorical=categorical)
        return dataset, orl.load_policy(orl.train(small_job(dataset, orl.BC(learning_rate=0.05), 60)).path)

    def test_text_observations_and_actions(self):
        rows = [{"Sky": "rain", "Temp": 5.0, "do": "stay in"}, {"Sky": "sun", "Temp": 5.5, "do": "walk"}]
        dataset, policy = self.trained(rows, obs="sky,temp", action="do")
        assert dataset.summary()["agents"]["agent"]["vocabularies"] == {
            "obs.sky": ["rain", "sun"],
            "action": ["stay in", "walk"],
        }
        assert [policy.act(row)[0] for row in [*rows, pd.Series(rows[0])]] == ["stay in", "walk", "stay in"]
        assert dataset.to_pandas()["action"].dropna().tolist()[:2] == ["stay in", "walk"]
        with pytest.warns(orl.OfflineRLWarning, match="a category that the policy was not trained on"):
            policy.act({"Sky": "rian", "Temp": 1})
        with pytest.raises(orl.InputError, match="has no 'Temp'"):
            policy.act({"Sky": "sun"})

    def test_numbers_by_column_or_in_order(self):
        _, policy = self.trained([{"b": 1.0, "a": 0.0, "action": 0}, {"b": 0.0, "a": 1.0, "action": 1}], obs="b,a")
        assert [policy.act(observation)[0] for observation in ({"a": 1, "b": 0}, [0, 1], {"a": 0, "b": 1})] == [1, 1, 0]

    def test_ids_that_look_like_numbers_and_an_action_of_mixed_columns(self):
        rows = [{"obs": 0.0, "Item": 90210, "Price": 1.5}, {"obs": 1.0, "Item": 7, "Price": 4.5}]
        _, policy = self.trained(rows, categorical=["Item"], action="item,price")
        action, _ = policy.act({"obs": 0})
        assert (action["Item"], action["Price"].item()) == ("90210", pytest.approx(1.5, abs=0.5))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("obs,state,action\n1,2,0", {"columns": {"obs": "stat"}}, "no such column as 'stat'. Did you mean 'state'"),
        ("observation,state,action\n1,2,0", {}, "The obs could be in observation or state"),
        ("obs,action\n1,0", {"columns": {"rewad": "obs"}}, "Did you mean 'reward'"),
        ("obs,action,a,b\n1,0,1,1", {"columns": {"reward": "a,b"}}, "takes one column"),
        ("obs,OBS,action\n1,2,0", {}, "two columns called 'OBS'"),
        ("obs,action\n1,0\n2,0\nERR,0", {}, "'obs' is 'ERR' at line 4 of log.csv, which is not a number"),
        ("obs,action\n21.5 °C,0\n22 °C,0", {}, "'obs' is '21.5 °C' at line 2"),
        ("obs,action,reward\n1,0,1\n2,0,NaN", {}, "'reward' is missing or NaN at line 3"),
        ("obs,action\n1,0\ninf,0", {}, "obs is infinite at line 3 of log.csv"),
        ("obs,action,done\n1,0,2", {}, "'done' is '2' at line 2 of log.csv, but a flag"),
        ("episode,obs,action\n1,1,0\n,2,0", {}, "'episode' is missing at line 3"),
        ('obs,action\n"[1,2]",0\n"[1,2]",0\n"[1]",0', {}, r"'obs' at line 4 of log.csv does not have the shape \(2,\)"),
        ("obs,action,propensity\n1,0,1.5", {}, "the probability 1.5"),
        ('obs,action,action_mask\n1,0,"[0,1]"', {}, "line 2 of log.csv is one that its action mask forbids"),
        ("obs,action\n1,123456", {}, "ids in a table, `categorical="),
        ("obs,action\n1,0", {"max_gap": "1h"}, "`max_gap=...` needs the time of each row"),
        ("obs,action\n1,0", {"max_gap": "1m"}, "'1m' is not a period"),
        ("obs,action\n1,0", {"format": "parquet"}, "looks like csv"),
        ("obs,action", {}, "holds no rows"),
        ("obs,action,reward\n1,0,1\n2,0", {}, "a row has 2 cells where the header has 3"),
        ("1,2,3\n4,5,6", {}, "has no header"),
    ],
)
def test_a_bad_table_is_refused_and_leaves_nothing(text, options, message, home):
    with pytest.raises(orl.InputError, match=message):
        table(text, **options)
    assert orl.list_datasets() == list(home.glob("datasets/*")) == []


def test_next_observations_are_paired_by_name():
    assert first_episode(table("obs_a,obs_b,next_obs_b,next_obs_a,action\n0,10,11,1,0")).observations.tolist() == [
        [0, 10],
        [1, 11],
    ]


def test_null_in_a_text_column_is_missing_and_none_is_a_category():
    dataset = table("episode,obs,action\n0,1,none\n0,2,NULL\n0,3,heat", missing="ffill:1")
    assert dataset.to_pandas().action.dropna().tolist() == ["none", "none", "heat"]
    assert warned(dataset, "'none' is a category")
