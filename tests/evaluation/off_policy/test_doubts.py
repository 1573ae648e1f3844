"""Logs from which a confident estimate would be wrong."""

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from support import tabular
from support.data import small_job

QUICK = {"fqe_updates": 5}


def bandit(name, contexts, actions, rewards, propensities):
    frame = pd.DataFrame({"obs": contexts * 1.0, "action": actions * 1, "reward": rewards, "action_prob": propensities})
    return orl.import_dataset(frame, name=name, action_space="discrete:2")


@pytest.fixture
def always_one():
    training_data = bandit("shown", np.arange(50) % 2, np.ones(50, int), 1.0, 1.0)
    return orl.train(small_job(training_data, {"name": "bc", "learning_rate": 0.05}, 30))


def doubts(assessment, name):
    return " ".join(assessment.estimates[name].doubts)


def test_a_log_without_support_in_some_states_is_doubted_for_its_mean_weight(always_one):
    contexts = np.arange(2000) % 3 > 0
    assessment = orl.estimate(always_one, bandit("fixed", contexts, contexts, contexts * 1.0, 1.0), **QUICK)
    assert all("weights average 0.67" in doubts(assessment, name) for name in ("is", "pdis", "wis", "dr"))


def test_rewards_that_came_only_for_other_actions_are_doubted(always_one):
    rows = np.arange(3000)
    actions = rows % 10 == 0
    log = bandit("rare", rows % 7, actions, (rows % 100 == 1) * 1.0, np.where(actions, 0.1, 0.9))
    assert "the log has 0 for doing what the policy does" in doubts(orl.estimate(always_one, log, **QUICK), "fqe")


@pytest.mark.usefixtures("without_replay")
def test_an_fqe_fit_with_too_few_updates_is_doubted():
    fqe_doubts = doubts(orl.estimate(tabular.run_of(tabular.GOOD), tabular.log(3000, 0), fqe_updates=1), "fqe")
    assert "may not have settled" in fqe_doubts
    assert "does not meet that of" in fqe_doubts


@pytest.mark.usefixtures("without_replay")
def test_a_finished_run_is_assessed_again_when_it_is_resumed_with_other_settings():
    dataset = tabular.log(1500, 0)
    for discount in (0.9, 0.5, 0.5):
        evaluation = {"holdout": 0.5, "rank_by": "wis", "estimates": QUICK | {"discount": discount}}
        run = orl.train(small_job(dataset, evaluation=evaluation), out="run", resume=True)
    assert [assessment.discount for assessment in run.assessments()] == [0.9, 0.5]
    assert (run.assessment.discount, run.record.best.value) == (0.5, run.assessment.estimates["wis"].value)


@pytest.mark.usefixtures("without_replay")
def test_a_sweep_over_the_discount_assesses_all_trials_at_one_discount_on_one_dataset_version():
    dataset = tabular.log(60, 0)
    tabular.log(40, 1, name="held")
    sweep = {"grid": {"algorithm.discount": [0.5, 0.9]}, "at_once": 1}
    job = small_job(dataset, "cql", evaluation={"holdout": "held", "estimates": QUICK}, sweep=sweep)
    assert [run.assessment.discount for run in orl.sweep(job, out="sweep").runs] == [0.9, 0.9]
    tabular.log(40, 2, name="held")
    repeated = orl.sweep(job, out="sweep")
    assert [run.assessment.dataset for run in repeated.runs] == ["held@2", "held@2"]
    assert repeated.summary()["comparison"]["same_conditions"]


@pytest.mark.usefixtures("without_replay")
def test_seeds_that_share_a_holdout_do_not_narrow_its_interval():
    evaluation = {"holdout": tabular.log(200, 0), "rank_by": "is", "estimates": QUICK}
    algorithm = {"name": "bc", "learning_rate": 0.05}
    sweep = {"seeds": [0, 1, 2, 3], "at_once": 1}
    swept = orl.sweep(small_job(tabular.log(100, 1, tabular.GOOD), algorithm, 60, evaluation=evaluation, sweep=sweep))
    group = swept.summary()["comparison"]["groups"][0]["score"]
    single_seed = swept.runs[0].assessment.estimates["is"]
    assert group["high"] - group["low"] == pytest.approx(single_seed.high - single_seed.low, rel=0.1)
