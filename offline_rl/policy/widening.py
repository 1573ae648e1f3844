"""Lets a policy be judged on a log that has actions which it cannot take."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from offline_rl.connectors.action_layout import added_choices
from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.connectors.piece import BUILT_IN
from offline_rl.episodes.space_growth import with_choices_of
from offline_rl.episodes.space_merging import aligned_to
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.models.distributions import ActionDistribution, RestrictedDistribution
from offline_rl.policy.fallback import SwitchedDistribution
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy


class WidenedModule(ModulePolicy):
    """Acts as its source does, in a space with more choices. These, and numbers beyond its bounds, have probability 0.

    It shares the source's networks, and is not for saving.
    """

    def __init__(self, source: ModulePolicy, spaces: AgentSpaces) -> None:
        fitted = source.connectors
        pipelines = {"env_to_module": fitted.env_to_module, "module_to_env": fitted.module_to_env}
        connectors = Connectors(pipelines, defaults=())
        connectors.build(replace(fitted.setup, action_space=spaces.action), fitted.look_back, fitted.input_action_space)
        for name, pipeline in pipelines.items():
            getattr(connectors, name).load_state_dict(pipeline.state_dict())
        super().__init__(connectors, source.network, source.model, spaces.naming, source.masked)
        self.fallback, self.agents = source.fallback, source.agents
        self._added = added_choices(source.network.layout, connectors.layout)

    def distribution(
        self, observations: Any, features: Tensor, action_mask: Tensor | None
    ) -> ActionDistribution | SwitchedDistribution:
        def widened(distribution: ActionDistribution) -> ActionDistribution:
            return RestrictedDistribution(distribution, self.connectors.layout, self._added)

        if action_mask is not None and any(map(any, self._added)):
            masks = zip(action_mask.split(self.connectors.layout.choices, dim=1), self._added, strict=True)
            action_mask = torch.cat([mask[:, before : mask.shape[1] - after] for mask, (before, after) in masks], dim=1)
        known = super().distribution(observations, features, action_mask)
        if isinstance(known, SwitchedDistribution):
            return SwitchedDistribution(known.outside, widened(known.clone), widened(known.learned))
        return widened(known)


def widened_for(policy: Policy, logged: Mapping[str, AgentSpaces]) -> Policy:
    """The policy with action spaces that cover those of a dataset, which are given by agent."""
    modules = dict(policy.modules)
    for agent, spaces in logged.items():
        try:
            name = policy.mapping.module_of(agent)
            spaces = aligned_to(modules[name].spaces, spaces)
        except InputError:
            # The agent may not be among those that are judged. If it is, reading its episodes says what is wrong.
            continue
        module = modules[name]
        wider = with_choices_of(module.spaces, spaces, "action")
        # A piece of the user's own may give the network other choices than the log has.
        is_built_in = all(type(piece) in BUILT_IN.values() for piece in module.connectors.module_to_env)
        # Only probabilities depend on the space that a continuous policy is judged in.
        if is_built_in and module.has_density and spaces.action != module.spaces.action:
            modules[name] = WidenedModule(module, wider)
    if modules == policy.modules:
        return policy
    return Policy(modules, policy.mapping, policy.updates, policy.provenance)
