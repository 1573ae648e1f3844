"""Where a wrong guess would change what is learned, the data settles it or the import is refused."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.storage.continuing_task_detection import is_running_log
from support.data import outline, small_job, table, warned

RANDOM = np.random.default_rng(0)


def imported(frame, path="log.csv", name="data", **options):
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame(frame).to_csv(path, index=False)
    return orl.import_dataset(path, name=name, **options)


def counting_log(times, **columns):
    return pd.DataFrame({"time": times, "obs": np.arange(len(times)), "action": 0, **columns})


class TestTimeZones:
    @staticmethod
    def autumn(every):
        return pd.date_range("2024-10-26 23:40", periods=9, freq=every, tz="UTC").tz_convert("Europe/Berlin")

    @pytest.mark.parametrize("newest_first", [False, True])
    @pytest.mark.parametrize("every", ["25min", "20min", "1h"])
    def test_local_times_over_the_autumn_change_need_their_zone(self, every, newest_first):
        frame = counting_log(self.autumn(every).tz_localize(None))
        if newest_first:
            frame = frame[::-1]
        with pytest.raises(orl.InputError, match="Pass `timezone="):
            imported(frame, episode_every="1d")
        (episode,) = imported(frame, episode_every="1d", timezone="Europe/Berlin").episodes()
        assert (episode.observations.ravel().tolist(), episode.end_time) == (list(range(9)), self.autumn(every)[-1])

    def test_each_group_has_the_repeated_hour_twice(self):
        times = self.autumn("25min").tz_localize(None)
        frame = pd.concat([counting_log(times, group=unit) for unit in "ab"]).sort_values("obs")
        dataset = imported(frame, episode_every="1d", timezone="Europe/Berlin")
        assert [observations for observations, _ in outline(dataset).values()] == [list(range(9))] * 2

    def test_a_time_that_the_zone_skipped_is_refused(self):
        with pytest.raises(orl.InputError, match=r"line 3.*clocks skipped"):
            imported(counting_log(["2024-03-31 01:30", "2024-03-31 02:30"]), max_gap="2h", timezone="Europe/Berlin")

    @pytest.mark.parametrize(("timezone", "episodes"), [(None, 29), ("Asia/Shanghai", 29), ("+08:00", 29), ("UTC", 30)])
    def test_days_are_those_of_the_zone_or_of_the_offset_in_the_file(self, timezone, episodes):
        frame = counting_log(pd.date_range("2024-02-01", periods=29 * 24, freq="1h", tz="Asia/Shanghai"))
        for dataset in (
            imported(frame, episode_every="1d", timezone=timezone),
            orl.import_dataset(frame, name="typed", episode_every="1d", timezone=timezone),
        ):
            assert len(dataset.index) == episodes


class TestFiles:
    def test_a_file_per_run(self):
        for run in (1, 2):
            imported(counting_log([0.0, 1.0, 2.0], reward=run), f"runs/{run}.csv", "one", episode_every="file")
        with pytest.raises(orl.InputError, match="episode_every='file'"):
            orl.import_dataset("runs", name="data")
        dataset = orl.import_dataset("runs", name="data", episode_every="file")
        assert outline(dataset) == dict.fromkeys(["1.csv", "2.csv"], ([0, 1, 2], "truncated"))
        assert not is_running_log(dataset)

    def test_files_that_cover_the_same_time_are_not_interleaved(self):
        for unit in (0, 1):
            times = pd.date_range(f"2024-01-01 00:0{unit}", periods=40, freq="5min")
            imported(counting_log(times), f"logs/{unit}.csv", "one", episode_every="1d")
        with pytest.raises(orl.InputError, match="Two files cover the same time"):
            orl.import_dataset("logs", name="data", episode_every="1d")

    ROWS = pd.DataFrame({"obs": RANDOM.normal(size=300), "action": RANDOM.integers(2, size=300)})

    def test_a_copy_or_an_earlier_export_in_the_folder_counts_once(self):
        for name, rows in (("log (1).csv", 300), ("log.csv", 300), ("earlier.csv", 200)):
            imported(self.ROWS[:rows], f"logs/{name}", "one")
        dataset = orl.import_dataset("logs", name="data")
        assert {name.partition(":")[0] for name in outline(dataset)} == {"log.csv"}
        assert len(dataset.index) == 300
        assert warned(dataset, "whole content is in another", ": 2 (")

    @pytest.mark.parametrize("later", ["log.csv", "tuesday.csv"])
    def test_appending_a_cumulative_export_takes_its_new_rows(self, later):
        imported(self.ROWS[:100])
        imported(self.ROWS[:200], later, append=True)
        dataset = imported(self.ROWS, later, append=True)
        assert dataset.fingerprint == imported(self.ROWS, name="whole").fingerprint
        assert warned(dataset, "stored already, and were left out: 200")

    def test_exports_that_overlap_in_another_way_are_refused_unless_rows_repeat_by_chance(self):
        imported(self.ROWS[:200])
        with pytest.raises(orl.InputError, match=r"100 episodes .* as later\.csv:0 does log\.csv:100"):
            imported(self.ROWS[100:], "later.csv", append=True)
        coarse = self.ROWS.round(1)
        imported(coarse[:150], name="coarse")
        assert len(imported(coarse[150:], "later.csv", "coarse", append=True).index) == 300


class TestActions:
    @staticmethod
    def log(levels, rows=80):
        return {"obs": np.arange(rows) % len(levels), "action": np.resize(levels, rows)}

    def test_small_whole_floats_are_choices_unless_bounds_are_given(self):
        assert imported(self.log([0.0, 1.0, 2.0])).spaces["agent"].action == Discrete(3)
        assert imported(self.log([0.0, 1.0, 2.0]), action_space="box:0:2").spaces["agent"].action == Box(0, 2, (1,))

    @pytest.mark.parametrize("prices", [[999, 1499, 1999, 2499], [9.9, 14.99, 19.5, 100.0]])
    def test_a_few_prices_are_choices_and_are_answered_as_prices(self, prices):
        dataset = imported(self.log(prices))
        assert dataset.spaces["agent"].action == Discrete(4)
        run = orl.train(small_job(dataset, {"name": "bc", "learning_rate": 0.1}, 100))
        assert [orl.load_policy(run.path).act([state])[0] for state in range(4)] == prices
        session = onnxruntime.InferenceSession(str(orl.export_policy(run, "policy.onnx").path))
        *answers, nan_answer = session.run(["action"], {"obs": np.array([[0], [1], [2], [3], [np.nan]])})[0].tolist()
        assert (answers, nan_answer > 0) == (prices, False)
        grown = imported(self.log([prices[1], 5], 2), "more.csv", append=True)
        assert set(grown.to_pandas()["action"].dropna()) == {*prices, 5}

    @pytest.mark.parametrize(("space", "prices"), [("box:0:20", [9.5, 14.25]), ("discrete:100", [40, 90])])
    def test_price_categories_become_numbers_when_merged_with_numeric_actions(self, space, prices):
        numeric = imported(self.log(prices), action_space=space)
        categorical = imported(self.log(prices), name="few")
        assert categorical.spaces["agent"].action == Discrete(2)
        merged = orl.merge_datasets(numeric, categorical, name="both")
        assert [episode.actions.item() for episode in merged.episodes()] == prices * 80

    def test_a_log_too_short_to_reveal_price_levels_is_evaluated_with_the_policys_levels(self):
        run = orl.train(small_job(imported(self.log([9.9, 14.99])), {"name": "bc", "learning_rate": 0.1}, 50))
        short = imported(self.log([9.9, 14.99], 4), name="short")
        assert isinstance(short.spaces["agent"].action, Box)
        assert orl.estimate(run, short, fqe_updates=1, progress=False).modules["default"].agreement == 1
        with pytest.raises(orl.InputError, match=r"12\.5 is not one of the choices 9\.9"):
            orl.estimate(run, imported(self.log([9.9, 12.5], 4), name="other"), progress=False)

    def test_many_levels_stay_continuous(self):
        assert isinstance(imported(self.log(np.arange(20) / 7, 400)).spaces["agent"].action, Box)


class TestEpisodes:
    STEPS = pd.DataFrame({"obs": RANDOM.normal(size=60), "action": 0, "reward": 1})

    @pytest.mark.parametrize("column", ["session_id", "Run", "order_id"])
    def test_an_episode_column_that_nobody_named(self, column):
        frame = self.STEPS.assign(**{column: np.arange(60) // 6})
        with pytest.raises(orl.InputError, match=f"'episode': '{column}'"):
            imported(frame)
        assert len(imported(frame, episode_every="row").index) == 60

    def test_ids_and_dates_that_mark_no_episodes(self):
        frame = self.STEPS.assign(request_id=range(60), user_id=RANDOM.integers(9, size=60), day=np.arange(60) // 30)
        assert len(imported(frame).index) == 60

    @pytest.mark.parametrize("order", [["time"], ["pump", "time"]], ids=["time", "pump"])
    def test_two_pumps_whose_group_was_forgotten(self, order):
        pump = np.arange(60) % 2
        times = pd.date_range("2024-01-01", periods=60, freq="7min")
        frame = self.STEPS.assign(time=times, pump=pump, weather=RANDOM.integers(3, size=60))
        frame = frame.assign(obs=frame["obs"].cumsum() + 30 * pump).sort_values(order)
        with pytest.raises(orl.InputError, match="'group': 'pump'"):
            imported(frame, episode_every="1d")
        counts = [len(imported(frame, episode_every="1d", columns={"group": group}).index) for group in ("pump", "")]
        assert counts == [2, 1]
        assert len(imported(frame[frame["pump"] == 0], episode_every="1d").index) == 1

    def test_groups_that_look_like_misspellings_of_each_other_are_named(self):
        dataset = imported(self.STEPS.assign(group=["North", "north", "South"] * 20))
        assert warned(dataset, "different groups: 'North' and 'north'")

    @staticmethod
    def with_done(lengths, last_reward=1):
        done = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
        return {
            "obs": RANDOM.normal(size=len(done)),
            "action": done * 0,
            "reward": np.where(done, last_reward, 1),
            "done": done,
        }

    def test_done_at_the_longest_length_is_a_time_limit_also_in_arrays_and_appends(self):
        log = self.with_done([20] * 6 + [3, 8, 19])
        for dataset in (imported(log), orl.import_dataset(log, name="arrays")):
            assert dataset.summary()["ends"] == {"terminated": 3, "truncated": 6, "unfinished": 0}
            assert warned(dataset, "stored as truncated: 6")
        for name in ("second.csv", "third.csv"):
            grown = imported(self.with_done([20, 5]), name, append=True)
        assert grown.summary()["ends"] == {"terminated": 5, "truncated": 8, "unfinished": 0}

    def test_done_stays_terminal_if_the_last_reward_is_an_outcome_or_the_user_says_so(self):
        outcome = self.with_done([20] * 6, last_reward=50)
        flagged = self.with_done([20] * 6)
        for dataset in (imported(outcome), imported(flagged, columns={"terminated": "done"})):
            assert dataset.summary()["ends"]["terminated"] == 6


@pytest.mark.parametrize("written", ["%d/%m/%Y %H:%M", "%-m/%-d/%Y %H:%M:%S", "%m/%d/%Y %I:%M %p", "%d-%m-%Y %H:%M"])
def test_a_day_above_12_settles_the_order_of_day_and_month(written):
    times = pd.date_range("2024-03-11 09:30", periods=8, freq="7h", tz="UTC")
    rows = [f"{time.strftime(written)},{step},0" for step, time in enumerate(times)]
    (episode,) = table("\n".join(["time,obs,action", *rows]), max_gap="8h").episodes()
    assert (episode.start_time, episode.end_time) == (times[0], times[-1])


def test_dates_in_both_orders_are_refused():
    with pytest.raises(orl.InputError, match="'03/14/2024' at line 3"):
        table("time,obs,action\n13/03/2024,1,0\n03/14/2024,2,1", max_gap="2d")
