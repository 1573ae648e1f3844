"""IQL, TD3+BC and ReBRAC on values worked out on paper."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.algorithms.common import smooth_target_actions
from offline_rl.algorithms.iql import dropout_mask, expectile_loss
from support.data import NUMBER, dataset_of, episode, in_order, small_job
from support.learning import learner_for, put_out, update

SPACES = orl.AgentSpaces(NUMBER, Box(0, 4, (1,)))


@pytest.fixture
def dataset():
    """The networks see the actions 0.5, -0.5 and 1. With the unit set to 2, each reward is 1."""
    return dataset_of(episode([0, 1, 2, 3], [[3.0], [1.0], [4.0]], [2, 2, 2]), spaces=SPACES)


def set_q_values(critics, *values):
    for head, value in zip(critics.heads, values, strict=True):
        put_out(head, [value])


def test_the_expectile_loss_weights_errors_by_their_sign():
    assert expectile_loss(torch.tensor([1.0, -1.0]), 0.7).tolist() == pytest.approx([0.7, 0.3])


def test_the_targets_noise_is_clipped_and_so_is_the_action():
    smoothed = smooth_target_actions(torch.tensor([0.0, 0.0, 0.9]), torch.tensor([1.0, -9.0, 1.0]), std=0.2, clip=0.5)
    assert smoothed.tolist() == pytest.approx([0.2, -0.5, 1])


def test_the_dropout_mask_zeroes_its_fraction_and_has_mean_one():
    assert dropout_mask(torch.tensor([-1, -0.5, 0, 0.5]), 0.25).tolist() == pytest.approx([0, 4 / 3, 4 / 3, 4 / 3])


def test_iqls_dropout_changes_the_policys_loss_alone(dataset):
    plain, with_dropout = (update(*learner_for(dataset, orl.IQL(dropout=dropout))) for dropout in (0, 0.5))
    assert [name for name in plain if plain[name] != with_dropout[name]] == ["loss/policy"]


def test_iql_fits_v_to_the_lower_target_and_q_to_the_next_v(dataset):
    learner, batch = learner_for(dataset, orl.IQL(expectile=0.7, discount=0.5, beta=1))
    learner.objective.reward_scale.unit.fill_(2)
    set_q_values(learner.objective.critics, 0.0, 0.0)
    set_q_values(learner.objective.targets, 7.0, 5.0)
    put_out(learner.objective.value.head, [4.0])
    metrics = update(learner, batch)
    assert metrics["loss/td"] == pytest.approx((3**2 + 3**2 + 1**2) / 3)
    assert (metrics["loss/value"], metrics["weight"], metrics["q"]) == pytest.approx((0.7, torch.e, 10))


@pytest.mark.parametrize(
    ("algorithm", "targets", "actor", "cloning"),
    [
        (orl.TD3BC(discount=0.5, target_noise=0), [3, 3, 1], -2.5, 0.5),
        (orl.ReBRAC(discount=0.5, target_noise=0, actor_penalty=3, critic_penalty=8), [2, -1, 1], 1, 1.5),
    ],
    ids=["td3_bc", "rebrac"],
)
def test_the_td_actor_and_cloning_losses_of_a_policy_that_outputs_zero(dataset, algorithm, targets, actor, cloning):
    learner, batch = learner_for(dataset, algorithm)
    objective = learner.objective
    objective.reward_scale.unit.fill_(2)
    set_q_values(objective.critics, 10.0, -10.0)
    set_q_values(objective.targets, 4.0, 9.0)
    put_out(objective.policy.head, [0.0, 0.0])
    put_out(objective.target_policy.head, [0.0, 0.0])
    metrics = update(learner, batch)
    assert metrics["loss/td"] == pytest.approx(100 + sum(target**2 for target in targets) / 3)
    assert (metrics["loss/actor"], metrics["loss/cloning"]) == pytest.approx((actor, cloning))
    before = objective.policy.head.output.bias.clone()
    assert "loss/actor" not in update(learner, batch)
    assert torch.equal(before, objective.policy.head.output.bias)


def test_the_papers_iql_weights_by_the_unnormalised_advantage(dataset):
    learner, batch = learner_for(dataset, orl.IQL(beta=0.5, normalize_advantages=False))
    set_q_values(learner.objective.targets, 7.0, 7.0)
    put_out(learner.objective.value.head, [3.0])
    assert update(learner, batch)["weight"] == pytest.approx(torch.e**2)


def test_the_papers_td3_moves_its_targets_only_with_the_policy(dataset):
    learner, batch = learner_for(dataset, orl.TD3BC(target_every=2))
    moved = []
    for _ in range(4):
        before = torch.nn.utils.parameters_to_vector(learner.objective.targets.parameters())
        update(learner, batch)
        after = torch.nn.utils.parameters_to_vector(learner.objective.targets.parameters())
        moved.append(not torch.equal(before, after))
    assert moved == [True, False, True, False]


@pytest.mark.parametrize(("steps", "expected"), [(1, [-0.5, 1, None]), (2, [1, None, None])])
@pytest.mark.parametrize("sequences", [None, orl.Sequences(3, 1)])
def test_the_next_action_is_the_one_taken_at_the_next_observation(dataset, steps, expected, sequences):
    batch = in_order(orl.OfflineData(dataset, connectors=[orl.NStep(steps)], sequences=sequences, next_actions=True))
    next_actions = zip(batch["next_action"].flatten().tolist(), batch["has_next_action"], strict=True)
    assert [action if has_action else None for action, has_action in next_actions] == expected


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("algorithm", ["iql", "td3_bc", "rebrac"])
def test_the_policy_beats_the_mean_logged_action_for_a_delayed_reward_at_any_scale(algorithm, scale):
    logged = [episode([0, 1 + action, 0], [[action], [2.0]], [0, scale * action]) for action in (0.5, 1.5, 2.5, 3.5)]
    settings = {"name": algorithm, "target_rate": 0.1, "learning_rate": 0.005}
    run = orl.train(small_job(dataset_of(*logged * 8, spaces=SPACES), settings, 300, model={"hidden": [32, 32]}))
    assert orl.load_policy(run.path).act([0])[0] > 3


def test_iql_stitches_together_actions_from_different_episodes():
    paths = [([0, 1, 4], [0, 0], [0, 0]), ([0, 2, 4], [1, 0], [0, 1]), ([3, 1, 4], [0, 1], [0, 5])]
    logged = [replace(episode(*path), observations=np.array(path[0])) for path in paths]
    dataset = dataset_of(*logged * 8, spaces=orl.AgentSpaces(Discrete(5), Discrete(2)))
    algorithm = orl.IQL(target_rate=0.1, learning_rate=0.01, actor_learning_rate=0.01)
    policy = orl.load_policy(orl.train(small_job(dataset, algorithm, 400, model={"hidden": [32, 32]})).path)
    assert [policy.act(state)[0] for state in (0, 1)] == [0, 1]
