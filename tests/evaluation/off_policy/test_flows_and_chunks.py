"""Judging policies that have no density, or that do not decide at every step."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.evaluation.off_policy.energy_score import energy_scores
from support.data import NUMBER, dataset_of, episode, random_dataset, small_job
from support.learning import put_out

SPACES = orl.AgentSpaces(NUMBER, Box(-1, 1, (1,)))


def random_log(reward, steps, count):
    """Uniform actions, in states that are noise."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (count, steps, 1)).astype("f")
    episodes = [
        episode(rng.normal(size=steps + 1), row, reward(row[:, 0]), "truncated", action_logps=np.log([0.5] * steps))
        for row in actions
    ]
    return dataset_of(*episodes, spaces=SPACES, name="log")


def policy_putting_out(outputs, algorithm, **settings):
    policy = orl.load_policy(orl.train(small_job(random_dataset(SPACES), algorithm, 1, **settings)).path)
    put_out(policy.modules["default"].network.head, outputs)
    return policy


def test_a_flow_is_judged_by_its_draws_and_not_by_importance_weights():
    """Its actions are 0 ± 0.4, which earn 0.16 where their mean would earn 0. The log earns 1/3."""
    policy = policy_putting_out([0.0], "flow_bc")
    policy.modules["default"].network.set_action_moments(torch.zeros(1), torch.full((1,), 0.4))
    assessment = orl.estimate(policy, random_log(np.square, 1, 400), fqe_updates=300, progress=False)
    fqe = assessment.estimates.pop("fqe")
    assert (fqe.value, fqe.policy) == (pytest.approx(0.16, abs=0.03), "stochastic")
    assert assessment.gains["replay"].value == pytest.approx(0.16 - 1 / 3, abs=0.05)
    for estimate in (*assessment.estimates.values(), assessment.gains["dr"]):
        assert "a flow policy has no density" in estimate.unavailable


def test_chunks_are_judged_by_the_replay_with_all_their_actions():
    """Its first action is better than the log's, but the whole chunk loses 0.6."""
    policy = policy_putting_out([0.2, -0.8], "bc", action_chunk={"length": 2})
    log = random_log(lambda actions: actions, 4, 200)
    comparison = orl.compare(policy, lambda observation: np.full(1, 0.2), log, fqe_updates=2, progress=False)
    assert (comparison.verdict.decision, comparison.verdict.gain.value) == ("worse", pytest.approx(-2, abs=0.3))
    assessment = comparison.new
    assert (assessment.verdict.decision, assessment.verdict.gain.value) == ("worse", pytest.approx(-1.2, abs=0.25))
    for estimate in (assessment.estimates["fqe"], assessment.gains["fqe"]):
        assert "plays 2 actions at a time" in estimate.unavailable
    assert "no density for a single step" in assessment.estimates["is"].unavailable


@pytest.mark.parametrize(("rank_by", "reason"), [("fqe", "plays 2 actions at a time"), ("wis", "has no density")])
def test_a_job_cannot_be_ranked_by_an_estimator_that_cannot_judge_it(rank_by, reason):
    evaluation = {"holdout": 0.5, "rank_by": rank_by}
    with pytest.raises(orl.InputError, match=reason):
        orl.train(small_job(random_log(np.square, 2, 20), "flow_bc", action_chunk={"length": 2}, evaluation=evaluation))


def test_without_rewards_a_flow_is_ranked_by_a_loss_that_is_not_compared_with_a_likelihood():
    demonstrations = [
        orl.Episode(observations=np.full((2, 1), row, "f"), actions=np.zeros((2, 1), "f")) for row in range(20)
    ]
    dataset = dataset_of(*demonstrations, spaces=SPACES)
    flow, plain = (orl.train(small_job(dataset, name, evaluation={"holdout": 0.5})) for name in ("flow_bc", "bc"))
    assert flow.record.best.value == flow.assessment.modules["default"].loss < 0.02
    assert flow.assessment.conditions != plain.assessment.conditions


def test_the_energy_score():
    draws, logged = torch.tensor([[[0.0, 0.0], [6.0, 8.0]]]), torch.tensor([[-3.0, -4.0]])
    assert energy_scores(draws, logged).item() == (5 + 15) / 2 - 10 / 2
    assert energy_scores(draws[:, :1], logged).item() == 5
