"""Estimates against values that are known exactly."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.settings import EstimateSettings
from support import tabular
from support.data import NUMBER, dataset_of, episode, small_job
from support.tabular import DISCOUNT, GOOD, LOGGER, true_value


def assess(run, dataset, discount=DISCOUNT, **settings):
    policy = orl.load_policy(run.path)
    holdout_set = HoldoutSet(dataset, np.ones(len(dataset.index), bool))
    return OffPolicyEvaluator(policy, holdout_set, EstimateSettings(**settings), discount, 10**9).assess(policy)


@pytest.fixture
def good():
    run = tabular.run_of(GOOD)
    assert [orl.load_policy(run.path).act(state)[0] for state in range(3)] == [1, 0, 1]
    return run


@pytest.mark.usefixtures("without_replay")
@pytest.mark.slow
@pytest.mark.parametrize("behaviour", ["logged", "fitted"])
def test_every_estimator_converges_on_the_true_value(good, behaviour):
    truth = true_value(GOOD)
    assert truth > 1.5 * true_value(LOGGER)
    logs = (tabular.log(count, 0, probabilities=behaviour == "logged") for count in (200, 20_000))
    few, many = (assess(good, log, behaviour=behaviour) for log in logs)
    assert (many.behaviour, many.logged.value) == (behaviour, pytest.approx(true_value(LOGGER), rel=0.02))
    for name, estimate in many.estimates.items():
        assert estimate.value == pytest.approx(truth, rel=0.05), name
        assert estimate.high - estimate.low < (few.estimates[name].high - few.estimates[name].low) / 2, name
        assert (estimate.doubts, estimate.policy, estimate.gain.low > 0) == ([], "greedy", True)


@pytest.mark.usefixtures("without_replay")
@pytest.mark.slow
def test_the_intervals_cover_the_true_value_in_ninety_of_a_hundred_trials(good, monkeypatch):
    # These four intervals do not use the behaviour model, whose fit would take most of the time.
    monkeypatch.setattr("offline_rl.evaluation.off_policy.shared_models.SharedModels.behaviour", lambda *_: None)
    monkeypatch.setattr("offline_rl.evaluation.off_policy.policy_on_log.PolicyOnLog.support_doubts", [])
    truth = true_value(GOOD)
    covered = dict.fromkeys(["is", "pdis", "wis", "dr"], 0)
    for seed in range(100):
        # The doubly robust interval must hold however poor Q is.
        estimates = assess(good, tabular.log(500, seed), fqe_updates=10).estimates
        for name in covered:
            covered[name] += estimates[name].low <= truth <= estimates[name].high
    assert min(covered.values()) >= 90, covered


@pytest.mark.usefixtures("without_replay")
@pytest.mark.slow
def test_a_policy_that_is_deployed_as_stochastic_is_evaluated_as_stochastic():
    run = tabular.run_of(0.6 * GOOD + 0.2, connectors=[orl.ChooseAction(sample=True)])
    policy = orl.load_policy(run.path)
    rng = np.random.default_rng(0)
    action_one_rates = np.array([policy.act_batch([state] * 4000, rng=rng)[0].mean() for state in range(4)])
    truth = true_value(np.stack([1 - action_one_rates, action_one_rates], axis=1))
    assert truth < 0.85 * true_value(GOOD)
    for name, estimate in assess(run, tabular.log(8000, 0)).estimates.items():
        assert (estimate.value, estimate.policy) == (pytest.approx(truth, rel=0.05), "stochastic"), name


@pytest.mark.usefixtures("without_replay")
@pytest.mark.slow
def test_continuous_actions_are_weighted_as_sampled_and_fitted_as_deployed():
    """Two steps that each pay 4 minus the squared distance from 12, with actions logged evenly from 8 to 16."""
    spaces = orl.AgentSpaces(NUMBER, Box(8, 16, (1,)))
    rng = np.random.default_rng(0)

    def log(actions, name):
        logps = np.full(2, -np.log(8))
        episodes = (
            episode([0, 1, 2], episode_actions, 4 - (episode_actions[:, 0] - 12) ** 2, action_logps=logps)
            for episode_actions in actions.astype("f")
        )
        return dataset_of(*episodes, spaces=spaces, name=name)

    training_data = log(rng.normal(12.5, 0.8, (500, 2, 1)), "shown")
    run = orl.train(small_job(training_data, {"name": "bc", "learning_rate": 0.05}, 200, {"batch_size": 128}))
    policy = orl.load_policy(run.path)
    truth = {}
    for kind, sample in (("greedy", False), ("stochastic", True)):
        actions = policy.act_batch(np.tile([[0.0], [1.0]], (4000, 1)), sample=sample, rng=rng)[0]
        truth[kind] = 2 * (4 - (actions - 12) ** 2).mean()
    assert truth["greedy"] > truth["stochastic"] + 1
    estimates = assess(run, log(rng.uniform(8, 16, (10_000, 2, 1)), "log"), discount=1).estimates
    for name, estimate in estimates.items():
        assert estimate.policy == ("greedy" if name == "fqe" else "stochastic")
        assert estimate.value == pytest.approx(truth[estimate.policy], abs=0.4), name


def test_a_log_that_never_does_what_the_policy_does_is_not_trusted(good):
    assessment = assess(good, tabular.log(300, 0, np.eye(2)[[0, 0, 1, 0]]), fqe_updates=200)
    assert 0.2 < assessment.modules["default"].agreement < 0.6
    assert "what the log hardly ever did there" in assessment.estimates["fqe"].doubts[0]
    assert all("the log lacks what the policy does" in assessment.estimates[name].doubts[-1] for name in ("is", "dr"))
