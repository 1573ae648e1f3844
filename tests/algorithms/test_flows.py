"""Flow matching, FQL and the cloning of chunks, on values worked out on paper."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.algorithms.flow_bc import FlowBC
from offline_rl.algorithms.fql import FQL
from support.acting import Tap
from support.data import NUMBER, column, dataset_of, episode, small_job
from support.learning import learner_for, put_out, update

SPACES = orl.AgentSpaces(NUMBER, Box(0, 4, (1,)))


@pytest.fixture
def dataset():
    """The networks see the actions 0.5, -0.5 and 1."""
    return dataset_of(episode([0, 1, 2, 3], [[3.0], [1.0], [4.0]], [2, 4, 8]), spaces=SPACES)


def with_fixed_noise(dataset, algorithm, **settings):
    """All noise is 0.25, and so is every time."""
    learner, batch = learner_for(dataset, algorithm, **settings)
    learner.noise.draw = lambda request, update: torch.full(request.shape, 0.25)
    return learner, batch


def test_flow_matching_regresses_on_action_less_noise_at_a_point_between_them(dataset):
    learner, batch = with_fixed_noise(dataset, FlowBC())
    flow = learner.objective.policy
    flow.set_action_moments(torch.tensor([0.5]), torch.tensor([0.5]))
    put_out(flow.head, [1.0])
    inputs = Tap(flow.head)
    # Standardised, the actions are 0, -2 and 1.
    assert update(learner, batch)["loss/flow"] == pytest.approx((1.25**2 + 3.25**2 + 0.25**2) / 3)
    assert column(inputs.rows()[:, 1]) == [0.1875, -0.3125, 0.4375]


def test_a_flow_takes_euler_steps_from_time_zero(dataset):
    flow = learner_for(dataset, FlowBC(flow_steps=2))[0].objective.policy
    flow.set_action_moments(torch.tensor([10.0]), torch.tensor([2.0]))
    flow.velocity = lambda features, positions, times: positions + times
    # From 1 to 1 + (1 + 0) / 2, and on to 1.5 + (1.5 + 0.5) / 2.
    assert flow.generate(torch.zeros(1, 1), torch.ones(1, 1)).item() == 10 + 2 * 2.5


def test_steps_past_an_episodes_end_add_nothing_to_a_cloning_loss(dataset):
    learner, batch = with_fixed_noise(dataset, FlowBC(), chunk={"length": 2})
    put_out(learner.objective.policy.head, [0.0, 0.0])
    assert update(learner, batch)["loss/flow"] == pytest.approx((0.25**2 + 4 * 0.75**2) / 6)

    learner, batch = learner_for(dataset, orl.BC(), chunk={"length": 2})
    put_out(learner.objective.policy.head, [0.0, 0.0])
    squares = 3 * 0.5**2 + 2 * 1**2
    assert update(learner, batch)["loss/policy"] == pytest.approx((squares + 5 * math.log(math.tau)) / 2 / 6)


@pytest.mark.parametrize(
    ("settings", "next_q", "variance"),
    [({}, 6, (0.5**2 + 1.5**2) / 6), ({"target_q": "min", "normalize_distance": False}, 5, 1)],
)
def test_fqls_losses(dataset, settings, next_q, variance):
    learner, batch = with_fixed_noise(dataset, FQL(alpha=3, discount=0.5, **settings))
    objective = learner.objective
    objective.reward_scale.unit.fill_(2)
    objective.reward_scale.span.fill_(6)
    for head, value in zip([*objective.critics.heads, *objective.targets.heads], (1.0, 3.0, 7.0, 5.0), strict=True):
        put_out(head, [value])
    put_out(objective.policy.head, [0.25])
    put_out(objective.flow.head, [2.0])
    metrics = update(learner, batch)
    targets = np.array([1 + next_q / 2, 2 + next_q / 2, 4])
    assert metrics["loss/td"] == pytest.approx(np.mean([(1 - targets) ** 2, (3 - targets) ** 2]))
    # The policy ends at 0.5, and the flow at 2.25, which is clipped to 1.
    assert metrics["loss/distillation"] == pytest.approx(3 * 0.5**2 / variance, rel=1e-4)
    assert (metrics["loss/actor"], metrics["q"]) == pytest.approx((-2 / (2 + 6), 4))


def test_fql_values_a_chunks_executed_actions_by_their_rewards_and_completes_the_last_chunk_itself(dataset):
    learner, batch = with_fixed_noise(dataset, FQL(discount=0.5), chunk={"length": 3, "execute": 2})
    objective = learner.objective
    for head, value in zip([*objective.critics.heads, *objective.targets.heads], (0.0, 0.0, 8.0, 8.0), strict=True):
        put_out(head, [value])
    put_out(objective.policy.head, [0.0, -1.0, 0.0])
    scored, score = [], objective.critics.score
    objective.critics.score = lambda features, actions: score(features, scored.append(actions) or actions)
    targets = np.array([2 + 4 / 2 + 8 / 4, 4 + 8 / 2, 8])
    assert update(learner, batch)["loss/td"] == pytest.approx(np.mean(targets**2))
    assert [actions.tolist() for actions in scored] == [[[0.5, -0.5], [-0.5, 1], [1, -0.75]], [[0.25, -0.75]] * 3]


def test_each_of_fqls_losses_trains_one_network(dataset):
    trained = {}
    for name in ("td", "flow", "distillation", "actor"):
        learner, batch = with_fixed_noise(dataset, FQL())
        losses = learner.objective.losses
        learner.objective.losses = lambda *arguments, losses=losses, name=name: {name: losses(*arguments)[name]}
        learner.update(batch)
        parameters = learner.objective.named_parameters()
        trained[name] = {key.partition(".")[0] for key, parameter in parameters if parameter.grad is not None}
    assert trained == {"td": {"critics"}, "flow": {"flow"}, "distillation": {"policy"}, "actor": {"policy"}}


def test_a_flow_draws_from_both_modes_however_narrow_they_lie_within_the_bounds():
    logged = [episode([0, 0], [[2 + 0.1 * side]]) for side in (-1, 1)] * 32
    algorithm = {"name": "flow_bc", "learning_rate": 0.01}
    job = small_job(dataset_of(*logged, spaces=SPACES), algorithm, 400, {"batch_size": 64}, model={"hidden": [32, 32]})
    policy = orl.load_policy(orl.train(job).path)
    actions, again = (policy.act_batch(np.zeros((400, 1)), rng=np.random.default_rng(0))[0] for _ in range(2))
    assert np.array_equal(actions, again)
    assert [np.mean(abs(actions - mode) < 0.04) for mode in (1.9, 2.1)] == pytest.approx([0.5, 0.5], abs=0.12)
    assert np.ptp(policy.act_batch(np.zeros((5, 1)), sample=False)[0]) < 1e-6


def test_an_action_beyond_its_bound_is_valued_at_the_bound_less_a_cost_and_still_feels_qs_slope(dataset):
    objective = learner_for(dataset, FQL())[0].objective
    objective.critics.score = lambda features, actions: -3 * actions.T
    action = torch.tensor([[1.5]], requires_grad=True)
    value = objective._value_of(action, torch.zeros(1, 1))
    assert (value.item(), torch.autograd.grad(value, action)[0].item()) == (-3 - 5 * 0.5**2, -3 - 5)


def test_fql_clips_the_bounded_dimensions_beside_an_unbounded_one():
    spaces = orl.AgentSpaces(NUMBER, Box(np.array([0, -np.inf], "f"), np.array([4, np.inf], "f")))
    learner, batch = with_fixed_noise(dataset_of(episode([0, 1, 2], [[3.0, 1], [1.0, 5]]), spaces=spaces), FQL())
    objective, seen = learner.objective, []
    put_out(objective.policy.head, [30.0, 30.0])
    objective.targets.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    update(learner, batch)
    assert seen[0][:, 0].tolist() == [1, 1]
    assert (seen[0][:, 1] > 10).all()
