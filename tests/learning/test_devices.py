import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch._subclasses.fake_tensor import FakeTensorMode

import offline_rl as orl
from offline_rl.algorithms.bc import BCObjective
from offline_rl.algorithms.catalogue import ALGORITHMS
from offline_rl.connectors.batch import map_tensors
from offline_rl.learning.learner import Learner
from offline_rl.models.settings import ModelSettings
from support.data import NUMBER, in_order, random_dataset
from support.learning import CONTINUOUS_ONLY

ALGORITHMS_AND_ACTIONS = pytest.mark.parametrize(
    ("name", "action"),
    [(name, Box(0, 5, (2,))) for name in ALGORITHMS]
    + [(name, Discrete(3)) for name in ALGORITHMS if name not in CONTINUOUS_ONLY],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)


def on_meta(value):
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def update_without_data(algorithm, action, memory=None):
    """A fake tensor has no values to read back, and refuses to meet one from another device."""
    model = ModelSettings(hidden=[8], memory=memory)
    dataset = random_dataset(orl.AgentSpaces(NUMBER, action))
    sequences = None if memory is None else model.memory.sequences
    data = orl.OfflineData(dataset, connectors=[], sequences=sequences, next_actions=True)
    batch, connectors = in_order(data), data.connectors
    networks = orl.Networks(connectors.network_spaces.observation, connectors.layout, model)
    objective = algorithm.build(networks).to("meta")
    learner = Learner(objective, algorithm, planned_updates=2, seed=0)
    # The meta device has no generator.
    learner.noise.draw = lambda request, update: torch.empty(request.shape, device="meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.update(map_tensors(on_meta, batch))
    return learner


@ALGORITHMS_AND_ACTIONS
def test_an_update_makes_no_cpu_tensor_and_reads_nothing_back(name, action):
    assert update_without_data(ALGORITHMS[name](max_gradient_norm=1), action).updates == 1


@pytest.mark.parametrize("memory", ["lstm", "attention"])
@pytest.mark.parametrize(("name", "action"), [("marwil", Discrete(3)), ("cql", Box(0, 5, (2,)))], ids=["marwil", "cql"])
def test_nor_does_an_update_with_memory(name, action, memory):
    assert update_without_data(ALGORITHMS[name](), action, memory).updates == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss * torch.ones(len(loss)), "two devices"),
        (lambda loss: loss * bool(loss.sum() > 0), "_local_scalar_dense"),
    ],
)
def test_that_check_exposes_both_faults(fault, message, monkeypatch):
    losses = BCObjective.losses
    monkeypatch.setattr(
        BCObjective, "losses", lambda *arguments: {"policy": orl.Loss(fault(losses(*arguments)["policy"].values))}
    )
    with pytest.raises(RuntimeError, match=message):
        update_without_data(orl.BC(), Discrete(2))
