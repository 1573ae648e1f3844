"""The one verdict, on logs whose truth is known."""

import json
import re
import signal
import time

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.evaluation.off_policy import doubts
from offline_rl.evaluation.off_policy.gain_verdict import verdict_from
from offline_rl.evaluation.off_policy.results import Gain, Unavailable
from offline_rl.evaluation.statistics import Interval, SplitErrors
from offline_rl.evaluation.verdict import VerdictTerms, verdict_sentence
from offline_rl.policy.decision import ActorInput
from offline_rl.training.evaluation_budget import EvaluationBudget
from support import reservoir, tabular
from support.data import NUMBER, dataset_of, episode, random_dataset, small_job
from support.environments import COUNTDOWN

QUICK = {"fqe_updates": 5}


def gain(value, margin, *found):
    errors = SplitErrors(sampling=[0] * 4)
    return Gain(value=value, low=value - margin, high=value + margin, on_log=0, errors=errors, doubts=list(found))


def decided(dr=None, fqe=None, replay=None, one_step=False):
    gains = {"dr": dr, "fqe": fqe, "replay": replay}
    return verdict_from(
        {name: each or Unavailable(unavailable="No.") for name, each in gains.items()}, "return", 100, one_step
    )


def test_estimates_that_disagree_leave_it_unclear_though_both_find_a_gain():
    verdict = decided(fqe=gain(10, 1), replay=gain(3, 1))
    assert (verdict.decision, verdict.gain) == ("unclear", None)
    assert "disagree: fitted Q evaluation finds a gain of 9 to 11.0" in verdict.reasons[0]


def test_a_doubted_estimate_has_no_say_and_the_interval_reaches_the_other_models_value():
    verdict = decided(gain(-50, 1, "Too few."), gain(5, 1), gain(2, 4))
    assert (verdict.decision, verdict.gain) == ("better", Interval(value=5, low=2, high=6))
    assert decided(fqe=gain(5, 1, "Too few.")).reasons[0] == "Too few."


def test_an_unclear_verdict_says_how_many_more_episodes_would_settle_it():
    assert "about 720 more episodes" in decided(gain(1, 2), one_step=True).reasons[0]


def test_a_running_logs_gain_is_said_per_period():
    verdict = decided(replay=gain(12, 4)).model_copy(update={"measure": "reward_per_step"})
    terms = VerdictTerms(measure="reward_per_step", costs=True, period="a day", period_steps=96)
    assert verdict_sentence(verdict, terms) == (
        "Better than the log: it saves 1,152 a day, 768 to 1,536 (12.0 per step, in the long run)."
    )


def test_an_estimator_that_misses_the_logs_own_value_is_not_trusted():
    returns = np.array([9.0, 11])
    assert doubts.about_test_on_log(0.25, 0.1, returns) == []
    assert "own value of 10.0, the estimator is off by 2" in doubts.about_test_on_log(2, 0.1, returns)[0]


def test_it_is_undiscounted_covers_the_truth_and_is_the_same_everywhere(cli, monkeypatch):
    run, _ = tabular.run_of(tabular.GOOD), tabular.log(2000, 0, probabilities=False)
    assert run.summary()["verdict"] is None
    printed = cli("evaluate", run.path, "--dataset", "log", "--discount", 0.5, "--json").json
    monkeypatch.setattr(tabular, "DISCOUNT", 1)
    truth = tabular.true_value(tabular.GOOD) - tabular.true_value(tabular.LOGGER)
    verdict = printed["verdict"]
    assert verdict | {"gain": None} == {
        "decision": "better",
        "against": "log",
        "measure": "return",
        "gain": None,
        "reasons": [],
    }
    for each in (verdict["gain"], *printed["assessment"]["gains"].values()):
        assert each["low"] < truth < each["high"]
        assert each["value"] == pytest.approx(truth, rel=0.15)
    assert (
        verdict
        == orl.Run(run.path).summary()["verdict"]
        == json.loads((run.path / "report.json").read_text())["verdict"]
    )


