"""Losses against values worked out on paper."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.algorithms import cql, marwil
from offline_rl.models.distributions import per_choice
from support.data import NUMBER, column, dataset_of, episode, in_order
from support.learning import learner_for, put_out, update

tensor = torch.tensor


def test_an_advantage_of_one_rms_has_weight_e_and_weights_are_clipped():
    weights = marwil.advantage_weights(tensor([10.0, 0, 1e6]), tensor(100.0), beta=1, max_weight=20)
    assert column(weights) == pytest.approx([math.e, 1, 20])


def test_the_sampled_sum_of_zero_q_over_30_uniform_actions_is_log_60():
    log_densities = torch.full((1, 30), math.log(1 / 2))
    assert cql.sampled_log_sum_exp(torch.zeros(1, 30), log_densities).item() == pytest.approx(4.094, abs=1e-3)


def test_the_penalty_of_a_constant_q_is_log_n():
    assert cql.discrete_penalty(torch.full((1, 1, 5), 3.0), tensor([2])).item() == pytest.approx(math.log(5))


def test_a_masked_action_is_neither_chosen_nor_summed():
    q_values = per_choice(tensor([[9.0, 1, 2]]), [3], tensor([[False, True, True]]))
    assert (q_values.argmax().item(), cql.double_q_value(q_values, q_values).item()) == (2, 2)
    assert cql.discrete_penalty(q_values, tensor([2])).item() + 2 == pytest.approx(2.3133, abs=1e-4)


def test_double_q_selects_with_the_online_network_and_evaluates_with_the_target():
    assert cql.double_q_value(tensor([[[1.0, 0]]]), tensor([[[3.0, 8]]])).item() == 3


def test_cloning_minimises_the_negative_log_probability_among_the_allowed_actions():
    masks = [[0, 1, 1], [1, 1, 1]]
    dataset = dataset_of(episode([0, 1], [2], action_masks=masks), spaces=orl.AgentSpaces(NUMBER, Discrete(3)))
    learner, batch = learner_for(dataset, orl.BC())
    put_out(learner.objective.policy.head, [9.0, 1, 2])
    assert update(learner, batch)["loss/policy"] == pytest.approx(2.3133 - 2, abs=1e-4)


@pytest.mark.parametrize(("normalized", "td_loss"), [(True, 0.25), (False, 0.125)], ids=["squared", "huber"])
def test_discrete_cql_masks_its_target_and_its_penalty(normalized, td_loss):
    masks = [[0, 1, 1], [0, 1, 1]]
    recorded = episode([0, 1], [1], [0.5], "truncated", action_masks=masks)
    algorithm = orl.CQL(discount=0.5, conservative_weight=1, normalize_rewards=normalized)
    learner, batch = learner_for(dataset_of(recorded, spaces=orl.AgentSpaces(NUMBER, Discrete(3))), algorithm)
    for network in (learner.objective.policy, learner.objective.target):
        put_out(network.head, [9.0, 1, 2])
    metrics = update(learner, batch)
    assert metrics["loss/td"] == pytest.approx(td_loss)
    assert metrics["loss/conservative"] == pytest.approx(2.3133 - 1, abs=1e-4)


class TestMARWIL:
    @pytest.fixture
    def dataset(self):
        return dataset_of(episode([0, 1, 2, 3], [0, 1, 1], [1, 2, 3], "truncated"))

    def test_the_advantage_scale_starts_from_the_data_and_follows_it(self, dataset):
        learner, batch = learner_for(dataset, orl.MARWIL(discount=0.5, learning_rate=1e-12))
        put_out(learner.objective.value.head, [0.0])
        mean_square = (2.75**2 + 3.5**2 + 3**2) / 3
        assert update(learner, batch)["advantage_rms"] ** 2 == pytest.approx(mean_square)
        larger = batch | {"returns": batch["returns"] * 10}
        assert update(learner, larger)["advantage_rms"] ** 2 == pytest.approx(mean_square * (0.99 + 0.01 * 100))

    def test_a_truncated_episode_bootstraps_from_the_value_network_as_it_is_now(self, dataset):
        learner, batch = learner_for(dataset, orl.MARWIL(discount=0.5, advantage_rate=1))
        update(learner, batch)
        put_out(learner.objective.value.head, [8.0])
        advantages = tensor([3.75, 5.5, 7]) - 8
        assert update(learner, batch)["advantage_rms"] == pytest.approx(advantages.square().mean().sqrt().item())

    def test_with_beta_0_it_is_cloning(self, dataset):
        policies = []
        for algorithm in (orl.BC(), orl.MARWIL(beta=0), orl.MARWIL()):
            learner, batch = learner_for(dataset, algorithm)
            for _ in range(5):
                update(learner, batch)
            policies.append(torch.nn.utils.parameters_to_vector(learner.objective.policy.parameters()))
        assert torch.equal(policies[0], policies[1])
        assert not torch.equal(policies[0], policies[2])


class TestContinuousCQL:
    @pytest.fixture
    def dataset(self):
        recorded = episode([0, 1, 2, 3], [[300.0], [400.0], [500.0]], [1, 2, 3])
        return dataset_of(recorded, spaces=orl.AgentSpaces(NUMBER, Box(300, 500, (1,))))

    def test_actions_far_from_zero_give_finite_losses(self, dataset):
        assert all(map(math.isfinite, update(*learner_for(dataset, orl.CQL(bc_warmup=1))).values()))

    def test_the_target_takes_the_lower_critic_and_stops_at_a_terminal(self, dataset):
        learner, batch = learner_for(dataset, orl.CQL(discount=0.5))
        for critics, values in ((learner.objective.critics, [0.0, 0.0]), (learner.objective.targets, [4.0, 10.0])):
            for head, value in zip(critics.heads, values, strict=True):
                put_out(head, [value])
        assert update(learner, batch)["loss/td"] == pytest.approx((3**2 + 4**2 + 3**2) / 3)

    def test_all_30_proposals_are_scored_at_the_present_state(self, dataset):
        learner, batch = learner_for(dataset, orl.CQL(samples=10))
        scored = []
        learner.objective.critics.heads[0].hidden[0].register_forward_pre_hook(lambda _, inputs: scored.extend(inputs))
        with torch.backends.mkldnn.flags(enabled=False):
            update(learner, batch)
        states = in_order(orl.OfflineData(dataset, connectors=[]))["obs"]
        for inputs, actions in zip(scored, [1 + 30, 1], strict=True):
            assert torch.equal(inputs[:, :1], states.repeat_interleave(actions, dim=0))

    def test_the_actors_loss_does_not_train_the_critics(self, dataset):
        gradients = []
        for warmup in (0, 1):
            learner, batch = learner_for(dataset, orl.CQL(bc_warmup=warmup))
            update(learner, batch)
            gradients.append(
                torch.cat([parameter.grad.flatten() for parameter in learner.objective.critics.parameters()])
            )
        assert torch.equal(*gradients)

    def test_the_warm_up_ends(self, dataset):
        learner, batch = learner_for(dataset, orl.CQL(bc_warmup=2))
        for head in learner.objective.critics.heads:
            put_out(head, [1000.0])
        assert [update(learner, batch)["loss/actor"] < -900 for _ in range(4)] == [False, False, True, True]

    @pytest.mark.parametrize(("threshold", "rises"), [(-100, True), (100, False)])
    def test_the_multiplier_rises_while_the_penalty_is_above_its_threshold(self, dataset, threshold, rises):
        learner, batch = learner_for(dataset, orl.CQL(lagrange_threshold=threshold))
        first, second = (update(learner, batch)["multiplier"] for _ in range(2))
        assert (second > first) == rises

    @pytest.mark.parametrize(("log_std", "rises"), [(-4.0, True), (0.0, False)])
    def test_the_temperature_rises_while_the_entropy_is_too_low(self, dataset, log_std, rises):
        learner, batch = learner_for(dataset, orl.CQL())
        put_out(learner.objective.policy.head, [0.0, log_std])
        first, second = (update(learner, batch)["temperature"] for _ in range(2))
        assert (second > first) == rises
