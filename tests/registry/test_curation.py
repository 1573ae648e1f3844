from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from support.data import NUMBER, SIMPLE, dataset_of, episode, outline, table, warned


@pytest.fixture
def dataset():
    """Episode n has n + 1 steps and a return of n + 1, and starts on day n + 1."""
    starts = [datetime(2024, 1, day, tzinfo=UTC) for day in range(1, 11)]
    return dataset_of(*(episode(range(n + 2), start_time=start) for n, start in enumerate(starts)), env="Some-v0")


def ids(dataset):
    return [int(stored.id) for stored in dataset.episodes()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("conditions", "expected_ids"),
    [
        ({"min_return": 9}, [8, 9]),
        ({"max_return": 2, "min_length": 2}, [1]),
        ({"top": 0.3}, [7, 8, 9]),
        ({"max_length": 4, "top": 0.5}, [2, 3]),
        ({"ids": [4, "2"]}, [2, 4]),
        ({"exclude_ids": range(8)}, [8, 9]),
        ({"since": "2024-01-03", "until": "2024-01-05T01:00+01:00"}, [2, 3]),
    ],
    ids=str,
)
def test_a_filter_makes_a_version_that_records_its_parent(dataset, conditions, expected_ids):
    filtered = orl.filter_dataset("data", **conditions)
    assert (filtered.reference, ids(filtered)) == ("data@2", expected_ids)
    assert outline(filtered).items() <= outline(dataset).items()
    assert filtered.manifest.origin["parents"] == [{"dataset": "data@1", "fingerprint": dataset.fingerprint}]
    assert filtered.manifest.origin["filter"].keys() == conditions.keys()
    assert filtered.manifest.environment.id == "Some-v0"


def test_a_filter_selects_whole_multi_agent_episodes():
    spaces = {"a": SIMPLE, "b": orl.AgentSpaces(NUMBER, Discrete(3))}
    teams = [
        {"a": episode(range(steps_a + 1)), "b": episode(range(steps_b + 1))}
        for steps_a, steps_b in [(1, 1), (1, 3), (1, 3), (3, 2)]
    ]
    dataset = dataset_of(*(orl.MultiAgentEpisode(agents=team) for team in teams), spaces=spaces)
    filtered = orl.filter_dataset(dataset, min_return=4, unique=True)
    agents_by_episode = [(stored.id, list(stored.agents)) for stored in filtered.episodes()]
    assert agents_by_episode == [("1", ["a", "b"]), ("3", ["a", "b"])]


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"exclude_ids": [14]}, "data@1 has no episode 14"),
        ({"min_return": 99}, "No episode of data@1 meets"),
        ({"since": "2024-01-01"}, "have no start time"),
        ({"since": "last week"}, "is not a time"),
        ({"top": 10}, "top is a fraction"),
        ({}, "at least one condition"),
    ],
)
def test_a_filter_that_cannot_work_leaves_every_file_unchanged(conditions, message, home):
    dataset_of(*(episode([0, n]) for n in range(3)))
    before = snapshot(home)
    with pytest.raises(orl.InputError, match=message):
        orl.filter_dataset("data", **conditions)
    assert snapshot(home) == before


def test_a_split_is_seeded_and_merges_back_to_the_whole(dataset):
    train, test = orl.split_dataset("data", fraction=0.3)
    assert (train.reference, test.reference, len(ids(test))) == ("data-train@1", "data-test@1", 3)
    same_seed, other_seed = (ids(orl.split_dataset("data", fraction=0.3, seed=seed)[1]) for seed in (0, 1))
    assert ids(test) == same_seed != other_seed
    merged = orl.merge_datasets(test, train, name="whole")
    assert (merged.fingerprint, merged.manifest.environment.id) == (dataset.fingerprint, "Some-v0")
    assert [parent["dataset"] for parent in merged.manifest.origin["parents"]] == ["data-test@1", "data-train@1"]


def test_a_split_at_a_time(dataset):
    past, future = orl.split_dataset("data", at="2024-01-09", names=["past", "future"])
    assert (ids(past), ids(future)) == ([*range(8)], [8, 9])
    with pytest.raises(orl.InputError, match="all 10 episodes of data@1 on one side"):
        orl.split_dataset("data", at="2030-01-01")


