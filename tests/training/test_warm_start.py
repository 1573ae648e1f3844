"""A warm start begins by acting as its source did, wherever its networks can."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl as orl
from offline_rl.learning.hardware import Hardware
from offline_rl.training.setup import TrainingSetup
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


def valve_log(opening_varies):
    """The action is the opening, which comes after an id and before a level in the network's input."""
    rng = np.random.default_rng(0)
    spaces = orl.AgentSpaces(Dict(a_id=Discrete(200), opening=NUMBER, water=NUMBER), Box(-1, 1, (1,)))
    episodes = []
    for _ in range(10):
        opening = rng.uniform(-1, 1, (10, 1)).astype("f") * opening_varies
        observations = {"a_id": np.zeros(10, int), "opening": 500 + 100 * opening, "water": rng.normal(size=(10, 1))}
        episodes.append(orl.Episode(observations=observations, actions=opening, rewards=np.ones(10)))
    return dataset_of(*episodes, spaces=spaces)


def test_a_column_that_was_constant_is_learned_once_it_varies():
    first = orl.train(small_job(valve_log(False)))
    later = orl.train(small_job(valve_log(True), {"name": "bc", "learning_rate": 0.02}, 100, init=first))
    rows = [{"a_id": 0, "opening": [opening], "water": [0]} for opening in (420, 580)]
    assert actions_of(later, rows).ravel() == pytest.approx([-0.8, 0.8], abs=0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"connectors": ["frame_stacking", "previous_actions_rewards"]},
        {"model": {"hidden": [8], "memory": {"type": "lstm", "size": 4}}},
    ],
)
def test_a_column_that_was_constant_changes_nothing_before_the_first_update(settings, monkeypatch):
    first, dataset = orl.train(small_job(valve_log(False), "iql", **settings)), valve_log(True)

    def computed():
        job = small_job(dataset, "iql", init=first, **settings)
        setup = TrainingSetup(job, dataset, (), Hardware(job.resources, False, torch.device("cpu")))
        batch = next(setup.fit(None, None)["default"].in_order())
        objective = setup.trainable_modules["default"].objective
        values = [critics(batch["obs"], batch["action"]) for critics in (objective.critics, objective.targets)]
        return torch.cat([*values, objective.policy(batch["obs"]).greedy().T])[:, batch["mask"]]

    refitted = computed()
    monkeypatch.setattr("offline_rl.training.warm_start.WarmStart.refit_constant_columns", lambda *_: None)
    torch.testing.assert_close(refitted, computed())
