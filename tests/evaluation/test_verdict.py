"""The verdict, on logs whose true gain is known."""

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
from offline_rl.policy.actor_protocol import ActorInput
from offline_rl.training.evaluation_budget import EvaluationBudget
from support import reservoir, tabular
from support.data import NUMBER, dataset_of, episode, random_dataset, small_job
from support.environments import COUNTDOWN

QUICK = {"fqe_updates": 5}


def gain(value, margin, *gain_doubts):
    errors = SplitErrors(sampling=[0] * 4)
    return Gain(value=value, low=value - margin, high=value + margin, on_log=0, errors=errors, doubts=list(gain_doubts))


def verdict_of(dr=None, fqe=None, replay=None, one_step=False):
    gains = {"dr": dr, "fqe": fqe, "replay": replay}
    return verdict_from(
        {name: estimate or Unavailable(unavailable="No.") for name, estimate in gains.items()}, "return", 100, one_step
    )


def test_estimates_that_disagree_leave_it_unclear_though_both_find_a_gain():
    verdict = verdict_of(fqe=gain(10, 1), replay=gain(3, 1))
    assert (verdict.decision, verdict.gain) == ("unclear", None)
    assert "disagree: fitted Q evaluation finds a gain of 9 to 11.0" in verdict.reasons[0]


def test_a_doubted_estimate_is_ignored_and_the_interval_reaches_the_other_models_value():
    verdict = verdict_of(gain(-50, 1, "Too few."), gain(5, 1), gain(2, 4))
    assert (verdict.decision, verdict.gain) == ("better", Interval(value=5, low=2, high=6))
    assert verdict_of(fqe=gain(5, 1, "Too few.")).reasons[0] == "Too few."


def test_an_unclear_verdict_says_how_many_more_episodes_would_settle_it():
    assert "about 720 more episodes" in verdict_of(gain(1, 2), one_step=True).reasons[0]


def test_a_running_logs_gain_is_reported_per_period():
    verdict = verdict_of(replay=gain(12, 4)).model_copy(update={"measure": "reward_per_step"})
    terms = VerdictTerms(measure="reward_per_step", costs=True, period="a day", period_steps=96)
    assert verdict_sentence(verdict, terms) == (
        "Better than the log: it saves 1,152 a day, 768 to 1,536 (12.0 per step, in the long run)."
    )


def test_an_estimator_that_misses_the_logs_own_value_is_not_trusted():
    returns = np.array([9.0, 11])
    assert doubts.check_behaviour_value(0.25, 0.1, returns) == []
    assert "own value of 10.0, the estimator is off by 2" in doubts.check_behaviour_value(2, 0.1, returns)[0]


def test_the_gain_is_undiscounted_covers_the_truth_and_is_the_same_everywhere(cli, monkeypatch):
    run = tabular.run_of(tabular.GOOD)
    tabular.log(2000, 0, probabilities=False)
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
    for interval in (verdict["gain"], *printed["assessment"]["gains"].values()):
        assert interval["low"] < truth < interval["high"]
        assert interval["value"] == pytest.approx(truth, rel=0.15)
    assert (
        verdict
        == orl.Run(run.path).summary()["verdict"]
        == json.loads((run.path / "report.json").read_text())["verdict"]
    )


def test_the_command_prints_the_verdict_last(cli):
    run = tabular.run_of(tabular.GOOD)
    tabular.log(12, 0)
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
    def test_a_saving_that_comes_from_emptying_a_reservoir_does_not_count(self):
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
        policy_reward, logged_reward = (reservoir.frame(rule, days=60, seed=5, peak=3).reward.mean() for rule in rules)
        verdict = orl.estimate(run, reservoir.log(days=40, peak=3)).verdict
        assert verdict.decision == "better"
        assert verdict.gain.low < policy_reward - logged_reward < verdict.gain.high
        assert re.match(
            r"Better than the log: it saves \S+ a day in each group", orl.Run(run.path).summary()["verdict_text"]
        )

    @pytest.mark.slow
    def test_a_policy_that_would_leave_the_logs_support_is_doubted_for_that(self):
        assessment = orl.estimate(reservoir.run_of(lambda level, price, rng: 2.5 + 0 * level), reservoir.log())
        assert (assessment.verdict.decision, assessment.verdict.gain) == ("unclear", None)
        assert "in states that the log has not seen" in assessment.verdict.reasons[0]
        assert assessment.verdict.reasons[0] in assessment.estimates["fqe"].doubts


