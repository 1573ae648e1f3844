"""Logs from which a confident estimate would be wrong."""

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from support import tabular
from support.data import small_job

QUICK = {"fqe_updates": 5}


def bandit(name, contexts, actions, rewards, chances):
    frame = pd.DataFrame({"obs": contexts * 1.0, "action": actions * 1, "reward": rewards, "action_prob": chances})
    return orl.import_dataset(frame, name=name, action_space="discrete:2")


@pytest.fixture
def always_one():
    shown = bandit("shown", np.arange(50) % 2, np.ones(50, int), 1.0, 1.0)
    return orl.train(small_job(shown, {"name": "bc", "learning_rate": 0.05}, 30))


def doubts(assessment, name):
    return " ".join(assessment.estimates[name].doubts)


def test_a_log_that_never_tried_the_policys_action_in_some_states(always_one):
    contexts = np.arange(2000) % 3 > 0
    assessment = orl.estimate(always_one, bandit("fixed", contexts, contexts, contexts * 1.0, 1.0), **QUICK)
    assert all("weights average 0.67" in doubts(assessment, name) for name in ("is", "pdis", "wis", "dr"))


def test_rewards_that_came_only_for_other_actions(always_one):
    rows = np.arange(3000)
    actions = rows % 10 == 0
    log = bandit("rare", rows % 7, actions, (rows % 100 == 1) * 1.0, np.where(actions, 0.1, 0.9))
    assert "the log has 0 for doing what the policy does" in doubts(orl.estimate(always_one, log, **QUICK), "fqe")


def test_a_fit_that_was_cut_short():
    found = doubts(orl.estimate(tabular.run_of(tabular.GOOD), tabular.log(3000, 0), fqe_updates=1), "fqe")
    assert "may not have settled" in found
    assert "does not meet that of" in found


def test_a_finished_run_is_judged_again_when_it_is_resumed_with_other_settings():
    dataset = tabular.log(1500, 0)
    for discount in (0.9, 0.5, 0.5):
        evaluation = {"holdout": 0.5, "rank_by": "wis", "estimates": QUICK | {"discount": discount}}
        run = orl.train(small_job(dataset, evaluation=evaluation), out="run", resume=True)
    assert [own.discount for own in run.assessments()] == [0.9, 0.5]
    assert (run.assessment.discount, run.record.best.value) == (0.5, run.assessment.estimates["wis"].value)


def test_a_sweep_over_the_discount_judges_all_trials_at_one_and_by_one_version():
    dataset, _ = tabular.log(60, 0), tabular.log(40, 1, name="held")
    sweep = {"grid": {"algorithm.discount": [0.5, 0.9]}, "at_once": 1}
    job = small_job(dataset, "cql", evaluation={"holdout": "held", "estimates": QUICK}, sweep=sweep)
    assert [run.assessment.discount for run in orl.sweep(job, out="sweep").runs] == [0.9, 0.9]
    tabular.log(40, 2, name="held")
    again = orl.sweep(job, out="sweep")
    assert [run.assessment.dataset for run in again.runs] == ["held@2", "held@2"]
    assert again.summary()["comparison"]["logged"] == again.runs[0].assessment.logged.model_dump()


def test_seeds_that_share_a_holdout_do_not_narrow_its_interval():
    evaluation = {"holdout": tabular.log(200, 0), "rank_by": "is", "estimates": QUICK}
    algorithm, sweep = {"name": "bc", "learning_rate": 0.05}, {"seeds": [0, 1, 2, 3], "at_once": 1}
    swept = orl.sweep(small_job(tabular.log(100, 1, tabular.GOOD), algorithm, 60, evaluation=evaluation, sweep=sweep))
    group, one = swept.summary()["comparison"]["groups"][0]["score"], swept.runs[0].assessment.estimates["is"]
    assert group["high"] - group["low"] == pytest.approx(one.high - one.low, rel=0.1)
