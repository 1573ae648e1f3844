import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch.utils.flop_counter import FlopCounterMode

import offline_rl as orl
from offline_rl.models.settings import ModelSettings
from support.acting import Tap, replay, untrained_policy
from support.data import assert_same, dataset_of, episode, in_order, random_dataset

SPACES = orl.AgentSpaces(Dict(speed=Box(-1, 1, (3,)), view=Box(0, 255, (8, 8), np.uint8)), Discrete(3))


def with_memory(dataset, memory, connectors=()):
    data = orl.OfflineData(dataset, connectors=connectors, sequences=ModelSettings(memory=memory).memory.sequences)
    policy = untrained_policy(data, memory=memory)
    network = policy.modules["default"].network
    # Initial gates are nearly closed and biases zero, which would hide a bug in the paths behind them.
    for parameter in network.trunk.memory.parameters():
        parameter.data.normal_(std=0.3)
    return data, policy, network


@pytest.mark.parametrize(
    "memory",
    [
        {"type": "attention", "size": 16, "layers": 1, "context": 3, "sequence_length": 4},
        {"type": "attention", "size": 16, "layers": 3, "context": 5, "sequence_length": 7},
        {"type": "attention", "size": 16, "layers": 2, "context": 4, "sequence_length": 1},
        {"type": "lstm", "size": 16, "layers": 1, "burn_in": 0, "sequence_length": 50},
        {"type": "lstm", "size": 16, "layers": 2, "burn_in": 50, "sequence_length": 6},
    ],
    ids=str,
)
def test_acting_step_by_step_equals_the_training_pass(memory):
    dataset = random_dataset(SPACES, lengths=[47, 1, 9])
    data, policy, network = with_memory(dataset, memory, [orl.FrameStacking(2)])
    batch = in_order(data)
    with torch.no_grad():
        logits, next_logits = (network(batch[key]).logits[batch["mask"], 0] for key in ("obs", "next_obs"))
    tap = Tap(network.head, outputs=True)
    replay(policy, SPACES, list(dataset.episodes()))
    assert len(logits) == 57
    assert_same(logits, tap.rows(), 1e-5)
    assert_same(next_logits[:46], tap.rows()[1:47], 1e-5)


def test_attention_reaches_exactly_layers_times_context_steps_back():
    memory = {"type": "attention", "size": 8, "layers": 2, "context": 3}
    _, policy, network = with_memory(dataset_of(episode([-1, 0, 1])), memory)

    def outputs(first):
        tap = Tap(network.head, outputs=True)
        state = None
        for observation in [first, *[0.0] * 9]:
            _, state = policy.act([observation], state)
        return tap.rows()

    assert (outputs(1.0) != outputs(-1.0)).any(dim=1).tolist() == [True] * 7 + [False] * 3


def test_acting_with_attention_costs_the_same_at_step_10_and_at_step_1000():
    memory = {"type": "attention", "size": 4, "layers": 1, "context": 32}
    _, policy, _ = with_memory(dataset_of(episode([-1, 0, 1])), memory)
    state, costs = None, []
    for step in range(1, 1001):
        if step in (10, 1000):
            with FlopCounterMode(display=False) as counter:
                policy.act([0.5], state)
            costs.append((counter.get_total_flops(), state.memory.numel()))
        _, state = policy.act([0.5], state)
    assert costs[0] == costs[1]
    assert costs[0][0] > 0


def test_attention_builds_its_memory_once_per_sequence():
    memory = {"type": "attention", "size": 8, "layers": 1, "context": 10, "sequence_length": 20}
    data, _, network = with_memory(dataset_of(episode(range(41))), memory)
    tap = Tap(network.trunk.memory.layers[0].key_value)
    network(in_order(data)["obs"])
    assert tap.rows().shape[:2] == (2, 10 + 20 + 1)


@pytest.mark.parametrize("memory", ["lstm", "attention"])
def test_burn_in_carries_what_came_before_a_sequence(memory):
    dataset = dataset_of(episode([1, 0, 0, 0, 0]), episode([-1, 0, 0, 0, 0]))
    data, _, network = with_memory(dataset, {"type": memory, "size": 8, "sequence_length": 2})
    logits = network(in_order(data)["obs"]).logits
    assert not torch.allclose(logits[3], logits[7])


@pytest.mark.slow
def test_an_lstm_recalls_a_cue_from_16_to_20_steps_before():
    def cue_episode(cue, delay):
        """The cue is shown at the first step, and the observation 5 asks for it."""
        observations = np.array([1 + cue, *(5 * (step == delay) for step in range(1, 21))])
        return orl.Episode(observations=observations, actions=cue * (observations == 5), end="terminated")

    logged = [cue_episode(cue, delay) for cue in range(4) for delay in range(16, 21)]
    dataset = dataset_of(*logged * 10, spaces=orl.AgentSpaces(Discrete(6), Discrete(4)))
    run = orl.train(orl.Job(dataset=dataset, algorithm="bc", model={"memory": "lstm"}, training={"updates": 1500}))
    policy = orl.load_policy(run.path)
    states, correct = None, 0
    for step in range(21):
        actions, states = policy.act_batch([recorded.observations[step] for recorded in logged], states)
        correct += sum(
            action == recorded.actions[step]
            for action, recorded in zip(actions, logged, strict=True)
            if recorded.observations[step] == 5
        )
    assert correct >= 0.95 * len(logged)
