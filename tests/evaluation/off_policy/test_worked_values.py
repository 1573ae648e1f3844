"""Estimators against small cases that can be worked out on paper."""

import numpy as np
import pytest

import offline_rl as orl
from offline_rl.evaluation.off_policy import importance_sampling
from support.data import dataset_of, episode, small_job


def test_two_one_step_episodes():
    episodes = importance_sampling.EpisodeSteps(np.array([1, 1]), np.array([1.0, 0]), 0.99)
    weights = episodes.weights(np.log([0.8, 0.6]) - np.log([0.5, 0.5]))
    values = importance_sampling.ordinary(episodes, weights)
    assert importance_sampling.with_intervals(values, episodes.returns)[0].value == pytest.approx(0.8)
    assert importance_sampling.with_intervals(values, episodes.returns, weights)[0].value == pytest.approx(
        0.5714, abs=1e-4
    )
    assert importance_sampling.effective_sample_size(weights) == pytest.approx(1.96)


def test_weights_stay_within_their_episode_and_stay_zero():
    episodes = importance_sampling.EpisodeSteps(np.array([3, 2]), np.array([1.0, 2, 4, 8, 16]), 0.5)
    weights = episodes.weights(np.array([np.log(2), -np.inf, np.log(5), np.log(3), np.log(0.5)]))
    assert weights.tolist() == pytest.approx([2, 0, 0, 3, 1.5])
    assert importance_sampling.ordinary(episodes, weights).tolist() == pytest.approx([0, 1.5 * 16])
    assert importance_sampling.per_decision(episodes, weights).tolist() == pytest.approx([2, 24 + 12])
    doubly_robust = importance_sampling.doubly_robust(episodes, weights, q_values=np.ones(5), values=np.full(5, 10))
    assert doubly_robust.tolist() == pytest.approx([10 + 0.5 * 20, 10 + 21 + 0.5 * (30 + 22.5)])


def test_weights_that_would_overflow_stay_finite():
    episodes = importance_sampling.EpisodeSteps(np.array([2000, 2000]), np.ones(4000), 1)
    weights = episodes.weights(np.repeat([1.0, 0], 2000))
    assert importance_sampling.with_intervals(
        importance_sampling.ordinary(episodes, weights), episodes.returns, weights[episodes.last_rows]
    )[0].value == pytest.approx(2000)
    assert importance_sampling.effective_sample_size(weights[episodes.last_rows]) == pytest.approx(1)


def test_many_episodes_are_resampled_in_groups_to_the_same_interval():
    values = np.random.default_rng(0).normal(size=40_000)
    interval = importance_sampling.with_intervals(values, values)[0]
    assert interval.high - interval.low == pytest.approx(2 * 1.96 / 200, rel=0.1)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_two_step_chain_is_worth_one_and_a_half(end):
    dataset = dataset_of(*[episode([0, 1, 2], end=end)] * 4)
    run = orl.train(small_job(dataset, {"name": "bc", "learning_rate": 0.1}, 20))
    assessment = orl.estimate(run, dataset, discount=0.5, fqe_updates=200)
    assert (assessment.estimates["fqe"].value, assessment.logged.value) == pytest.approx((1.5, 1.5), abs=0.02)
