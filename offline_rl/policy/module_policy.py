"""One module's connectors and network, acting on live trajectories."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from offline_rl.connectors.action_pieces import ChooseAction, ClipActions, OutputWindow
from offline_rl.connectors.module_pipelines import Connectors, run_stages, total_context
from offline_rl.connectors.window import Window, nested_window
from offline_rl.episodes.episode import find_action_mask, flat_mask
from offline_rl.episodes.infos import info_leaves
from offline_rl.episodes.source_table_naming import TableNaming
from offline_rl.episodes.spaces import (
    AgentSpaces,
    Array,
    Leaf,
    categories,
    category_counts,
    describe,
    from_leaves,
    leaves,
    map_values,
    shape_of,
    to_leaves,
)
from offline_rl.episodes.validation import as_leaf_values, finite_numbers, first_row, stored_dtype, tensor_dtype
from offline_rl.errors import InputError, warn
from offline_rl.models.distributions import ActionDistribution
from offline_rl.models.networks import FlowNetwork, PolicyNetwork
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.action_queue import ActionQueue
from offline_rl.policy.actor_protocol import ActorInput, Decision
from offline_rl.policy.clipped_distribution import ClippedDistribution, network_action_bounds
from offline_rl.policy.exploration import Exploration, ExploringDistribution
from offline_rl.policy.fallback import Fallback, SwitchedDistribution


@dataclass(frozen=True)
class PolicyState:
    """What a policy remembers of one trajectory. It has a fixed size, and acting returns a new one."""

    steps: int
    history: dict[str, Array]
    """The last steps, as far back as the connectors' look-back."""
    memory: Tensor | None
    queue: dict[str, Tensor] = field(default_factory=dict)
    """The actions of the current chunk that are yet to be played."""


