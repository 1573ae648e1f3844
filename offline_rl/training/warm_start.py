"""Warm starts: initialises a module from one that an earlier run trained."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from offline_rl.algorithms.base import Objective
from offline_rl.config.job import Job, ModuleSettings
from offline_rl.connectors.agent_mapping import matches
from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.episodes.space_merging import aligned_to
from offline_rl.episodes.spaces import AgentSpaces, Space, leaves, map_space, space_mismatch
from offline_rl.errors import InputError, warn
from offline_rl.fs.paths import locate
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.models.networks import PolicyNetwork
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.saving import load_policy, stored_provenance
from offline_rl.registry.promoted_policies import promoted_unless_path
from offline_rl.runs.writer import checkpoint_folder


@dataclass(frozen=True)
class WarmStart:
    module: ModulePolicy
    name: str
    """The module's name in the earlier run."""
    state: TrainingState | None
    """That run's training state at the policy's update, if it has one for this module."""

    def target_state(self, connectors: Connectors) -> dict[str, Tensor] | None:
        """The earlier run's fitted state for the target pieces, if it had the same pieces."""
        specs = [piece.spec() for piece in connectors.learner]
        if self.state is None or self.state.progress.modules[self.name].target_pieces != specs:
            return None
        return self.state.tensors_under(self.name, "targets")

    def load_into(self, objective: Objective, algorithm: str) -> None:
        """Loads every network if the earlier run used the same algorithm, and otherwise only the policy."""
        if self.state is not None and self.state.progress.modules[self.name].algorithm == algorithm:
            try:
                # A setting may add or remove a trained value, as CQL's multiplier.
                objective.load_state_dict(self.state.tensors_under(self.name, "objective"), strict=False)
            except RuntimeError as error:
                raise InputError(f"The networks of init do not fit this algorithm's settings: {error}") from None
            return
        _copy_policy(self.module.network, objective.policy)
        for target, source, *_ in objective.target_pairs:
            target.load_state_dict(source.state_dict())


def _copy_policy(source: PolicyNetwork, policy: PolicyNetwork) -> None:
    """Squashed and plain policies parametrise their standard deviation differently, so that is not copied across."""
    if policy.squashed == source.squashed:
        policy.load_state_dict(source.state_dict())
        return
    policy.trunk.load_state_dict(source.trunk.state_dict())
    policy.head.hidden.load_state_dict(source.head.hidden.state_dict())
    shared_outputs = sum(policy.layout.choices) + policy.layout.dimensions
    with torch.no_grad():
        for parameter, source_parameter in zip(
            policy.head.output.parameters(), source.head.output.parameters(), strict=True
        ):
            parameter[:shared_outputs] = source_parameter[:shared_outputs]


def matched_by_name(policy: AgentSpaces, logged: AgentSpaces, source: str) -> AgentSpaces:
    """The dataset's spaces, with columns and categories in the policy's order. `source` names it in errors."""
    # A lone column cannot be mistaken for another, whatever it is called.
    multi_column = {role: names for role, names in policy.naming.columns.items() if len(names) > 1}
    try:
        logged = aligned_to(replace(policy, naming=replace(policy.naming, columns=multi_column)), logged)
    except InputError as error:
        raise InputError(f"{source} was trained on other columns than this dataset has. {error}") from None
    policy_vocabularies = policy.naming.vocabularies
    logged_vocabularies = logged.naming.vocabularies
    for name in {**policy_vocabularies, **logged_vocabularies}:
        is_in_both = name in policy_vocabularies and name in logged_vocabularies
        if not is_in_both or not set(logged_vocabularies[name]) <= set(policy_vocabularies[name]):
            raise InputError(f"{source} was trained on other categories of {name} than this dataset has.")

    def with_policy_categories(space: Space, role: str) -> Space:
        new_leaves = (
            Discrete(len(policy_vocabularies[name])) if name in policy_vocabularies else leaf
            for name, leaf in leaves(space, role).items()
        )
        return map_space(lambda _: next(new_leaves), space)

    naming = replace(logged.naming, vocabularies=policy_vocabularies)
    return AgentSpaces(
        with_policy_categories(logged.observation, "obs"), with_policy_categories(logged.action, "action"), naming
    )


def find_warm_start(
    name: str,
    settings: ModuleSettings,
    spaces: Mapping[str, AgentSpaces],
    allow: Collection[str],
    resumed_spaces: AgentSpaces | None = None,
) -> WarmStart:
    """Loads the module of `settings.init` that acted for this module's agents, and checks that their spaces match.

    `spaces` are those of the module's agents in the dataset, where a frozen module may have none. `resumed_spaces`
    are the module's in the run being resumed: in format 1 it kept the dataset's columns, whatever those of init were.
    """
    assert settings.init is not None
    if settings.model is not None or settings.connectors is not None:
        raise InputError(f"modules.{name} takes its model and connectors from init. Remove its own.")
    policy = load_policy(settings.init, allow=allow)
    policy_agents = [agent for module in policy.modules.values() for agent in module.agents]
    agents = list(spaces) or [agent for agent in policy_agents if matches(agent, settings.agents)]
    sources = list(policy.modules) if len(policy.modules) == 1 else list(policy.mapping.to_modules(agents))
    if not sources:
        raise InputError(f"Neither the dataset nor {settings.init} has an agent that matches modules.{name}.")
    if len(sources) > 1:
        raise InputError(
            f"The agents of modules.{name} have different modules in {settings.init}: {', '.join(sources)}."
        )
    module = policy.modules[sources[0]]
    for agent_spaces in spaces.values():
        agent_spaces = matched_by_name(resumed_spaces or module.spaces, agent_spaces, settings.init)
        if problem := space_mismatch(module.spaces, agent_spaces, bounds=False):
            raise InputError(f"{settings.init} was trained on other spaces: in this dataset {problem}.")
        if not settings.frozen and module.spaces.action != agent_spaces.action:
            warn(
                f"This dataset's action bounds differ from those of {settings.init}, "
                "whose actions are stretched to fit."
            )
    module.agents = agents or module.agents

    init_folder = locate(settings.init)
    candidates = (init_folder, checkpoint_folder(init_folder, policy.updates))
    folder = next((candidate for candidate in candidates if TrainingState.is_in(candidate)), None)
    state = None if folder is None or settings.frozen else TrainingState.load(folder)
    if state is not None and sources[0] not in state.progress.modules:
        state = None
    return WarmStart(module, sources[0], state)


def with_pinned_policies(job: Job, resumed: Mapping[str, Any] | None) -> Job:
    """The job with each `init` that is a promoted name replaced by that version's folder.

    `resumed` is the stored job of the run that it resumes. A bare name then means the version that the run began with.
    """
    began_with = {}
    if resumed is not None:
        for init in {resumed["init"], *(module["init"] for module in resumed["modules"].values())} - {None}:
            if (provenance := stored_provenance(locate(init))) is not None:
                began_with[provenance["name"]] = init

    def pinned(init: str | None) -> str | None:
        promoted = None if init is None else promoted_unless_path(init)
        return init if promoted is None else began_with.get(init, str(promoted.path))

    modules = {name: module.model_copy(update={"init": pinned(module.init)}) for name, module in job.modules.items()}
    return job.model_copy(update={"init": pinned(job.init), "modules": modules})