def test_the_command_prints_it_last(cli):
    run, _ = tabular.run_of(tabular.GOOD), tabular.log(12, 0)
    last = cli("evaluate", run.path, "--dataset", "log", "--fqe-updates", 5).out.splitlines()[-1]
    assert last.startswith("Unclear whether it is better than the log: there are only 12 episodes")


def test_rollouts_that_outlast_the_logs_step_limit_do_not_compare():
    logged = dataset_of(*[episode(range(4), end="truncated")] * 3)
    for length, compares in ((3, True), (9, False)):
        evaluation = {"env": COUNTDOWN, "env_args": {"length": length}, "episodes": 5}
        verdict = orl.train(small_job(logged, evaluation=evaluation)).summary()["verdict"]
        assert (verdict["gain"] is not None) == compares
    assert "cut off at 3 steps, unlike the rollouts" in verdict["reasons"][0]


class TestRunningLogs:
    def test_a_saving_that_comes_from_running_down_a_store_is_none(self):
        run = reservoir.run_of(lambda level, price, rng: 3 + 0.3 * (37 - level))
        assessment = orl.estimate(run, reservoir.log(), discount=1)
        assert assessment.estimates["fqe"].gain.low > 0
        assert "not the long run" in assessment.estimates["fqe"].doubts[-1]
        verdict = assessment.verdict
        assert (verdict.decision, verdict.measure) == ("unclear", "reward_per_step")
        assert verdict.gain.low < 0 < verdict.gain.high < 0.1
        level = assessment.stretches[0][0]
        assert (level.name, np.mean(level.replayed[24:])) == ("level", pytest.approx(37, abs=0.5))

    @pytest.mark.slow
    def test_a_lasting_saving_is_found(self):
        def thrifty(level, price, rng):
            return 3 + 0.1 * (40 - level) + np.where(price > 1, -0.5, 0.5)

        run = reservoir.run_of(thrifty, peak=3)
        rules = (reservoir.played(orl.load_policy(run.path)), reservoir.usual)
        ours, theirs = (reservoir.frame(rule, days=60, seed=5, peak=3).reward.mean() for rule in rules)
        verdict = orl.estimate(run, reservoir.log(days=40, peak=3)).verdict
        assert verdict.decision == "better"
        assert verdict.gain.low < ours - theirs < verdict.gain.high
        assert re.match(
            r"Better than the log: it saves \S+ a day in each group", orl.Run(run.path).summary()["verdict_text"]
        )

    @pytest.mark.slow
    def test_a_policy_that_would_leave_the_log_is_doubted_for_that(self):
        assessment = orl.estimate(reservoir.run_of(lambda level, price, rng: 2.5 + 0 * level), reservoir.log())
        assert (assessment.verdict.decision, assessment.verdict.gain) == ("unclear", None)
        assert "in states that the log has not seen" in assessment.verdict.reasons[0]
        assert assessment.verdict.reasons[0] in assessment.estimates["fqe"].doubts


def doses(name, actions, rewards, **more):
    made = (
        episode([state, 0], [[dose]], [reward], **more)
        for state, (dose, reward) in enumerate(zip(np.float32(actions), rewards, strict=True))
    )
    return dataset_of(*made, spaces=orl.AgentSpaces(NUMBER, Box(-1, 1, (1,))), name=name)


def test_a_policy_that_sits_at_a_bound_is_told_so_first():
    run = orl.train(small_job(doses("shown", [1] * 20, [0] * 20), {"name": "bc", "learning_rate": 0.1}, 100))
    tried = np.linspace(-1, 1, 20)
    assessment = orl.estimate(run, doses("log", tried, tried), **QUICK)
    assert assessment.modules["default"].at_bound == 1
    assert "holds an action at its limit at every step" in orl.Run(run.path).summary()["verdict_text"]