class ModulePolicy(nn.Module):
    def __init__(
        self,
        connectors: Connectors,
        network: PolicyNetwork,
        model: ModelSettings,
        naming: TableNaming,
        masked: bool,
        with_fallback: bool = False,
    ) -> None:
        super().__init__()
        self.connectors = connectors
        self.network = network
        self.model = model
        self.fallback = Fallback(connectors) if with_fallback else None
        self.masked = masked
        """Whether its training data had action masks."""
        setup = connectors.setup
        self.spaces = AgentSpaces(setup.observation_space, setup.action_space, naming)
        self.agents = list(setup.agents)
        self.chunk = setup.chunk
        self.queue = ActionQueue(self.spaces.action, self.chunk.executed)
        self._observation_leaves = leaves(self.spaces.observation, "obs")
        self._action_leaves = leaves(self.spaces.action, "action")
        self._choices = category_counts(self.spaces.action)
        self._info_shapes = {name: setup.columns[name] for piece in connectors.env_to_module for name in piece.reads}
        column_types: dict[str, tuple[Any, tuple[int, ...]]] = {
            **{name: (tensor_dtype(leaf), shape_of(leaf)) for name, leaf in self.spaces.columns().items()},
            **{name: (np.float32, shape) for name, shape in self._info_shapes.items()},
            "reward": (np.float32, ()),
            "mask": (bool, ()),
            "step": (np.int32, ()),
            "agent": (np.int32, ()),
        }
        look_back, _ = total_context(connectors.input_stages)
        memory = network.trunk.memory
        self.initial_state = PolicyState(
            0,
            {name: np.zeros((look_back, *shape), dtype) for name, (dtype, shape) in column_types.items()},
            None if memory is None else torch.zeros(memory.state_shape),
            self.queue.initial,
        )

    @property
    def is_flow(self) -> bool:
        return isinstance(self.network, FlowNetwork)

    @property
    def has_density(self) -> bool:
        """Whether it can say how probable one step's action is."""
        return not self.is_flow and self.chunk.length == 1

    @property
    def samples(self) -> bool:
        """Whether it draws its actions, unless it is told otherwise."""
        choosers = (piece for piece in self.connectors.module_to_env if isinstance(piece, ChooseAction))
        return self.is_flow or any(piece.sample for piece in choosers)

    @property
    def _clips(self) -> bool:
        """Whether a drawn action can lie beyond a bound, and is then clipped."""
        has_numbers = self.has_density and self.connectors.layout.dimensions > 0
        is_gaussian = has_numbers and (not self.network.squashed or self.fallback is not None)
        return is_gaussian and any(isinstance(piece, ClipActions) for piece in self.connectors.module_to_env)

    @cached_property
    def action_bounds(self) -> tuple[Tensor, Tensor]:
        """Of packed actions, as the network sees them. The pieces must be fitted."""
        return network_action_bounds(self.connectors)

    @torch.no_grad()
    def decide(self, inputs: Sequence[ActorInput], sample: bool | None, explore: float = 0) -> list[Decision]:
        if explore and self.chunk.length > 1:
            raise InputError("explore replaces single actions, but this policy predicts chunks of them.")
        states = [self._state_of(actor_input) for actor_input in inputs]
        columns = self._append_step(inputs, states)
        # Drawn at every step, so that a row's noise does not depend on which others share its batch.
        width = self.connectors.chunk_layout.width
        noise = np.stack([actor_input.rng.standard_normal(width, np.float32) for actor_input in inputs])
        steps = torch.tensor([state.steps for state in states])
        output: dict[str, Any] = {}
        memory = None
        # Within a chunk, the network runs only for the sake of its memory.
        if not self.queue.initial or self.initial_state.memory is not None or self.queue.is_due(steps).any():
            output, memory = self._predict(inputs, states, columns, torch.from_numpy(noise), sample, explore)
        queues = {name: torch.stack([state.queue[name] for state in states]) for name in self.queue.initial}
        if queues:
            action, queues = self.queue.advance(output.get("action"), queues, steps)
            output = {"action": action}
        actions = self._environment_actions(output["action"])
        for name, values in actions.items():
            columns[name][:, -1] = values
        sampled = map_values(lambda leaf: leaf[:, 0].numpy(), output.get("sampled_action", output["action"]))
        log_probs = output["action_logp"][:, 0].tolist() if "action_logp" in output else [None] * len(states)
        return [
            Decision(
                action=self._action_at(actions, row),
                log_prob=log_probs[row],
                state=PolicyState(
                    state.steps + 1,
                    {name: column[row, 1:] for name, column in columns.items()},
                    None if memory is None else memory[row],
                    {name: queue[row] for name, queue in queues.items()},
                ),
                sampled_action=map_values(lambda leaf, row=row: leaf[row], sampled),
            )
            for row, state in enumerate(states)
        ]

    def _predict(
        self,
        inputs: Sequence[ActorInput],
        states: Sequence[PolicyState],
        columns: dict[str, Array],
        noise: Tensor,
        sample: bool | None,
        explore: float,
    ) -> tuple[dict[str, Any], Tensor | None]:
        """The columns that the action pieces leave, and the next memory."""
        memories = [state.memory for state in states if state.memory is not None]
        exploration = None
        if explore:
            exploration = Exploration(explore, torch.tensor([row.rng.random() < explore for row in inputs]))
        window, memory = self._window(columns, inputs, states), torch.stack(memories) if memories else None
        output, memory = self.forward_window(window, memory, self._action_masks(inputs), noise, sample, exploration)
        return output.columns, memory

    def forward_window(
        self,
        window: Window,
        memory: Tensor | None,
        action_mask: Tensor | None,
        noise: Tensor,
        sample: bool | None,
        exploration: Exploration | None = None,
    ) -> tuple[OutputWindow, Tensor | None]:
        """Runs the pieces and the network on a window that ends with the current step. ONNX export traces this.

        The output has a step for each action that is executed before the next prediction.
        """
        processed = run_stages(self.connectors.input_stages, window)
        observations = map_values(
            lambda leaf: leaf[:, 0].float() if leaf.is_floating_point() else leaf[:, 0], processed["obs"]
        )
        features, memory = self.network.trunk.step(observations, memory)
        if self.chunk.executed > 1:
            processed = processed.held(self.chunk.executed)
        output = OutputWindow(
            {name: column for name, column in processed.columns.items() if name != "action"}, self.agents
        )
        samples, layout = self.samples if sample is None else sample, self.connectors.layout
        unclipped = self.distribution(observations, features, action_mask)
        distribution = (
            ClippedDistribution(unclipped, layout, self.action_bounds) if samples and self._clips else unclipped
        )
        output.distribution, output.noise, output.has_density = distribution, noise, self.has_density
        output.sample = samples if self.is_flow else sample
        if exploration is not None:
            output.distribution = ExploringDistribution(
                distribution, samples, self.has_density, layout, action_mask, exploration
            )
            output.sample = True
        for piece in self.connectors.module_to_env:
            piece.forward(output)
        if "action" not in output:
            raise InputError("The module_to_env pipeline chooses no action. Add the choose_action piece.")
        return output, memory

    def distribution(
        self, observations: Any, features: Tensor, action_mask: Tensor | None
    ) -> ActionDistribution | SwitchedDistribution:
        """The deployed policy's action distribution, fallback included, from the network's input and trunk features."""
        learned = self.network.distribution(features, action_mask)
        return learned if self.fallback is None else self.fallback.forward(observations, action_mask, learned)

    def _state_of(self, actor_input: ActorInput) -> PolicyState:
        state = self.initial_state if actor_input.state is None else actor_input.state
        if (
            not isinstance(state, PolicyState)
            or state.history["mask"].shape != self.initial_state.history["mask"].shape
            or [queue.shape for queue in state.queue.values()] != [queue.shape for queue in self.queue.initial.values()]
        ):
            raise InputError("state must be None at an episode's start, and after that what act() last returned.")
        return state

    def _append_step(self, inputs: Sequence[ActorInput], states: Sequence[PolicyState]) -> dict[str, Array]:
        """Each trajectory's history with the current step appended, laid out as the learner gathers it."""
        columns = {
            name: np.zeros((len(states), len(past) + 1, *past.shape[1:]), past.dtype)
            for name, past in self.initial_state.history.items()
        }
        for row, (actor_input, state) in enumerate(zip(inputs, states, strict=True)):
            if len(state.history["mask"]):
                for name, past in state.history.items():
                    columns[name][row, :-1] = past
                if state.steps and actor_input.reward is not None:
                    columns["reward"][row, -2] = finite_numbers(actor_input.reward, (), "The reward")
            if self._info_shapes and actor_input.info:
                for name, value in info_leaves(actor_input.info):
                    if name in self._info_shapes:
                        columns[name][row, -1] = finite_numbers(value, self._info_shapes[name], name)
        observations = [to_leaves(self.spaces.observation, actor_input.observation, "obs") for actor_input in inputs]
        for name, leaf in self._observation_leaves.items():
            columns[name][:, -1] = _validated_leaf(name, leaf, [observation[name] for observation in observations])
        columns["mask"][:, -1] = True
        columns["step"][:, -1] = [state.steps for state in states]
        columns["agent"][:, -1] = [
            self.agents.index(actor_input.agent) if actor_input.agent in self.agents else -1 for actor_input in inputs
        ]
        return columns

    def _window(self, columns: dict[str, Array], inputs: Sequence[ActorInput], states: Sequence[PolicyState]) -> Window:
        """Omits columns that the caller did not pass, so that a piece that reads one fails instead of seeing zeros."""
        missing = set(self._info_shapes) if any(actor_input.info is None for actor_input in inputs) else set()
        if any(state.steps and actor_input.reward is None for actor_input, state in zip(inputs, states, strict=True)):
            missing.add("reward")
        # Copies, or a piece that works in place would change the history.
        tensors = {name: torch.tensor(column) for name, column in columns.items() if name not in missing}
        return nested_window(tensors, self.spaces, self.agents)

    def _action_masks(self, inputs: Sequence[ActorInput]) -> Tensor | None:
        if not self._choices:
            return None
        masks = None
        for row, actor_input in enumerate(inputs):
            raw_mask = actor_input.action_mask
            if raw_mask is None:
                raw_mask = find_action_mask(actor_input.observation, actor_input.info)
            if raw_mask is None:
                if self.masked and actor_input.info is None:
                    raise InputError(
                        "This policy was trained with action masks, but got none. Pass action_mask= or info=. "
                        "To allow every action, pass a mask of ones."
                    )
                # An environment may leave the mask out of its info at steps where every action is allowed.
                if self.masked:
                    warn("This policy was trained with action masks, but info has none, so every action is allowed.")
                continue
            mask = flat_mask(raw_mask)
            if len(mask) != sum(self._choices):
                raise InputError(
                    f"The action mask has {len(mask)} flags, but there are {sum(self._choices)} discrete values."
                )
            if not all(choice_mask.any() for choice_mask in np.split(mask, np.cumsum(self._choices)[:-1])):
                raise InputError("The action mask allows no action.")
            if masks is None:
                masks = np.ones((len(inputs), len(mask)), bool)
            masks[row] = mask
        return None if masks is None else torch.from_numpy(masks)

    def _environment_actions(self, action: Any) -> dict[str, Array]:
        arrays = {}
        for name, tensor in to_leaves(self.spaces.action, action, "action").items():
            dtype = stored_dtype(self._action_leaves[name])
            rounded = tensor.round() if tensor.is_floating_point() and dtype.kind != "f" else tensor
            arrays[name] = rounded[:, 0].numpy().astype(dtype)
        return arrays

    def _action_at(self, actions: dict[str, Array], row: int) -> Any:
        values = {
            name: int(actions[name][row]) if isinstance(leaf, Discrete) else np.array(actions[name][row])
            for name, leaf in self._action_leaves.items()
        }
        return from_leaves(self.spaces.action, values, "action")


def _validated_leaf(name: str, leaf: Leaf, values: Sequence[Any]) -> Array:
    """Checks one leaf of each trajectory's observation against its space, and stacks them: [trajectories, *shape]."""
    array = as_leaf_values(name, leaf, values, lambda row: "this step")
    shape = shape_of(leaf)
    if array.shape[1:] != shape and (array[0].size != 1 or np.prod(shape) != 1):
        hint = " For several observations, use act_batch." if array.shape[2:] == shape else ""
        raise InputError(f"{name} has shape {array.shape[1:]}, but the policy was trained on {describe(leaf)}.{hint}")
    array = array.reshape(len(array), *shape)
    invalid = ~np.isfinite(array)
    if not isinstance(leaf, Box):
        counts, starts = (per_element.reshape(shape) for per_element in categories(leaf))
        invalid = (array < starts) | (array >= starts + counts)
    if (row := first_row(invalid)) is not None:
        raise InputError(f"{name} is {array[row]}, which is NaN, infinite or outside {describe(leaf)}.")
    return array