def doses(name, actions, rewards, **options):
    episodes = (
        episode([state, 0], [[dose]], [reward], **options)
        for state, (dose, reward) in enumerate(zip(np.float32(actions), rewards, strict=True))
    )
    return dataset_of(*episodes, spaces=orl.AgentSpaces(NUMBER, Box(-1, 1, (1,))), name=name)


def test_a_policy_that_stays_at_an_action_bound_gets_that_as_the_first_reason():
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
    training_data = doses("shown", rng.normal(0.6, 0.5, 50).clip(-1, 1), [0] * 50)
    run = orl.train(
        small_job(training_data, {"name": "bc", "learning_rate": 0.05}, 50, connectors=[orl.ChooseAction(sample=True)])
    )
    module = orl.load_policy(run.path).modules["default"]
    states = rng.uniform(0, 50, 1500).astype("f")
    decisions = module.decide([ActorInput("agent", [state], rng) for state in states], None)
    assert 0.05 < np.mean([decision.action[0] == 1 for decision in decisions]) < 0.5
    episodes = (
        episode([state, 0], [decision.action], [decision.action[0]], action_logps=[decision.log_prob])
        for state, decision in zip(states, decisions, strict=True)
    )
    recorded = dataset_of(*episodes, spaces=training_data.spaces["agent"], name="recorded")
    estimate = orl.estimate(run, recorded, **QUICK).estimates["is"]
    assert estimate.gain.low - 1e-4 <= 0 <= estimate.gain.high + 1e-4


class TestTime:
    def test_a_signal_stops_the_evaluation_and_a_resume_finishes_it(self):
        job = small_job(tabular.log(100, 0), evaluation={"holdout": 0.5, "estimates": {"fqe_updates": 10**7}})
        signalled = False

        def interrupt(done, total):
            nonlocal signalled
            if done == total and not signalled:
                signal.raise_signal(signal.SIGINT)
                signalled = True

        with pytest.raises(KeyboardInterrupt):
            orl.train(job, out="run", on_progress=interrupt)
        run = orl.Run("run")
        assert (run.record.status, run.record.updates, run.assessments()) == ("interrupted", 5, [])
        job = small_job(job.dataset, evaluation={"holdout": 0.5, "estimates": QUICK})
        assert orl.train(job, out="run", resume=True).summary()["verdict"]["decision"] == "unclear"

    def test_a_fit_that_time_cuts_short_is_doubted(self):
        assessment = orl.estimate(tabular.run_of(tabular.GOOD), tabular.log(100, 0), max_seconds=1e-3)
        assert "may not have settled" in " ".join(assessment.gains["fqe"].doubts)
        assert "There was time for only" in " ".join(assessment.gains["replay"].doubts)

    def test_all_evaluation_takes_no_longer_than_training_and_30_seconds(self, monkeypatch):
        clock = [0.0]
        budget = EvaluationBudget(None, 10_000)
        evaluated_at = []
        monkeypatch.setattr(time, "monotonic", lambda: clock[0])
        for updates in range(1000, 10_001, 1000):
            budget.record_progress(updates, updates / 100)
            if updates == 10_000 or budget.allows(fit_models=True):
                with budget.charging(True, lambda stage, share: None) as monitor:
                    assert monitor.seconds_left() >= 25 or updates < 10_000
                    clock[0] += 25
                evaluated_at.append(updates)
        assert (clock[0] <= 130, evaluated_at[-1], len(evaluated_at) > 2) == (True, 10_000, True)

    def test_images_are_encoded_once_by_the_policy(self, monkeypatch):
        dataset = random_dataset(orl.AgentSpaces(Box(0, 255, (40, 40, 1), np.uint8), Discrete(2)), (5,) * 12)
        run = orl.train(small_job(dataset))
        encoded = []
        forward = orl.load_policy(run.path).modules["default"].network.trunk.encoder.images["0"].forward.__func__

        def counting_forward(self, images):
            encoded.append(len(images))
            return forward(self, images)

        monkeypatch.setattr("offline_rl.models.encoders.ImageEncoder.forward", counting_forward)
        assert np.isfinite(orl.estimate(run, dataset, fqe_updates=20).estimates["fqe"].value)
        assert sum(encoded) < 2 * 60
