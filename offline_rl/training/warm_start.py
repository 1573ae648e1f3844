"""Starts a module from one of an earlier run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from offline_rl.algorithms.base import Objective
from offline_rl.config.job import ModuleSettings
from offline_rl.connectors.agent_mapping import matches
from offline_rl.connectors.connectors import Connectors
from offline_rl.episodes.space_merging import in_order_of
from offline_rl.episodes.spaces import AgentSpaces, Space, difference, leaves, map_space
from offline_rl.errors import InputError, warn
from offline_rl.fs.paths import locate
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.models.networks import PolicyNetwork
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.saving import load_policy
from offline_rl.runs.writer import checkpoint_folder


@dataclass(frozen=True)
class WarmStart:
    module: ModulePolicy
    name: str
    """The module's name in the earlier run."""
    state: TrainingState | None
    """That run's training state at the policy's update, if it has one for this module."""

    def target_state(self, connectors: Connectors) -> dict[str, Tensor] | None:
        """What the target pieces were fitted to, if they are the same pieces."""
        specs = [piece.spec() for piece in connectors.learner]
        if self.state is None or self.state.progress.modules[self.name].target_pieces != specs:
            return None
        return self.state.part(self.name, "targets")

    def hand_over(self, objective: Objective, algorithm: str) -> None:
        if self.state is not None and self.state.progress.modules[self.name].algorithm == algorithm:
            try:
                # A setting may add or remove a trained value, as CQL's multiplier.
                objective.load_state_dict(self.state.part(self.name, "objective"), strict=False)
            except RuntimeError as error:
                raise InputError(f"The networks of init do not fit this algorithm's settings: {error}") from None
            return
        _copy_policy(self.module.network, objective.policy)
        for target, source, *_ in objective.target_pairs:
            target.load_state_dict(source.state_dict())


def _copy_policy(earlier: PolicyNetwork, policy: PolicyNetwork) -> None:
    """A squashed policy and a plain one differ in how they put out the spread, which then starts afresh."""
    if policy.squashed == earlier.squashed:
        policy.load_state_dict(earlier.state_dict())
        return
    policy.trunk.load_state_dict(earlier.trunk.state_dict())
    policy.head.hidden.load_state_dict(earlier.head.hidden.state_dict())
    shared = sum(policy.layout.choices) + policy.layout.dimensions
    with torch.no_grad():
        for ours, theirs in zip(policy.head.output.parameters(), earlier.head.output.parameters(), strict=True):
            ours[:shared] = theirs[:shared]


def matched_by_name(policy: AgentSpaces, logged: AgentSpaces, source: str) -> AgentSpaces:
    """A dataset's spaces, with its columns and words where the policy has them."""
    # A lone column cannot be mistaken for another, whatever it is called.
    several = {role: names for role, names in policy.naming.columns.items() if len(names) > 1}
    try:
        logged = in_order_of(replace(policy, naming=replace(policy.naming, columns=several)), logged)
    except InputError as error:
        raise InputError(f"{source} was trained on other columns than this dataset has. {error}") from None
    known, found = policy.naming.vocabularies, logged.naming.vocabularies
    for name in {**known, **found}:
        if name not in known or name not in found or not set(found[name]) <= set(known[name]):
            raise InputError(f"{source} was trained on other categories of {name} than this dataset has.")

    def with_words(space: Space, role: str) -> Space:
        covers = (Discrete(len(known[name])) if name in known else leaf for name, leaf in leaves(space, role).items())
        return map_space(lambda _: next(covers), space)

    naming = replace(logged.naming, vocabularies=known)
    return AgentSpaces(with_words(logged.observation, "obs"), with_words(logged.action, "action"), naming)


def find_warm_start(
    name: str,
    own: ModuleSettings,
    spaces: Mapping[str, AgentSpaces],
    allow: Collection[str],
    begun: AgentSpaces | None = None,
) -> WarmStart:
    """`spaces` are those of the module's agents in the dataset. A frozen one may have none there.

    `begun` are a resumed module's, which in format 1 had the dataset's columns whatever the origin's were.
    """
    assert own.init is not None
    if own.model is not None or own.connectors is not None:
        raise InputError(f"modules.{name} takes its model and connectors from init. Remove its own.")
    policy = load_policy(own.init, allow=allow)
    known = [agent for module in policy.modules.values() for agent in module.agents]
    agents = list(spaces) or [agent for agent in known if matches(agent, own.agents)]
    sources = list(policy.modules) if len(policy.modules) == 1 else list(policy.mapping.to_modules(agents))
    if not sources:
        raise InputError(f"Neither the dataset nor {own.init} has an agent that matches modules.{name}.")
    if len(sources) > 1:
        raise InputError(f"The agents of modules.{name} have different modules in {own.init}: {', '.join(sources)}.")
    module = policy.modules[sources[0]]
    for pair in spaces.values():
        pair = matched_by_name(begun or module.spaces, pair, own.init)
        if problem := difference(module.spaces, pair, bounds=False):
            raise InputError(f"{own.init} was trained on other spaces: in this dataset {problem}.")
        if not own.frozen and module.spaces.action != pair.action:
            warn(f"This dataset's action bounds differ from those of {own.init}, whose actions are stretched to fit.")
    module.agents = agents or module.agents

    given = locate(own.init)
    folder = next((at for at in (given, checkpoint_folder(given, policy.updates)) if TrainingState.is_in(at)), None)
    state = None if folder is None or own.frozen else TrainingState.load(folder)
    return WarmStart(module, sources[0], state if state and sources[0] in state.progress.modules else None)
