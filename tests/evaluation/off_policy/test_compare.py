"""`compare`, on logs whose true values are known."""

import json

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from offline_rl.evaluation.off_policy.behaviour_model import BehaviourModel
from offline_rl.evaluation.off_policy.fqe import FittedQ
from offline_rl.evaluation.off_policy.model_replay.dynamics_model import DynamicsModel
from support import lending, reservoir
from support.lending import WITHOUT_MODELS, bold, careful, nearly_bold


def test_pairing_shows_a_difference_that_the_two_intervals_hide():
    log = lending.imported(lending.frame(4000))
    comparison = orl.compare(bold, nearly_bold, log, **WITHOUT_MODELS)
    verdict = comparison.verdict
    assert comparison.new.verdict.gain.overlaps(comparison.old.verdict.gain)
    assert (verdict.decision, verdict.against) == ("better", "nearly_bold")
    assert verdict.gain.low < 0.045 < verdict.gain.high
    assert comparison.outcomes["defaults"].low < 0.045 < comparison.outcomes["defaults"].high


def test_the_exit_status_says_whether_the_requirement_is_met(cli):
    lending.imported(lending.frame(400))

    def compared(new, old, *options):
        policies = (f"support.lending:{name}" for name in (new, old))
        return cli("compare", *policies, "--dataset", "log", "--max-seconds", 1e-3, *options)

    better = compared("careful", "never", "--require", "better")
    assert better.status == 0
    assert better.out.splitlines()[-1].startswith("Better than support.lending:never: it gains 0.2")
    worse = compared("never", "careful", "--require", "not-worse", "--json")
    assert (worse.status, json.loads(worse.out)["verdict"]["decision"]) == (3, "worse")
    risky = compared("bold", "never", "--require", "not-worse", "--limit", "defaults=0.02")
    assert (risky.status, "it breaks the limit on defaults" in risky.out.splitlines()[-1]) == (3, True)
    assert compared("bold", "never", "--require", "best").status == 2


def test_a_policy_against_itself_gains_exactly_nothing():
    run = lending.run_of(bold)
    orl.promote(run, name="deployed")
    comparison = orl.compare(run, "deployed", lending.imported(lending.frame(50)), **WITHOUT_MODELS)
    verdict = comparison.verdict
    assert (verdict.decision, verdict.against) == ("unclear", "deployed@1")
    assert verdict.gain.model_dump() == {"value": 0, "low": 0, "high": 0}
    assert (comparison.meets("not-worse"), comparison.meets("better")) == (True, False)


def test_a_doubt_about_the_old_policy_leaves_it_unclear_and_meets_no_requirement():
    log = lending.frame(600)
    rare = log[(log.loan != "large") | (log.index < 9)]
    comparison = orl.compare(careful, bold, lending.imported(rare.assign(action_prob=0.5)), **WITHOUT_MODELS)
    assert comparison.new.verdict.decision == "better"
    assert (comparison.verdict.decision, comparison.verdict.gain) == ("unclear", None)
    assert comparison.verdict.reasons[0].startswith("For the old policy, ")
    assert not comparison.meets("not-worse")


def test_policies_of_other_vocabularies_and_pieces_are_compared_on_what_neither_was_trained_on():
    new = lending.run_of(bold, "first", seed=1, connectors=["frame_stacking"])
    orl.promote(lending.run_of(careful, "second", seed=2, obs="region,score"), name="deployed")
    log = pd.concat([lending.frame(200, 1, bold), lending.frame(200, 2, careful), lending.frame(900)])
    comparison = orl.compare(new.path / "policy", "deployed", lending.imported(log), **WITHOUT_MODELS)
    assert [(side.episodes, side.left_out) for side in (comparison.new, comparison.old)] == [(900, 400)] * 2
    assert comparison.verdict.gain.low < 0.25 < comparison.verdict.gain.high


def test_the_models_of_single_decisions_are_fitted_once_for_both(monkeypatch):
    fitted = []
    for model in (BehaviourModel, DynamicsModel, FittedQ):

        def fit(self, *arguments, original=model.fit):
            fitted.append(type(self).__name__)
            original(self, *arguments)

        monkeypatch.setattr(model, "fit", fit)
    log = orl.import_dataset(lending.frame(60), name="log", columns={"obs": "score", "action": "loan"})
    orl.compare(bold, careful, log, fqe_updates=5)
    assert sorted(fitted) == ["BehaviourModel", "DynamicsModel", "FittedQ"]


@pytest.mark.slow
def test_in_a_running_log_the_difference_is_that_of_the_long_run():
    def shifting(amount):
        return lambda level, price, rng: 3 + 0.1 * (40 - level) + np.where(price > 1, -amount, amount)

    def as_function(rule):
        return lambda row: rule(row["level"], row["price"], None)

    rules = shifting(0.6), shifting(0.3)
    new, old = (reservoir.frame(rule, days=60, seed=5, peak=3).reward.mean() for rule in rules)
    verdict = orl.compare(*map(as_function, rules), reservoir.log(days=40, peak=3)).verdict
    assert (verdict.decision, verdict.measure) == ("better", "reward_per_step")
    assert verdict.gain.low < new - old < verdict.gain.high
