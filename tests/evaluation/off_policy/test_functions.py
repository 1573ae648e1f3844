"""Judging a function of the user's own, and the other policies that are not runs."""

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from support import lending, tabular
from support.data import dataset_of, episode
from support.environments import COUNTDOWN
from support.lending import WITHOUT_MODELS


def without_rewards(name="log", columns=None, **cells):
    return orl.import_dataset(pd.DataFrame(cells), name=name, columns=columns)


def test_a_function_that_draws_is_judged_as_it_draws(monkeypatch):
    chances = np.array([[0.1, 0.9], [0.9, 0.1], [0.2, 0.8], [0.5, 0.5]])
    log = tabular.log(1000, 0)
    assessment = orl.estimate(lambda state, rng: int(rng.random() < chances[state, 1]), log, **WITHOUT_MODELS)
    monkeypatch.setattr(tabular, "DISCOUNT", 1)
    gain = assessment.verdict.gain
    assert 0 < gain.low < tabular.true_value(chances) - tabular.true_value(tabular.LOGGER) < gain.high
    assert (assessment.estimates["is"].policy, assessment.modules["default"].loss) == ("stochastic", None)


def test_a_function_gets_the_arguments_that_a_recording_gives_it():
    calls = []

    def function(observation, agent, info, reward, state):
        state["steps"] = state.get("steps", 0) + 1
        calls.append((observation.tolist(), agent, info["clock"], reward, state["steps"]))
        return 0

    infos = [{"clock": hour} for hour in (7, 8, 9)]
    log = dataset_of(episode([0, 1, 2], rewards=[5, 6], infos=infos), episode([3, 4], infos=infos[:2]))
    assessment = orl.estimate(function, log, fqe_updates=1)
    assert calls[:3] == [([0], "agent", 7, None, 1), ([1], "agent", 8, 5, 2), ([3], "agent", 7, None, 1)]
    assert "its `state` and its `reward` and its `info`, which Q" in " ".join(assessment.gains["fqe"].doubts)


def test_rows_and_actions_are_in_the_tables_own_columns_and_words():
    def agreement(function, log):
        return orl.estimate(function, log).modules["default"].agreement

    columns = {"obs": "Sky,level", "action": "door,heat"}
    mixed = without_rewards("mixed", columns, Sky=["dry", "wet"], level=[1.5, 9], door=["a", "b"], heat=[3.0, 18.0])
    assert agreement(lambda row: {"door": "a" if row["Sky"] == "dry" else "b", "heat": 2 * row["level"]}, mixed) == 1
    numbers = without_rewards("numbers", {"obs": "b,a"}, a=[1.5, 2.5], b=[10.0, 30.0], action=[8.5, 27.5])
    assert agreement(lambda row: row["b"] - row["a"], numbers) == agreement(lambda row: row @ [1, -1], numbers) == 1
    assert orl.estimate(lambda row: 40.0, numbers).modules["default"].outside_range == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda row: "smal", "returned 'smal', which is no action of the log. Did you mean 'small'"),
        (lambda row: row["scor"], "reads 'scor', which the observation lacks. Did you mean 'score'"),
        (lambda row, weather: 0, "may take agent, info"),
        (3, "A policy is a run"),
    ],
)
def test_a_function_that_does_not_fit_the_log_is_refused(function, message):
    with pytest.raises(orl.InputError, match=message):
        orl.estimate(function, lending.imported(lending.frame(20)))


def test_a_number_that_is_no_action_and_a_masked_one_are_refused():
    log = dataset_of(episode([0, 1, 2], action_masks=np.array([[1, 0], [1, 1]])))
    for action in (2, 0.5, np.nan, None, [0, 1]):
        with pytest.raises(orl.InputError, match="does not fit Discrete"):
            orl.estimate(lambda observation, action=action: action, log)
    with pytest.raises(orl.InputError, match=r"At 1 logged steps .* the mask forbids"):
        orl.estimate(lambda observation: 1, log)
    assert orl.estimate(lambda observation, info: int(info["action_mask"][1]), log).modules["default"].agreement == 0.5


def test_rollouts_take_a_function_and_a_promoted_name(cli):
    assert orl.evaluate(lambda observation: 0, env=COUNTDOWN, episodes=2).returns == [3, 3]
    run = tabular.run_of(tabular.GOOD)
    orl.promote(run, name="deployed")
    assert "deployed@1 names no environment" in cli("evaluate", "deployed").err
    printed = cli("evaluate", "deployed@1", "--dataset", "shown", "--max-seconds", 1e-3, "--json").json
    assert (printed["run"], printed["assessment"]["trained_on"], run.assessments()) == (None, True, [])
    assert "Only a run has best weights" in cli("evaluate", "deployed", "--best").err