def test_intervals_stay_within_what_the_rewards_allow():
    rows = np.arange(300)
    frame = pd.DataFrame(
        {"obs": rows / 7, "action": rows % 2, "reward": -1000.0 * (rows % 90 == 0), "action_prob": 0.5}
    )
    run = orl.train(small_job(orl.import_dataset(frame.assign(obs=-frame.obs - 1), name="other")))
    estimates = orl.estimate(run, orl.import_dataset(frame, name="log"), fqe_updates=100).estimates
    assert all(-1000 <= estimate.low <= estimate.high <= 0 for estimate in estimates.values())


def test_a_clipped_gaussian_gains_nothing_over_its_own_recording():
    rng = np.random.default_rng(0)
    shown = doses("shown", rng.normal(0.6, 0.5, 50).clip(-1, 1), [0] * 50)
    run = orl.train(
        small_job(shown, {"name": "bc", "learning_rate": 0.05}, 50, connectors=[orl.ChooseAction(sample=True)])
    )
    module, states = orl.load_policy(run.path).modules["default"], rng.uniform(0, 50, 1500).astype("f")
    decisions = module.decide([ActorInput("agent", [state], rng) for state in states], None)
    assert 0.05 < np.mean([decision.action[0] == 1 for decision in decisions]) < 0.5
    made = (
        episode([state, 0], [each.action], [each.action[0]], action_logps=[each.log_prob])
        for state, each in zip(states, decisions, strict=True)
    )
    found = orl.estimate(run, dataset_of(*made, spaces=shown.spaces["agent"], name="recorded"), **QUICK).estimates["is"]
    assert found.gain.low - 1e-4 <= 0 <= found.gain.high + 1e-4


class TestTime:
    def test_a_signal_stops_it_and_a_resume_finishes_it(self):
        job = small_job(tabular.log(100, 0), evaluation={"holdout": 0.5, "estimates": {"fqe_updates": 10**7}})
        signalled = []

        def interrupt(done, total):
            if done == total and not signalled:
                signalled.append(signal.raise_signal(signal.SIGINT))

        with pytest.raises(KeyboardInterrupt):
            orl.train(job, out="run", on_progress=interrupt)
        assert (orl.Run("run").record.status, orl.Run("run").record.updates, orl.Run("run").assessments()) == (
            "interrupted",
            5,
            [],
        )
        job = small_job(job.dataset, evaluation={"holdout": 0.5, "estimates": QUICK})
        assert orl.train(job, out="run", resume=True).summary()["verdict"]["decision"] == "unclear"

    def test_a_fit_that_time_cuts_short_is_doubted(self):
        assessment = orl.estimate(tabular.run_of(tabular.GOOD), tabular.log(100, 0), max_seconds=1e-3)
        assert "may not have settled" in " ".join(assessment.gains["fqe"].doubts)
        assert "There was time for only" in " ".join(assessment.gains["replay"].doubts)

    def test_all_of_it_takes_no_longer_than_training_and_30_seconds(self, monkeypatch):
        clock, budget, judged = [0.0], EvaluationBudget(None, 10_000), []
        monkeypatch.setattr(time, "monotonic", lambda: clock[0])
        for updates in range(1000, 10_001, 1000):
            budget.trained(updates, updates / 100)
            if updates == 10_000 or budget.allows(fit_models=True):
                with budget.watch(True, lambda stage, share: None) as watch:
                    assert watch.seconds() >= 25 or updates < 10_000
                    clock[0] += 25
                judged.append(updates)
        assert (clock[0] <= 130, judged[-1], len(judged) > 2) == (True, 10_000, True)

    def test_images_are_encoded_once_by_the_policy(self, monkeypatch):
        dataset = random_dataset(orl.AgentSpaces(Box(0, 255, (40, 40, 1), np.uint8), Discrete(2)), (5,) * 12)
        run, encoded = orl.train(small_job(dataset)), []
        forward = orl.load_policy(run.path).modules["default"].network.trunk.encoder.images["0"].forward.__func__
        monkeypatch.setattr(
            "offline_rl.models.encoders.ImageEncoder.forward",
            lambda self, images: encoded.append(len(images)) or forward(self, images),
        )
        assert np.isfinite(orl.estimate(run, dataset, fqe_updates=20).estimates["fqe"].value)
        assert sum(encoded) < 2 * 60
