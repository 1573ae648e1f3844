"""Per-step measures beside the reward."""

import numpy as np
import pytest

import offline_rl as orl
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from support.data import dataset_of, episode, flat_file, in_order, small_job, table, warned

LOG = """
    episode,obs_temp,action,reward,Late,done
    a,20.1,0,1,yes,0
    a,21.1,1,2,no,0
    a,22.1,0,3,yes,1
    b,23.1,1,4,no,0
    b,24.1,0,5,no,0
    b,25.1,,,,
"""


def values(dataset, name):
    return dataset.to_pandas().sort_values(["episode_id", "step"])[dataset.outcomes[name]].dropna().tolist()


def test_an_outcome_is_a_number_or_a_flag_and_leaves_its_column_its_usual_role():
    plain = table(LOG)
    dataset = table(LOG, columns={"outcome": "la*,obs_temp,done"})
    assert (plain.outcomes, list(dataset.summary()["outcomes"])) == ({}, ["Late", "obs_temp", "done"])
    assert values(dataset, "Late") == [1, 0, 1, 0, 0]
    assert values(dataset, "obs_temp") == [20.1, 21.1, 22.1, 23.1, 24.1]
    assert dataset.to_pandas().drop(columns=list(dataset.outcomes.values())).equals(plain.to_pandas())


def test_a_delay_moves_outcomes_with_the_reward_and_not_the_observation():
    text = "episode,obs,action,reward\n0,10,0,\n0,11,1,1\n0,12,0,2"
    dataset = table(text, columns={"outcome": "obs"}, reward_delay=1)
    (stored,) = dataset.episodes()
    assert (stored.observations.ravel().tolist(), stored.rewards.tolist()) == ([10, 11, 12], [1, 2])
    assert values(dataset, "obs") == [11, 12]


def test_missing_outcomes_and_placeholders_are_treated_as_those_of_rewards():
    text = "episode,obs,action,reward,late\n0,1,0,1,2\n0,2,1,1,{}\n0,3,0,1,4"
    columns = {"outcome": "late"}
    assert values(table(text.format(""), columns=columns, missing="ffill:1"), "late") == [2, 2, 4]
    cut = table(text.format(-9999), columns=columns, missing="cut", placeholders="missing")
    assert (values(cut, "late"), len(cut.index)) == ([2, 4], 2)
    refusals = {
        "": "'late' is missing or NaN at .*line 3",
        "-9999": "likely a placeholder",
        "often": "'late' is 'often' at .*line 3.*an outcome is a number or a flag",
        "inf": "late is infinite at .*line 3",
    }
    for cell, message in refusals.items():
        with pytest.raises(orl.InputError, match=message):
            table(text.format(cell), columns=columns)
    with pytest.raises(orl.InputError, match="one number or flag per row"):
        table('episode,obs,action,late\n0,1,0,"[1, 2]"', columns=columns)
    with pytest.raises(orl.InputError, match="every step of every episode"):
        dataset_of(episode([0, 1], extras={"outcome:late": np.ones(1)}), episode([2, 3]))


def test_outcomes_survive_appending_and_curation():
    first = table(LOG, columns={"outcome": "Late"})
    later = "episode,obs_temp,action,reward,LATE,done\n{},1.5,0,1,7,1"
    appended = table(later.format("c"), "later.csv", append=True)
    assert values(appended, "Late") == [1, 0, 1, 0, 0, 7]
    assert values(orl.filter_dataset(appended, ids=["c"], name="last"), "Late") == [7]
    merged = orl.merge_datasets(*orl.split_dataset(appended, fraction=0.3), name="merged")
    assert (merged.outcomes, merged.fingerprint) == (first.outcomes, appended.fingerprint)
    assert values(table(later.format("d"), "last.csv", "merged", append=True), "Late")[-2:] == [7, 7]
    with pytest.raises(orl.InputError, match="For outcome, there is no such column as 'Late'"):
        table("episode,obs_temp,action,reward,done\ne,1.5,0,1,1", "without.csv", append=True)
    mixed = orl.merge_datasets(first, table(LOG, name="plain"), name="mixed")
    assert (mixed.outcomes, warned(mixed, "Only some of the datasets have these outcomes", "Late")) == ({}, True)


def test_arrays_have_outcomes_which_an_append_can_neither_drop_nor_add():
    late = np.arange(7) % 3 == 0
    orl.import_dataset(flat_file("a.h5", late=late[:, None]), name="data", columns={"outcome": "late,rewards"})
    second = flat_file("b.h5", late=~late, other=np.ones(7), rewards=np.full(7, 2.0))
    with pytest.raises(orl.InputError, match="have no outcome 'other'"):
        orl.import_dataset(second, name="data", append=True, columns={"outcome": "other"})
    dataset = orl.import_dataset(second, name="data", append=True, columns={"extra": "other"})
    assert values(dataset, "late") == [*late, *~late]
    assert values(dataset, "rewards") == dataset.to_pandas().reward.dropna().tolist() == [1] * 7 + [2] * 7


def test_target_pieces_and_estimators_read_outcomes_in_step_order():
    table(LOG, columns={"outcome": "obs_temp"})
    dataset = table("episode,obs_temp,action,reward,done\nc,1.1,0,1,1", "later.csv", append=True)

    class Penalty(orl.TargetPiece):
        reads = (dataset.outcomes["obs_temp"],)

        def forward(self, window):
            window["reward"] = -window[self.reads[0]]

    batch = in_order(orl.OfflineData(dataset, connectors={"env_to_module": [], "learner": [Penalty()]}))
    assert (batch["reward"] == -batch["obs"].ravel()).all()
    (module,) = orl.load_policy(orl.train(small_job(dataset, updates=1), progress=False).path).modules.values()
    log = LoggedEpisodes(module, dataset, ["agent"], dataset.index["episode_id"].to_numpy() != "a", 1, 2**30)
    assert log.outcome_steps()["obs_temp"].tolist() == [23.1, 24.1, 1.1]
    assert log.raw_steps()["obs"].ravel().tolist() == pytest.approx([23.1, 24.1, 1.1])
