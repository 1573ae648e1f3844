import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import offline_rl as orl
from offline_rl.connectors.agent_mapping import AgentToModule
from support.acting import untrained_policy
from support.data import NUMBER, column, dataset_of, episode, in_order, only, random_dataset


def targets(*episodes, pieces=()):
    connectors = only(learner=orl.Pipeline.default("learner", pieces))
    return in_order(orl.OfflineData(dataset_of(*episodes), connectors=connectors, discount=0.5))


def rising_rewards(end):
    return episode([0, 1, 2, 3], rewards=[1, 2, 3], end=end)


def test_returns_of_a_terminated_episode():
    batch = targets(rising_rewards("terminated"), rising_rewards("terminated"))
    assert column(batch["returns"]) == [2.75, 3.5, 3] * 2
    assert not batch["final_discount"].any()


@pytest.mark.parametrize("end", ["truncated", "unfinished"])
def test_other_episodes_bootstrap_from_their_final_observation(end):
    batch = targets(rising_rewards(end))
    assert column(batch["returns"] + 8 * batch["final_discount"]) == [3.75, 5.5, 7]
    assert column(batch["final_obs"]) == [3, 3, 3]


def test_without_a_final_observation_returns_bootstrap_from_the_last_known_one():
    batch = targets(episode([0, 1, 2], [0, 0, 0], [1, 2, 3], "truncated"))
    assert [column(batch[key])[:2] for key in ("returns", "final_discount")] == [[2, 2], [0.25, 0.5]]
    assert (column(batch["final_obs"]), column(batch["has_target"])) == ([2, 2, 2], [True, True, False])


def test_returns_cover_the_whole_episode_at_any_batch_size():
    data = orl.OfflineData(dataset_of(episode(range(301))), discount=1.0)
    for batch in data.batches(1, epochs=1):
        assert batch["returns"].item() == 300 - batch["obs"].item()


@pytest.mark.parametrize(("end", "discounts"), [("terminated", [0.25, 0, 0]), ("truncated", [0.25, 0.25, 0.5])])
def test_two_step_targets_stop_at_the_end_of_the_episode(end, discounts):
    batch = targets(rising_rewards(end), rising_rewards(end), pieces=[orl.NStep(2)])
    assert column(batch["reward"]) == [2, 3.5, 3] * 2
    assert column(batch["next_obs"]) == [2, 3, 3] * 2
    assert column(batch["discount"]) == discounts * 2


def test_scaled_and_clipped_rewards_reach_the_returns():
    batch = targets(rising_rewards("terminated"), pieces=[orl.RewardScaling(2, shift=-1), orl.RewardClipping(0, 4)])
    assert (column(batch["reward"]), column(batch["returns"])) == ([1, 3, 4], [3.5, 5, 4])


def test_rewards_can_be_scaled_by_their_deviation():
    batch = targets(rising_rewards("terminated"), pieces=[orl.RewardScaling()])
    assert column(batch["reward"]) == pytest.approx(np.array([1, 2, 3]) / np.std([1, 2, 3]))


def constant_policy(data, outputs):
    """A policy whose network always outputs these numbers."""
    policy = untrained_policy(data)
    output_layer = policy.modules["default"].network.head.output
    output_layer.weight.data.zero_()
    output_layer.bias.data.copy_(torch.tensor(outputs))
    return policy


class TestAsymmetricBounds:
    @pytest.fixture
    def data(self):
        recorded = episode([0, 1, 2, 3, 4], [[300.0], [400.0], [500.0], [600.0]], action_logps=np.zeros(4))
        return orl.OfflineData(dataset_of(recorded, spaces=orl.AgentSpaces(NUMBER, Box(300, 500, (1,)))), connectors=[])

    def test_recorded_actions_are_clipped_and_scaled_with_their_density(self, data):
        assert column(in_order(data)["action"]) == [-1, 0, 1, 1]
        assert column(in_order(data)["action_logp"]) == pytest.approx([math.log(100)] * 4)

    def test_the_networks_actions_are_scaled_back_and_clipped(self, data):
        actions = [constant_policy(data, [output]).act([0.0])[0] for output in (-1.0, 0.0, 1.0, 3.0)]
        assert [action.tolist() for action in actions] == [[300], [400], [500], [500]]


def test_only_the_box_parts_of_a_nested_action_are_scaled():
    space = Dict(gear=Discrete(3, start=-1), keys=MultiDiscrete([2, 2]), pedal=Box(0, 10, (1,)), wheel=NUMBER)
    data = orl.OfflineData(dataset := random_dataset(orl.AgentSpaces(NUMBER, space)), connectors=[])
    wheel = np.concatenate([logged.actions["wheel"] for logged in dataset.episodes()])
    chosen_action, _ = constant_policy(data, [5.0, 0, 0, 0, 5, 5, 0, 0.5, 7]).act([0.0])
    assert space.contains(chosen_action)
    assert {key: np.asarray(value).tolist() for key, value in chosen_action.items()} == {
        "gear": -1,
        "keys": [1, 0],
        "pedal": [7.5],
        "wheel": [pytest.approx(wheel.mean() + 7 * wheel.std())],
    }


def test_a_policy_is_greedy_unless_the_piece_or_the_caller_says_sample():
    dataset = dataset_of(episode([0, 1]))
    logits = [0, math.log(3)]
    greedy, sampling = (
        constant_policy(orl.OfflineData(dataset, connectors=pieces), logits) for pieces in ([], orl.ChooseAction(True))
    )

    def share_of_ones(policy, **options):
        rng = np.random.default_rng(0)
        return np.mean([policy.act([0.0], rng=rng, **options)[0] for _ in range(400)])

    assert share_of_ones(greedy) == share_of_ones(sampling, sample=False) == 1
    assert share_of_ones(sampling) == share_of_ones(greedy, sample=True) == pytest.approx(0.75, abs=0.07)


def test_agents_go_to_their_modules_and_results_come_back_in_order():
    mapping = AgentToModule({"boss": ["picker_0"], "rest": ["*"]})
    agents = ["picker_1", "picker_0", "packer"]
    positions = mapping.to_modules(agents)
    assert positions == {"rest": [0, 2], "boss": [1]}
    assert mapping.to_agents(positions, {"boss": ["b"], "rest": ["a", "c"]}) == ["a", "b", "c"]


def test_actions_without_bounds_are_standardised_beside_those_with():
    space = Box(np.float32([0, 0]), np.float32([np.inf, 10]))
    dataset = dataset_of(episode([0, 1, 2], [[400.0, 0], [600, 5]]), spaces=orl.AgentSpaces(NUMBER, space))
    assert in_order(orl.OfflineData(dataset, connectors=[]))["action"].tolist() == [[-1, -1], [1, 0]]
