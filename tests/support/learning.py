"""Single updates on whole small datasets."""

import torch

import offline_rl as orl
from offline_rl.learning.learner import Learner
from offline_rl.models.settings import ModelSettings
from support.data import in_order

CONTINUOUS_ONLY = ("td3_bc", "rebrac", "flow_bc", "fql")


def learner_for(dataset, algorithm, memory=None, precision="float32", planned_updates=100, seed=0, chunk=None):
    """A learner, and every step of the dataset as one batch."""
    model = ModelSettings(hidden=[8, 8], memory=memory)
    sequences = None if memory is None else model.memory.sequences
    data = orl.OfflineData(
        dataset,
        connectors=[],
        discount=algorithm.discount,
        sequences=sequences,
        next_actions="next_action" in algorithm.needs,
        action_chunk=chunk,
    )
    torch.manual_seed(seed)
    connectors = data.connectors
    networks = orl.Networks(
        connectors.network_spaces.observation, connectors.layout, model, chunk=connectors.setup.chunk
    )
    objective = algorithm.build(networks)
    learner = Learner(objective, algorithm, planned_updates=planned_updates, seed=seed, precision=precision)
    return learner, in_order(data)


def update(learner, batch):
    learner.update(batch)
    return learner.drain_metrics()[0]


def put_out(mlp, outputs):
    """Makes a network's outputs these numbers, whatever its input."""
    mlp.output.weight.data.zero_()
    mlp.output.bias.data.copy_(torch.tensor(outputs))
