"""A warm start begins by acting as its source did, wherever its networks can."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import offline_rl as orl
from support.data import NUMBER, dataset_of, episode, small_job


def frozen(algorithm):
    """Its settings with which the policy all but keeps its weights."""
    actor = {"actor_learning_rate": 1e-30} if algorithm in ("iql", "td3_bc") else {}
    return {"name": algorithm, "learning_rate": 1e-30, **actor}


def actions_of(run, observations):
    return orl.load_policy(run.path).act_batch(observations, rng=np.random.default_rng(0))[0]


def ramp(low, high):
    """A log whose action rises with the observation, from one bound to the other."""
    logged = episode(range(33), np.linspace(low, high, 32, dtype="f")[:, None])
    return dataset_of(logged, spaces=orl.AgentSpaces(NUMBER, Box(low, high, (1,))))


@pytest.mark.parametrize(("low", "high"), [(10, 60), (70, 150)])
@pytest.mark.parametrize(("algorithm", "tolerance"), [("bc", 1e-4), ("fql", 1e-4), ("td3_bc", 0.07)])
def test_actions_keep_their_values_within_narrower_or_shifted_bounds(algorithm, tolerance, low, high):
    settings = {"name": algorithm, "learning_rate": 0.02}
    if algorithm == "td3_bc":
        settings |= {"actor_learning_rate": 0.02, "alpha": 0.01}
    first = orl.train(small_job(ramp(0, 100), settings, 40))
    with pytest.warns(orl.OfflineRLWarning, match="do not cover"):
        later = orl.train(small_job(ramp(low, high), frozen(algorithm), 1, init=first))
    observations = np.arange(32.0)[:, None]
    expected = actions_of(first, observations).clip(low, high)
    assert np.ptp(expected) > 10
    # An action that was clipped at the old bound may now go past it.
    np.testing.assert_allclose(actions_of(later, observations).clip(0, 100), expected, atol=tolerance * (high - low))


@pytest.mark.parametrize(("source", "algorithm"), [("fql", "flow_bc"), ("flow_bc", "fql")])
def test_a_head_is_not_copied_between_a_one_step_policy_and_a_flow_of_several_steps(source, algorithm):
    first = orl.train(small_job(ramp(0, 100), source))
    with pytest.warns(orl.OfflineRLWarning, match="only one of the two acts in a single step"):
        later = orl.train(small_job(ramp(0, 100), frozen(algorithm), 1, init=first))
    before, after = (orl.load_policy(run.path).modules["default"].network for run in (first, later))
    assert not after.head.output.weight.equal(before.head.output.weight)
    assert after.action_std.equal(before.action_std)
