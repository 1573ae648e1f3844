"""IQL, TD3+BC and ReBRAC on values worked out on paper."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.algorithms.common import smoothed
from offline_rl.algorithms.iql import dropout_factors, expectile_loss
from support.data import NUMBER, dataset_of, episode, in_order, small_job
from support.learning import learner_for, put_out, update

SPACES = orl.AgentSpaces(NUMBER, Box(0, 4, (1,)))


@pytest.fixture
def dataset():
    """The networks see the actions 0.5, -0.5 and 1, and rewards of 1 in a unit of 2."""
    return dataset_of(episode([0, 1, 2, 3], [[3.0], [1.0], [4.0]], [2, 2, 2]), spaces=SPACES)


def fix(critics, *values):
    for head, value in zip(critics.heads, values, strict=True):
        put_out(head, [value])


def test_the_expectile_weighs_errors_by_their_side():
    assert expectile_loss(torch.tensor([1.0, -1.0]), 0.7).tolist() == pytest.approx([0.7, 0.3])


def test_the_targets_noise_is_clipped_and_so_is_the_action():
    moved = smoothed(torch.tensor([0.0, 0.0, 0.9]), torch.tensor([1.0, -9.0, 1.0]), deviation=0.2, most=0.5)
    assert moved.tolist() == pytest.approx([0.2, -0.5, 1])


def test_dropout_zeroes_its_share_and_keeps_the_mean():
    assert dropout_factors(torch.tensor([-1, -0.5, 0, 0.5]), 0.25).tolist() == pytest.approx([0, 4 / 3, 4 / 3, 4 / 3])


def test_iqls_dropout_changes_the_policys_loss_alone(dataset):
    plain, thinned = (update(*learner_for(dataset, orl.IQL(dropout=share))) for share in (0, 0.5))
    assert [name for name in plain if plain[name] != thinned[name]] == ["loss/policy"]


def test_iql_fits_v_to_the_lower_target_and_q_to_the_next_v(dataset):
    learner, batch = learner_for(dataset, orl.IQL(expectile=0.7, discount=0.5, beta=1))
    learner.objective.reward_scale.unit.fill_(2)
    fix(learner.objective.critics, 0.0, 0.0), fix(learner.objective.targets, 7.0, 5.0)
    put_out(learner.objective.value.head, [4.0])
    found = update(learner, batch)
    assert found["loss/td"] == pytest.approx((3**2 + 3**2 + 1**2) / 3)
    assert (found["loss/value"], found["weight"], found["q"]) == pytest.approx((0.7, torch.e, 10))


@pytest.mark.parametrize(
    ("algorithm", "targets", "actor", "cloning"),
    [
        (orl.TD3BC(discount=0.5, target_noise=0), [3, 3, 1], -2.5, 0.5),
        (orl.ReBRAC(discount=0.5, target_noise=0, actor_penalty=3, critic_penalty=8), [2, -1, 1], 1, 1.5),
    ],
    ids=["td3_bc", "rebrac"],
)
def test_a_policy_that_does_0_is_held_to_the_data(dataset, algorithm, targets, actor, cloning):
    learner, batch = learner_for(dataset, algorithm)
    objective = learner.objective
    objective.reward_scale.unit.fill_(2)
    fix(objective.critics, 10.0, -10.0), fix(objective.targets, 4.0, 9.0)
    put_out(objective.policy.head, [0.0, 0.0]), put_out(objective.target_policy.head, [0.0, 0.0])
    found = update(learner, batch)
    assert found["loss/td"] == pytest.approx(100 + sum(own**2 for own in targets) / 3)
    assert (found["loss/actor"], found["loss/cloning"]) == pytest.approx((actor, cloning))
    before = objective.policy.head.output.bias.clone()
    assert "loss/actor" not in update(learner, batch)
    assert torch.equal(before, objective.policy.head.output.bias)


def test_the_papers_iql_weighs_by_the_advantage_as_it_is(dataset):
    learner, batch = learner_for(dataset, orl.IQL(beta=0.5, normalize_advantages=False))
    fix(learner.objective.targets, 7.0, 7.0), put_out(learner.objective.value.head, [3.0])
    assert update(learner, batch)["weight"] == pytest.approx(torch.e**2)


def test_the_papers_td3_moves_its_targets_only_with_the_policy(dataset):
    learner, batch = learner_for(dataset, orl.TD3BC(target_every=2))
    moved = []
    for _ in range(4):
        before = torch.nn.utils.parameters_to_vector(learner.objective.targets.parameters())
        update(learner, batch)
        moved.append(
            not torch.equal(before, torch.nn.utils.parameters_to_vector(learner.objective.targets.parameters()))
        )
    assert moved == [True, False, True, False]


@pytest.mark.parametrize(("steps", "expected"), [(1, [-0.5, 1, None]), (2, [1, None, None])])
@pytest.mark.parametrize("sequences", [None, orl.Sequences(3, 1)])
def test_the_next_action_is_the_one_taken_at_the_next_observation(dataset, steps, expected, sequences):
    batch = in_order(orl.OfflineData(dataset, connectors=[orl.NStep(steps)], sequences=sequences, next_actions=True))
    found = zip(batch["next_action"].flatten().tolist(), batch["has_next_action"], strict=True)
    assert [action if known else None for action, known in found] == expected


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("algorithm", ["iql", "td3_bc", "rebrac"])
def test_they_leave_the_logged_mean_for_a_later_reward_at_any_scale(algorithm, scale):
    logged = [episode([0, 1 + action, 0], [[action], [2.0]], [0, scale * action]) for action in (0.5, 1.5, 2.5, 3.5)]
    settings = {"name": algorithm, "target_rate": 0.1, "learning_rate": 0.005}
    run = orl.train(small_job(dataset_of(*logged * 8, spaces=SPACES), settings, 300, model={"hidden": [32, 32]}))
    assert orl.load_policy(run.path).act([0])[0] > 3


def test_iql_pieces_together_choices_that_no_episode_made_together():
    paths = [([0, 1, 4], [0, 0], [0, 0]), ([0, 2, 4], [1, 0], [0, 1]), ([3, 1, 4], [0, 1], [0, 5])]
    logged = [replace(episode(*own), observations=np.array(own[0])) for own in paths]
    dataset = dataset_of(*logged * 8, spaces=orl.AgentSpaces(Discrete(5), Discrete(2)))
    quick = orl.IQL(target_rate=0.1, learning_rate=0.01, actor_learning_rate=0.01)
    policy = orl.load_policy(orl.train(small_job(dataset, quick, 400, model={"hidden": [32, 32]})).path)
    assert [policy.act(state)[0] for state in (0, 1)] == [0, 1]