@pytest.mark.parametrize(("offset", "options"), [("", {"timezone": "Asia/Shanghai"}), ("+08:00", {})])
def test_times_without_a_zone_are_on_the_datasets_own_clock(offset, options):
    def day(number, **options):
        text = f"episode,time,obs,action\n{number},2024-03-0{number} 00:00{offset},{number},0"
        return table(text, path=f"{number}.csv", **options)

    day(1, **options)
    day(2, append=True)
    day(3, append=True)
    merged = orl.merge_datasets(*orl.split_dataset("data", at="2024-03-03"), name="whole")
    assert ids(orl.open_dataset("data-test")) == [3]
    assert ids(orl.filter_dataset(merged, since="2024-03-02", until="2024-03-03")) == [2]


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize(("format", "out"), [("d4rl", "out.hdf5"), ("minari", "out-v0"), ("lerobot", "out")])
def test_numeric_choices_are_exported_as_their_values(format, out):
    prices = [2499, 999, 1499, 999]
    dataset = orl.import_dataset(pd.DataFrame({"episode": 0, "obs": 0.5, "action": prices, "reward": 1}), name="data")
    (exported,) = orl.import_dataset(orl.export_dataset(dataset, out, format=format), name="back").episodes()
    levels = orl.open_dataset("back").spaces["agent"].naming.vocabularies.get("action")
    assert [int(levels[action] if levels else action) for action in exported.actions.ravel()] == prices


def test_a_merge_keeps_categories_widens_bounds_and_renames_clashing_ids():
    header = "episode,obs,action\n"
    first, second = table(f"{header}0,sun,1.5", name="a"), table(f"{header}0,fog,-2.5\n1,sun,0.5", name="b")
    merged = orl.merge_datasets(first, second, name="both")
    steps = merged.to_pandas().dropna(subset="action")
    assert list(zip(steps.episode_id, steps.obs, strict=True)) == [("0", "sun"), ("0~2", "fog"), ("1", "sun")]
    assert merged.spaces["agent"].action == Box(-2.5, 1.5, (1,))
    with pytest.raises(orl.InputError, match="obs is text in one dataset, and not in the other"):
        orl.merge_datasets(first, table(f"{header}0,3,1.5"), name="both")


def test_merged_datasets_can_be_merged_again(dataset):
    twice = orl.merge_datasets(dataset, dataset, name="twice")
    assert len(outline(orl.merge_datasets(twice, twice, name="more"))) == 40


def test_unique_leaves_a_bandit_logs_chance_repeats_alone():
    assert orl.filter_dataset(table("obs,action,reward\n1,0,0\n1,0,0\n1,0,3"), unique=True).returns().mean() == 1


def test_a_report_never_overwrites_another_json_file():
    dataset = table('{"obs": 1, "action": 0}', path="log.json")
    with pytest.raises(orl.InputError, match=r"would overwrite .*log\.json"):
        orl.report_dataset(dataset, out="log.html")
    assert orl.report_dataset(dataset) == orl.report_dataset(dataset)


def test_the_same_content_with_the_same_options_is_the_same_version(home):
    text = "episode,time,obs,action\n0,2024-01-01,1,0\n1,2024-01-02,2,1"
    first = table(text)
    folders = list(home.glob("datasets/*"))
    assert table(text, path="copy.csv").path == first.path
    assert list(home.glob("datasets/*")) == folders
    assert [table(text, missing="cut").version, table(text.replace("2024", "2025")).version] == [2, 3]
    assert (table(text).version, orl.open_dataset("data").fingerprint) == (4, first.fingerprint)


def test_a_dataset_opens_as_a_data_frame_and_as_a_ray_dataset(dataset, embedded_ray, monkeypatch):
    # `to_ray` clears this flag to leave Ray running. The patch restores it, so that the tests still stop their Ray.
    monkeypatch.setattr("offline_rl.distributed.ray_session._started_here", True)
    frame = dataset.to_pandas()
    assert frame.groupby("episode_id").reward.sum().tolist() == list(range(1, 11))
    assert dataset.to_ray().select_columns(["step"]).to_pandas().step.tolist() == frame.step.tolist()


