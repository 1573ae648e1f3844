"""`algorithm: auto` between the plain clone and a flow."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.evaluation.statistics import around
from offline_rl.training.auto.clone_choice import choose_by_improvement
from offline_rl.training.auto.plan import make_plan
from support.data import NUMBER, dataset_of, random_dataset

SPACES = orl.AgentSpaces(NUMBER, Box(-2, 2, (1,)))


class Fork(gym.Env):
    """Going either way pays, and going straight on does not."""

    observation_space, action_space = SPACES.observation, SPACES.action

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), float(abs(action[0]) > 0.5), True, False, {}


def demonstrations(branches, count=120):
    """Noisy actions around 0. If it `branches`, the first of each episode's four goes to -1 or 1."""
    rng = np.random.default_rng(0)
    actions = rng.normal(0, 0.15, (count, 4, 1)).astype("f")
    actions[:, 0] += branches * rng.choice([-1, 1], (count, 1))
    states = np.arange(4, dtype="f")[:, None]
    return dataset_of(*(orl.Episode(observations=states, actions=row) for row in actions), spaces=SPACES)


def selection_on(dataset, updates=400, **settings):
    job = orl.Job(
        dataset=dataset, model={"hidden": [64, 64]}, training={"updates": updates, "batch_size": 64}, **settings
    )
    return orl.train(job, progress=False).record.selection


@pytest.mark.parametrize(("branches", "winner"), [(True, "flow_bc"), (False, "clone")])
def test_held_out_actions_choose_a_flow_where_demonstrations_branch_and_not_where_they_are_noisy(branches, winner):
    selection = selection_on(demonstrations(branches))
    assert (selection.winner, selection.measure) == (winner, "energy score")
    assert [score.name for score in selection.field] == ["clone", "flow_bc"]


@pytest.mark.parametrize(
    ("value", "margin", "winner", "reason"),
    [
        (0.05, 0.01, "flow_bc", "5.0% better"),
        (0.02, 0.05, "flow_bc", "may be chance"),
        (0.004, 0.001, "clone", "as well as"),
        (-0.02, 0.05, "clone", "as well as"),
    ],
)
def test_a_flow_must_be_ahead_by_what_may_be_a_useful_amount(value, margin, winner, reason):
    chosen, why = choose_by_improvement(around(value, margin))
    assert (chosen.name, reason in why) == (winner, True)


def test_with_an_environment_rollouts_choose():
    selection = selection_on(demonstrations(True), 200, evaluation={"env": f"{__name__}:Fork"})
    assert (selection.winner, selection.measure) == ("flow_bc", "return")


def test_too_few_demonstrations_get_the_plain_clone_and_the_reason():
    selection = selection_on(demonstrations(True, count=6), 5)
    assert (selection.winner, selection.field) == ("clone", [])
    assert "episodes are needed to tell whether flow_bc would do better" in selection.reason


@pytest.mark.parametrize(
    ("settings", "families"),
    [
        ({}, {"iql", "cql", "marwil", "constant"}),
        ({"action_chunk": {"length": 2}}, {"fql", "flow_bc"}),
        ({"algorithm": {"name": "auto", "among": ["iql", "fql"]}}, {"iql", "fql"}),
    ],
)
def test_with_rewards_flows_are_tried_only_for_chunks_or_when_named(settings, families):
    dataset = random_dataset(SPACES)
    plan = make_plan(orl.Job(dataset=dataset, **settings), dataset, has_rollouts=True)
    assert ({candidate.family for candidate in plan.field}, plan.tries_flow) == (families, "flow_bc" in families)
