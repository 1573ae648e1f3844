"""Warm starts: initialises a module from one that an earlier run trained."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Objective
from offline_rl.config.job import Job, ModuleSettings
from offline_rl.connectors.action_chunk import ActionChunk
from offline_rl.connectors.action_layout import added_choices
from offline_rl.connectors.action_pieces import UnsquashActions, covers, rescaling
from offline_rl.connectors.agent_mapping import matches
from offline_rl.connectors.feature_kinds import as_vector, is_embedded, is_image
from offline_rl.connectors.input_growth import load_input_pieces
from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.connectors.observation_pieces import MeanStdFilter
from offline_rl.episodes.source_table_naming import TableNaming
from offline_rl.episodes.spaces import leaves, to_leaves
from offline_rl.errors import InputError, warn
from offline_rl.formatting import listing
from offline_rl.fs.paths import locate
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.loading.data_loader import DataLoader
from offline_rl.models.networks import FlowNetwork, PolicyNetwork
from offline_rl.models.weight_growth import Growth, grown_state, zero_input_weights
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.saving import load_policy, stored_provenance
from offline_rl.registry.promoted_policies import folder_named_by
from offline_rl.runs.writer import checkpoint_folder


@dataclass(frozen=True)
class WarmStart:
    init: str
    module: ModulePolicy
    name: str
    """The module's name in the earlier run."""
    state: TrainingState | None
    """That run's training state at the policy's update, if it has one for this module."""

    def target_state(self, connectors: Connectors) -> dict[str, Tensor] | None:
        """The earlier run's fitted state for the target pieces, if it had the same pieces and that still fits."""
        specs = [piece.spec() for piece in connectors.learner]
        if self.state is None or self.state.progress.modules[self.name].target_pieces != specs:
            return None
        state = self.state.tensors_under(self.name, "targets")
        return None if _misfits(state, connectors.learner) else state

    def load_pieces(self, connectors: Connectors, naming: TableNaming) -> Growth:
        """Loads the input and action pieces, and returns how the networks' inputs and actions have grown."""
        source = self.module.connectors
        try:
            inputs = load_input_pieces(source, self.module.spaces.naming, connectors, naming)
            connectors.module_to_env.load_state_dict(source.module_to_env.state_dict())
            if inputs is not None and self.module.model.encoder is not None:
                raise InputError("its own encoder has a fixed input")
            added = added_choices(source.layout, connectors.layout)
        except (InputError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{self.init} cannot grow to this dataset's spaces, since {error}. Train without init."
            ) from None
        return Growth(inputs, added, source.layout.choices, *self._action_rescaling(connectors))

    def _action_rescaling(self, connectors: Connectors) -> tuple[Tensor, Tensor]:
        for source, piece in zip(self.module.connectors.module_to_env, connectors.module_to_env, strict=True):
            if isinstance(source, UnsquashActions) and isinstance(piece, UnsquashActions):
                if not covers(piece, source):
                    warn(f"This dataset's action bounds do not cover those of {self.init}, whose actions are clipped.")
                return rescaling(source, piece)
        return torch.zeros(connectors.layout.dimensions), torch.ones(connectors.layout.dimensions)

    def head_obstacle(self, policy: PolicyNetwork) -> str | None:
        """Why the earlier policy's head cannot serve this one, or None if it can."""
        if self.module.is_flow != isinstance(policy, FlowNetwork):
            return "only one of the two is a flow"
        if self.module.network.layout.dimensions != policy.layout.dimensions:
            return "their action chunks differ in length"
        return None

    def load_into(self, objective: Objective, algorithm: str, growth: Growth, chunk: ActionChunk) -> None:
        """Loads every network if the earlier run used the same algorithm, and otherwise only the policy."""
        if obstacle := self.head_obstacle(objective.policy):
            warn(
                f"The policy takes only the pieces, the encoder and the memory of {self.init}, since {obstacle}. "
                "It learns its actions afresh."
            )
            trunk = self.module.network.trunk.state_dict(prefix="trunk.")
            objective.policy.load_state_dict(grown_state(objective.policy, trunk, growth), strict=False)
        elif (
            self.state is not None
            and self.state.progress.modules[self.name].algorithm == algorithm
            # Critics take the actions that are executed.
            and self.module.chunk.executed == chunk.executed
        ):
            try:
                state = grown_state(objective, self.state.tensors_under(self.name, "objective"), growth)
                if growth.resizes and (misfits := _misfits(state, objective)):
                    warn(
                        f"These weights of {self.init} do not fit the new spaces, and start afresh: {listing(misfits)}."
                    )
                    state = {key: tensor for key, tensor in state.items() if key not in misfits}
                # A setting may add or remove a trained value, as CQL's multiplier.
                objective.load_state_dict(state, strict=False)
            except RuntimeError as error:
                raise InputError(f"The networks of init do not fit this algorithm's settings: {error}") from None
            return
        elif isinstance(self.module.network, FlowNetwork):
            for name, flow in objective.named_children():
                if isinstance(flow, FlowNetwork):
                    self._copy_flow(self.module.network, flow, name, growth)
        else:
            _copy_policy(self.module.network, objective.policy, growth)
        for target, source, *_ in objective.target_pairs:
            target.load_state_dict(source.state_dict())

    def refit_constant_columns(self, objective: Objective, loader: DataLoader) -> None:
        """The filters zero a column that was constant. If it now varies it is let through, at first to zero weights."""
        pieces = loader.spec.connectors.env_to_module
        inherited = deepcopy(pieces.state_dict())
        has_changed = False
        for index, piece in enumerate(pieces):
            if isinstance(piece, MeanStdFilter):
                has_changed |= piece.refit_constant_columns(partial(loader.every_step, index))
        if not has_changed:
            return
        # Later pieces may move or repeat a column, so its features are found by comparing the network's inputs.
        refitted, after = deepcopy(pieces.state_dict()), _input_magnitudes(loader)
        pieces.load_state_dict(inherited)
        before = _input_magnitudes(loader)
        pieces.load_state_dict(refitted)
        has_own_encoder = self.module.model.encoder is not None
        if not has_own_encoder:
            zero_input_weights(objective, [(old == 0) & (new > 0) for old, new in zip(before, after, strict=True)])
        if has_own_encoder or any(((old > 0) & (new != old)).any() for old, new in zip(before, after, strict=True)):
            warn(
                f"Columns that were constant for {self.init} now vary, and reach its own encoder or piece. "
                "Its actions may differ until it has learned them."
            )

    def _copy_flow(self, source: FlowNetwork, flow: FlowNetwork, name: str, growth: Growth) -> None:
        """A one-step head gives the whole way from the noise to the action, and any other gives a velocity."""
        state = grown_state(flow, source.state_dict(), growth)
        if (source.steps == 1) != (flow.steps == 1):
            warn(
                f"The {name} network takes only the pieces, the encoder and the memory of {self.init}, since only one "
                "of the two acts in a single step. It learns its actions afresh."
            )
            state = {key: tensor for key, tensor in state.items() if not key.startswith("head.")}
        flow.load_state_dict(state, strict=False)


