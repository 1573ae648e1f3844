"""Policies that have not been trained, and what their networks are fed."""

import torch

import offline_rl as orl
from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.episodes.spaces import map_values
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.saving import Snapshot


def untrained_policy(data, **model):
    """With the data's fitted connectors, after a trip through the saved form."""
    data.loader.preload()
    settings, connectors = ModelSettings(**{"hidden": [8]} | model), data.connectors
    torch.manual_seed(0)
    network = orl.Networks(connectors.network_spaces.observation, connectors.layout, settings).policy()
    modules = {"default": ModulePolicy(connectors, network, settings, data.spec.spaces.naming, False)}
    return Snapshot.take(modules, AgentToModule({"default": ["*"]}), 0).restore()


def replay(policy, spaces, episodes, **more):
    """Runs a policy through the given episodes' observations, one episode after the other."""
    with orl.EnvRunner("support.environments:Replay", {"spaces": spaces, "episodes": episodes}) as runner:
        return list(runner.run(policy, len(episodes), seed=0, **more))


class Tap:
    """Gathers what goes into, or comes out of, a part of a network."""

    def __init__(self, part, outputs=False):
        self._seen = []
        part.register_forward_hook(lambda _, inputs, output: self._seen.append(output if outputs else inputs[0]))

    def rows(self):
        return map_values(lambda *parts: torch.cat(parts), *self._seen)
