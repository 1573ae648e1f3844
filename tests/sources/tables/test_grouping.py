"""How rows become episodes."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_rl as orl
from support.data import outline, table, warned


def steps_frame(lengths):
    rows = [
        {"episode": index, "step": step, "obs": 1000.0 * index + step, "action": step % 2, "reward": step / 2}
        | {"terminated": step == length - 1 and index % 2 == 0}
        for index, length in enumerate(lengths)
        for step in range(length)
    ]
    return pd.DataFrame(rows)


def small_parts(monkeypatch):
    for module in ("spill_by_episode", "reader"):
        monkeypatch.setattr(f"offline_rl.sources.tables.{module}.FILE_BYTES", 2000)
    monkeypatch.setattr("offline_rl.sources.tables.streams.BATCH_BYTES", 500)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 4), st.integers(0, 99))
def test_rows_in_any_order_over_any_number_of_files_give_the_same_episodes(tmp_path_factory, lengths, files, seed):
    frame = steps_frame(lengths)
    folder = tmp_path_factory.mktemp("rows")
    shuffled = frame.sample(frac=1, random_state=seed)
    for index in range(files):
        part = shuffled.iloc[index::files]
        if index % 2:
            part.to_parquet(folder / f"{index}.parquet")
        else:
            part.to_csv(folder / f"{index}.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        small_parts(patch)
        dataset = orl.import_dataset(folder, name="shuffled")
    assert outline(dataset) == {
        str(index): ([1000 * index + step for step in range(length)], "unfinished" if index % 2 else "terminated")
        for index, length in enumerate(lengths)
    }
    assert dataset.fingerprint == orl.import_dataset(frame, name="ordered").fingerprint


@pytest.mark.parametrize("dropped", [[], ["episode"], ["episode", "step"]])
def test_ray_groups_a_table_of_many_parts_as_one_process_does(dropped, embedded_ray, monkeypatch):
    frame = steps_frame([20] * 30).assign(truncated=lambda rows: rows.step == 19).drop(columns=dropped)
    frame.to_parquet("log.parquet", row_group_size=50)
    whole = orl.import_dataset("log.parquet", name="whole")
    small_parts(monkeypatch)
    monkeypatch.setattr("offline_rl.sources.tables.streams.FILE_BYTES", 1000)
    for engine in ("local", "ray"):
        split = orl.import_dataset("log.parquet", name=engine, engine=engine)
        assert len(split.manifest.files) > 5
        assert (outline(split), split.fingerprint) == (outline(whole), whole.fingerprint)
    assert len(outline(whole)) == 30


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*range(500), *range(501, 1000)], "In episode 0, step 500 is missing after row 499"),
        ([*range(1000), 500], "In episode 0, step 500 is there twice: at row 500 of the table and row 1000"),
    ],
)
def test_a_missing_or_repeated_step_names_the_episode_and_the_step(rows, message):
    with pytest.raises(orl.InputError, match=message):
        orl.import_dataset(steps_frame([1000]).iloc[rows], name="data")
    assert orl.list_datasets() == []


def test_a_missing_step_can_cut_the_episode():
    dataset = orl.import_dataset(steps_frame([5]).drop(2), name="data", missing="cut")
    assert outline(dataset) == {"0": ([0, 1], "truncated"), "0#2": ([3, 4], "terminated")}


def test_flags_alone_cut_a_file_in_its_order_and_no_row_is_lost():
    rows = "\n".join(f"{row},0,1,{int(row == 2)},{int(row == 4)}" for row in range(7))
    assert outline(table(f"obs,action,reward,terminal,timeout\n{rows}")) == {
        "log.csv:0": ([0, 1, 2], "terminated"),
        "log.csv:3": ([3, 4], "truncated"),
        "log.csv:5": ([5, 6], "unfinished"),
    }


def test_done_with_truncated_is_not_terminated_but_both_end_flags_are():
    assert outline(table("episode,obs,action,done,truncated\na,0,0,1,1\nb,1,0,1,0")) == {
        "a": ([0], "truncated"),
        "b": ([1], "terminated"),
    }
    assert outline(table("episode,obs,action,terminated,truncated\na,0,0,1,1")) == {"a": ([0], "terminated")}


def test_a_step_count_that_starts_again_starts_an_episode():
    dataset = table("t,obs,action\n1,5,0\n2,6,0\n1,7,0\n1,8,0\n2,9,0")
    assert [observations for observations, _ in outline(dataset).values()] == [[5, 6], [7], [8, 9]]


@pytest.mark.parametrize("flags", [("0", "1"), ("1", "0"), ("1", "1"), ("1", "")])
def test_an_observation_only_row_closes_its_episode_wherever_the_flag_is(flags):
    rows = "obs,action,reward,done\n0,1,1,0\n1,0,1,{}\n2,,,{}\n5,1,1,1".format(*flags)
    dataset = table(rows)
    assert list(outline(dataset).values()) == [([0, 1, 2], "terminated"), ([5], "terminated")]
    assert dataset.summary()["warnings"] == []


def test_next_observations_supply_the_final_one_and_reveal_a_break():
    dataset = table("episode,obs,next_obs,action,done\na,0,1,0,0\na,1,9,0,0\na,2,3,1,1")
    assert outline(dataset) == {"a": ([0, 1, 9], "unfinished"), "a#2": ([2, 3], "terminated")}
    assert warned(dataset, "next observation differs", "line 3 of log.csv")


def test_the_same_id_in_two_groups_is_two_episodes():
    dataset = table("group,episode,step,obs,action\nx,1,0,1,0\ny,1,0,2,0\ny,2,0,3,0")
    assert [(episode.id, episode.group) for episode in dataset.episodes()] == [("x/1", "x"), ("y/1", "y"), ("2", "y")]


def test_a_timestamp_orders_the_steps_and_labels_the_episode():
    (episode,) = table("episode,timestamp,obs,action\na,2024-01-01T10:30+01:00,2,0\na,2024-01-01T09:00Z,1,0").episodes()
    assert episode.observations.ravel().tolist() == [1, 2]
    assert (str(episode.start_time), episode.end_time.minute) == ("2024-01-01 09:00:00+00:00", 30)


def test_each_row_of_a_bandit_log_is_an_episode_with_its_propensity():
    dataset = table("timestamp,obs,action,cost,propensity\n2024-01-02,1,0,3,0.25\n2024-01-01,2,1,0,0.5")
    summaries = [
        (len(episode), episode.end, episode.total_reward, episode.action_logps.item()) for episode in dataset.episodes()
    ]
    assert summaries == [(1, "terminated", -3, math.log(0.25)), (1, "terminated", 0, math.log(0.5))]
    assert warned(dataset, "each row is an episode of one step")


@pytest.mark.parametrize("order", ["step", "time"])
def test_an_agent_column_makes_a_trajectory_per_agent(order):
    rows = [("a", 5), ("b", 6), ("b", 5), ("a", 6), ("b", 8), ("b", 7), ("late", 8)]
    lines = [f"0,{agent},{step},{step},0,1" for agent, step in rows]
    text = "\n".join([f"episode,agent,{order},obs,action,reward", *lines])
    (episode,) = table(text).episodes()
    by_agent = {
        agent: (trajectory.env_steps.tolist(), trajectory.total_reward) for agent, trajectory in episode.agents.items()
    }
    assert (len(episode), by_agent) == (4, {"a": ([0, 1], 2), "b": ([0, 1, 2, 3], 4), "late": ([3], 1)})


class TestRunningLogs:
    def imported(self, rows, **options):
        lines = [f"{pump},2024-03-0{time}:00,{level},{valve},1" for pump, time, level, valve in rows]
        columns = {"group": "pump", "obs": "level", "action": "valve"}
        return table("\n".join(["pump,time,level,valve,reward", *lines]), columns=columns, **options)

    def test_they_are_cut_by_group_period_and_gap_into_truncated_episodes(self):
        times = ["1 23:00", "1 23:30", "2 00:00", "2 00:30", "2 01:01", "2 01:31"]
        rows = [("p1", time, level, 0) for level, time in enumerate(times)] + [("p2", "1 23:00", 9, 1)]
        dataset = self.imported(rows[::-1], episode_every="1d", max_gap="30min")
        assert outline(dataset) == {
            "p1/2024-03-01T23:00:00": ([0, 1], "truncated"),
            "p1/2024-03-02T00:00:00": ([2, 3], "truncated"),
            "p1/2024-03-02T01:01:00": ([4, 5], "truncated"),
            "p2/2024-03-01T23:00:00": ([9], "truncated"),
        }
        batch = next(orl.OfflineData(dataset).batches(7))
        pairs = np.hstack([batch["obs"], batch["next_obs"]])[batch["has_target"]]
        assert sorted(pairs.tolist()) == [[0, 1], [2, 3], [4, 5]]

    HOLES = tuple(("p1", f"1 0{hour}:00", level, 0) for hour, level in enumerate([1, "", 3, "", "N/A", "", 7]))

    def test_a_missing_value_is_an_error_by_default(self):
        with pytest.raises(orl.InputError, match=r"'level' is missing or NaN at line 3 of log\.csv.*missing='cut'"):
            self.imported(self.HOLES, episode_every="1d")

    def test_cut_leaves_such_rows_out_and_counts_them(self):
        dataset = self.imported(self.HOLES, episode_every="1d", missing="cut")
        assert list(outline(dataset).values()) == [([1], "truncated"), ([3], "truncated"), ([7], "truncated")]
        assert warned(dataset, "left out by cutting the episode there: 4 (first: line 3 of log.csv)")

    def test_ffill_fills_up_to_n_rows_and_counts_them(self):
        dataset = self.imported(self.HOLES, episode_every="1d", missing="ffill:2")
        assert [observations for observations, _ in outline(dataset).values()] == [[1, 1, 3, 3, 3], [7]]
        assert warned(dataset, "'level', filled with the last one: 3 (")
        assert warned(dataset, "left out by cutting the episode there: 1 (first: line 7")

    def test_ffill_never_crosses_an_outage_or_a_group(self):
        rows = [("p1", "1 00:00", 1, 0), ("p1", "1 05:00", "", 0), ("p2", "1 05:10", "", 0), ("p2", "1 05:20", 4, 0)]
        dataset = self.imported(rows, max_gap="1h", missing="ffill:9")
        assert [observations for observations, _ in outline(dataset).values()] == [[1], [4]]

    def test_a_time_that_is_there_twice_is_named(self):
        with pytest.raises(orl.InputError, match="In group p1, time 2024-03-01 00:00:00 is there twice"):
            self.imported([("p1", "1 00:00", 1, 0)] * 2, episode_every="1d")

    def test_a_log_with_no_sign_of_its_episodes_asks_for_one(self):
        with pytest.raises(orl.InputError, match=r"episode_every='1d'.*episode_every='row'"):
            table("time,obs,action\n2024-01-01,1,0\n2024-01-02,2,1")

    def test_a_long_gap_that_nothing_cuts_is_reported(self):
        rows = [("p1", time, 1, 0) for time in ["1 00:00", "1 00:01", "1 00:02", "1 09:00"]]
        assert warned(self.imported(rows, episode_every="1d"), "20 times the usual one", "line 4")

    def test_agents_share_an_episode_when_their_times_overlap(self):
        rows = [("a", "00:00"), ("a", "00:10"), ("a", "05:00"), ("a", "05:10"), ("b", "05:10"), ("b", "05:20")]
        dataset = table(
            "agent,time,obs,action\n" + "".join(f"{agent},2024-03-01 {time},1,0\n" for agent, time in rows),
            max_gap="1h",
        )
        assert {episode.id[11:16]: list(episode.agents) for episode in dataset.episodes()} == {
            "00:00": ["a"],
            "05:00": ["a", "b"],
        }


def test_a_step_that_every_agent_lacks_is_missing():
    rows = "".join(f"0,{agent},{step},1,0\n" for agent in "ab" for step in (0, 1, 4))
    with pytest.raises(orl.InputError, match="step 2 is missing"):
        table(f"episode,agent,step,obs,action\n{rows}")


def test_an_episode_joined_across_files_by_their_order_is_reported():
    for run in "12":
        table(f"episode,obs,action\n0,1,0\n0,2.{run},1", path=f"logs/{run}.csv")
    assert warned(orl.import_dataset("logs", name="both"), "go on in another file")


def test_columns_and_keys_that_the_first_rows_lack_are_used_or_reported():
    early = [{"episode": 0, "obs": {"x": step}, "action": 0, "info": {}} for step in range(2100)]
    late = [{"episode": 1, "obs": {"x": 0, "y": 1}, "action": 0, "info": {"why": "jam"}, "terminated": 1, "note": "hi"}]
    Path("logs").mkdir()
    for name, rows in (("a", early), ("b", late)):
        pd.DataFrame(rows).to_json(f"logs/{name}.jsonl", orient="records", lines=True)
    with pytest.raises(orl.InputError, match=r"'obs\.y' is missing.* line 1 of \S*a\.jsonl"):
        orl.import_dataset("logs", name="data")
    dataset = orl.import_dataset("logs", name="data", missing="cut", columns={"info": "info"})
    (episode,) = dataset.episodes()
    assert (episode.end, episode.observations["y"].item()) == ("terminated", 1)
    assert episode.infos[0] == {"info": {"why": "jam"}}
    assert warned(dataset, "were left out: note")