def _input_magnitudes(loader: DataLoader) -> list[Tensor]:
    """For each leaf of the network's input, each feature's absolute sum over the data. Images and ids have none."""
    connectors = loader.spec.connectors
    space = connectors.network_spaces.observation
    inputs = leaves(space, "obs")
    sums = {name: torch.zeros(1, dtype=torch.float64) for name in inputs}
    for window in loader.every_step(len(connectors.input_stages)):
        for name, values in to_leaves(space, window["obs"], "obs").items():
            if not is_image(inputs[name]) and not is_embedded(inputs[name], connectors.setup.one_hot_up_to):
                sums[name] = sums[name] + as_vector(inputs[name], values)[window["mask"]].abs().sum(dim=0).cpu()
    return list(sums.values())


def _misfits(state: Mapping[str, Tensor], module: nn.Module) -> list[str]:
    return [key for key, tensor in module.state_dict().items() if key in state and state[key].shape != tensor.shape]


def _copy_policy(source: PolicyNetwork, policy: PolicyNetwork, growth: Growth) -> None:
    """Squashed and plain policies parametrise their standard deviation differently, so that is not copied across."""
    state = dict(source.state_dict())
    if policy.squashed != source.squashed:
        state.pop("log_std", None)
        for key in ("head.output.weight", "head.output.bias"):
            shared = state[key][: sum(source.layout.choices) + source.layout.dimensions]
            spread = policy.state_dict()[key][sum(policy.layout.choices) + policy.layout.dimensions :]
            state[key] = torch.cat([shared, spread])
    policy.load_state_dict(grown_state(policy, state, growth), strict=False)


def find_warm_start(name: str, settings: ModuleSettings, agents: list[str], allow: Collection[str]) -> WarmStart:
    """Loads the module of `settings.init` that acted for these agents of the dataset. A frozen one may have none."""
    assert settings.init is not None
    if settings.model is not None or settings.connectors is not None:
        raise InputError(f"modules.{name} takes its model and connectors from init. Remove its own.")
    policy = load_policy(settings.init, allow=allow)
    policy_agents = [agent for module in policy.modules.values() for agent in module.agents]
    agents = agents or [agent for agent in policy_agents if matches(agent, settings.agents)]
    sources = list(policy.modules) if len(policy.modules) == 1 else list(policy.mapping.to_modules(agents))
    if not sources:
        raise InputError(f"Neither the dataset nor {settings.init} has an agent that matches modules.{name}.")
    if len(sources) > 1:
        raise InputError(
            f"The agents of modules.{name} have different modules in {settings.init}: {', '.join(sources)}."
        )
    module = policy.modules[sources[0]]
    module.agents = agents or module.agents

    init_folder = locate(settings.init)
    candidates = (init_folder, checkpoint_folder(init_folder, policy.updates))
    folder = next((candidate for candidate in candidates if TrainingState.is_in(candidate)), None)
    state = None if folder is None or settings.frozen else TrainingState.load(folder)
    if state is not None and sources[0] not in state.progress.modules:
        state = None
    return WarmStart(settings.init, module, sources[0], state)


def with_pinned_policies(job: Job, resumed: Mapping[str, Any] | None) -> Job:
    """The job with each `init` that is the name of a promoted policy or of a run replaced by its folder.

    `resumed` is the stored job of the run that it resumes. A bare name then means the version that the run began with.
    """
    began_with = {}
    if resumed is not None:
        for init in {resumed["init"], *(module["init"] for module in resumed["modules"].values())} - {None}:
            if (provenance := stored_provenance(locate(init))) is not None:
                began_with[provenance["name"]] = init

    def pinned(init: str | None) -> str | None:
        folder = None if init is None else folder_named_by(init)
        return init if folder is None else began_with.get(init, str(folder))

    modules = {name: module.model_copy(update={"init": pinned(module.init)}) for name, module in job.modules.items()}
    return job.model_copy(update={"init": pinned(job.init), "modules": modules})