class TestAppend:
    def append_day(self, day, modes, **options):
        rows = "".join(f"p1,2024-01-0{day} 0{hour}:00,{mode},{day}.5,1\n" for hour, mode in enumerate(modes))
        Path("logs").mkdir(exist_ok=True)
        Path(f"logs/{day}.csv").write_text(f"pump,time,mode,valve,reward\n{rows}")
        return orl.import_dataset("logs", name="data", append=True, **options)

    @pytest.fixture
    def first(self):
        return self.append_day(
            1, ["on", "off"], columns={"group": "pump", "obs": "mode", "action": "valve"}, episode_every="1d"
        )

    def test_adds_new_files_with_the_saved_options_and_copies_nothing(self, first):
        before = snapshot(first.path)
        second = self.append_day(2, ["eco", "on", "on"])
        assert (second.version, [len(stored) for stored in second.episodes()]) == (2, [2, 3])
        assert second.to_pandas().obs.dropna().tolist() == ["on", "off", "eco", "on", "on"]
        assert second.spaces["agent"].action == Box(1.5, 2.5, (1,))
        assert (second.path / "data/part-00000.parquet").samefile(first.path / "data/part-00000.parquet")
        assert (snapshot(first.path), orl.verify_dataset(second)) == (before, 4)
        assert self.append_day(3, ["7"]).to_pandas().obs.dropna().tolist()[-1] == "7"

    def test_with_no_new_file_there_is_no_new_version(self, first):
        with pytest.warns(orl.OfflineRLWarning, match="already holds every file"):
            assert orl.import_dataset("logs", name="data", append=True).version == 1

    def test_a_file_that_grew_adds_its_new_rows_and_other_options_are_refused(self, first):
        assert self.append_day(1, ["on", "off", "on"]).summary()["steps"] == first.summary()["steps"] + 1
        with pytest.raises(orl.InputError, match="in which episode_every is 1d"):
            self.append_day(2, ["on"], episode_every="1h")

    def test_rows_that_overlap_the_stored_times_are_refused(self, first):
        with pytest.raises(orl.InputError, match=r"overlaps.*p1/2024-01-01T00:00:00"):
            table("pump,time,mode,valve,reward\np1,2024-01-01 01:00,off,1.5,1", path="again.csv", append=True)

    def test_a_rewritten_file_is_refused_but_one_that_had_no_rows_may_fill(self):
        table("obs,action\n1,0\n2,1", path="logs/a.csv")
        Path("logs/b.csv").write_text("obs,action\n")
        table("obs,action\n3,0", path="logs/c.csv")
        assert orl.import_dataset("logs", name="all").summary()["steps"] == 3
        Path("logs/b.csv").write_text("obs,action\n4,1\n")
        assert orl.import_dataset("logs", name="all", append=True).summary()["steps"] == 4
        with pytest.raises(orl.InputError, match="has changed"):
            table("obs,action\n9,0\n2,1\n5,1", path="logs/a.csv", name="all", append=True)

    def test_the_same_bytes_in_another_hive_folder_are_new(self):
        for site in "ab":
            Path(f"logs/group={site}").mkdir(parents=True)
            Path(f"logs/group={site}/part.csv").write_text("obs,action\n1,0\n2,1\n")
            dataset = orl.import_dataset("logs", name="data", append=True)
        assert [stored.group for stored in dataset.episodes()] == ["a", "b"]

    def test_a_data_frame_is_appended_once(self):
        monday, tuesday = (pd.DataFrame({"obs": [day], "action": [0]}) for day in (1.0, 2.0))
        assert [orl.import_dataset(frame, name="data", append=True).version for frame in (monday, tuesday)] == [1, 2]
        with pytest.warns(orl.OfflineRLWarning, match="no new version"):
            assert orl.import_dataset(monday, name="data", append=True).version == 2

    def test_a_clashing_id_gets_a_suffix(self):
        table("episode,obs,action\n7,1,0")
        second = table("episode,obs,action\n7,2,1", path="next.csv", append=True)
        assert (list(outline(second)), warned(second, "id was taken")) == (["7", "7@2"], True)

    def test_deleting_a_version_touches_neither_its_sources_nor_a_version_that_shares_its_files(self, first):
        second = self.append_day(2, ["on"])
        sources = snapshot(Path("logs"))
        expected = outline(second)
        with pytest.raises(orl.InputError, match="has 2 versions"):
            orl.delete_dataset("data")
        assert orl.delete_dataset("data@1") == ["data@1"]
        assert (first.path.exists(), snapshot(Path("logs"))) == (False, sources)
        assert (orl.verify_dataset("data"), outline(orl.open_dataset("data"))) == (4, expected)


def test_a_deleted_number_is_never_used_again_and_a_folder_cannot_be_deleted(dataset):
    with pytest.raises(orl.InputError, match="Only a registered dataset"):
        orl.delete_dataset(str(dataset.path))
    orl.delete_dataset("data", all_versions=True)
    assert orl.list_datasets() == []
    assert dataset_of(episode([0, 1])).version == 2
