"""Fits trained weights to networks with more categories, more actions or other bounds, keeping what they compute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.models.encoders import DefaultEncoder
from offline_rl.models.networks import MIN_ACTION_STD, Critics, FlowNetwork, PolicyNetwork, Trunk, ValueNetwork

_NEW_ACTION_HANDICAP = 3.0
"""A new action's score starts this far below the mean of the known ones, so it is never the best, and rarely drawn."""
_MIN_SPREAD_SCALE = 1e-3
_BOUND_TOLERANCE = 1e-5

State = dict[str, Tensor]


@dataclass(frozen=True)
class Growth:
    """How a module's inputs and actions differ from those that its weights were trained with."""

    inputs: list[tuple[Tensor, int]] | None
    """Per leaf: each feature's earlier position or -1, and the earlier count. None if they are the same."""
    added_choices: list[tuple[int, int]]
    """Per choice: how many values are new before the known ones, and after them."""
    choices: list[int]
    """Per choice: how many values it had."""
    offset: Tensor
    scale: Tensor
    """[dimensions]: a continuous action x, in the network's units, is now `offset + scale * x`."""

    @property
    def resizes(self) -> bool:
        return self.inputs is not None or any(map(any, self.added_choices))

    @property
    def rescales(self) -> bool:
        return bool((self.scale != 1).any() or self.offset.any())

    def for_chunks(self, layout: ActionLayout) -> "Growth":
        """For a network whose layout may hold the actions of several steps."""
        steps = layout.dimensions // max(len(self.scale), 1)
        return replace(self, offset=self.offset.repeat(steps), scale=self.scale.repeat(steps))


def grown_state(model: nn.Module, trained: Mapping[str, Tensor], growth: Growth) -> State:
    """The `trained` state of an objective or a network, changed to fit `model`."""
    state = dict(trained)
    for name, network in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        part = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        if not part or not isinstance(network, PolicyNetwork | ValueNetwork | Critics):
            continue
        heads = [f"heads.{index}" for index in range(len(network.heads))] if isinstance(network, Critics) else ["head"]
        first_layers = [layer for head in heads if f"{(layer := f'{head}.hidden.0')}.weight" in part]
        if growth.inputs is not None:
            _grow_inputs(part, network.trunk, first_layers, growth.inputs)
        if isinstance(network, Critics):
            for layer in first_layers:
                _grow_critic_actions(part, layer, growth.for_chunks(network.layout))
        elif isinstance(network, FlowNetwork) and first_layers:
            _rescale_flow(part, growth.for_chunks(network.layout))
        elif isinstance(network, PolicyNetwork) and first_layers:
            _rescale_policy(part, network, growth.for_chunks(network.layout))
            for key, handicap in (("head.output.weight", 0), ("head.output.bias", _NEW_ACTION_HANDICAP)):
                part[key] = _with_new_choices(part[key], growth, handicap)
        state |= {prefix + key: tensor for key, tensor in part.items()}
    return state


@torch.no_grad()
def zero_input_weights(model: nn.Module, features: Sequence[Tensor]) -> None:
    """Makes every network ignore some features. `features` has a mask for each leaf of the input's vectors."""
    for network in model.modules():
        if not isinstance(network, PolicyNetwork | ValueNetwork | Critics):
            continue
        trunk = network.trunk
        assert isinstance(trunk.encoder, DefaultEncoder)
        masks = [
            mask if (size := trunk.encoder.learned_size(index)) is None else torch.zeros(size, dtype=torch.bool)
            for index, mask in enumerate(features)
        ]
        heads = network.heads if isinstance(network, Critics) else [network.head]
        layers = [head.get_submodule("hidden.0") for head in heads]
        for layer in layers if trunk.memory is None else [*layers, trunk.embedding]:
            layer.get_parameter("weight")[:, torch.cat(masks).nonzero().flatten()] = 0


def _rows_at(rows: Tensor, origins: Tensor) -> Tensor:
    return torch.where(origins[:, None] >= 0, rows[origins], 0)


def _grow_inputs(state: State, trunk: Trunk, first_layers: list[str], inputs: list[tuple[Tensor, int]]) -> None:
    """Moves the rows of embedding tables, and the columns of every layer that reads the encoder's features."""
    encoder = trunk.encoder
    assert isinstance(encoder, DefaultEncoder)
    feature_origins = []
    width = 0
    for index, (origins, count) in enumerate(inputs):
        if (table := f"trunk.encoder.embeddings.{index}.weight") in state:
            state[table] = _rows_at(state[table], origins)
        if (size := encoder.learned_size(index)) is not None:
            origins, count = torch.arange(size), size
        feature_origins.append(torch.where(origins >= 0, width + origins, -1))
        width += count
    for layer in first_layers if trunk.memory is None else [*first_layers, "trunk.embedding"]:
        columns = state[f"{layer}.weight"].T
        state[f"{layer}.weight"] = torch.cat([_rows_at(columns, torch.cat(feature_origins)), columns[width:]]).T


def _with_new_choices(rows: Tensor, growth: Growth, handicap: float) -> Tensor:
    """`rows` begins with one per known value of each choice. A new value gets their mean, less `handicap`."""
    *by_choice, rest = rows.split([*growth.choices, len(rows) - sum(growth.choices)])
    parts = []
    for known, (before, after) in zip(by_choice, growth.added_choices, strict=True):
        new = known.mean(dim=0, keepdim=True) - handicap
        parts += [*[new] * before, known, *[new] * after]
    return torch.cat([*parts, rest])


def _grow_critic_actions(state: State, layer: str, growth: Growth) -> None:
    """The layer's inputs end with the choices, one-hot, and then the continuous dimensions."""
    columns = state[f"{layer}.weight"].T
    sizes = [sum(growth.choices), len(growth.scale)]
    features, choices, continuous = columns.split([len(columns) - sum(sizes), *sizes])
    if growth.rescales:
        # An action that was constant had the scale 0, and told the critic nothing.
        continuous = torch.where(growth.scale[:, None] > 0, continuous / growth.scale[:, None], 0)
        state[f"{layer}.bias"] = state[f"{layer}.bias"] - growth.offset @ continuous
    state[f"{layer}.weight"] = torch.cat([features, _with_new_choices(choices, growth, 0), continuous]).T


def _rescale_flow(state: State, growth: Growth) -> None:
    state["action_mean"] = growth.offset + growth.scale * state["action_mean"]
    state["action_std"] = torch.where(growth.scale > 0, growth.scale * state["action_std"], MIN_ACTION_STD)


def _rescale_policy(state: State, policy: PolicyNetwork, growth: Growth) -> None:
    if not growth.rescales and "mean_range" not in state:
        return
    dimensions, first = len(growth.scale), sum(growth.choices)
    earlier = state.pop("mean_range", torch.tensor([[-1.0], [1.0]])).clamp(-1, 1)
    low, high = ends = growth.offset + growth.scale * earlier
    weight, bias = state["head.output.weight"].clone(), state["head.output.bias"].clone()
    log_scale = growth.scale.clamp(min=_MIN_SPREAD_SCALE).log()
    if policy.squashed:
        for dimension in (ends.abs().amax(dim=0) > 1 + _BOUND_TOLERANCE).nonzero().flatten().tolist():
            ends[:, dimension], slope, intercept = _clipped_tanh(*ends[:, dimension].tolist())
            weight[first + dimension] *= slope
            bias[first + dimension] = slope * bias[first + dimension] + intercept
        state["mean_range"] = ends
        bias[first + dimensions :] += log_scale
    else:
        weight[first:] *= (high - low)[:, None] / 2
        bias[first:] = (high + low) / 2 + (high - low) / 2 * bias[first:]
        if "log_std" in state:
            state["log_std"] = state["log_std"] + log_scale
    state["head.output.weight"], state["head.output.bias"] = weight, bias


def _clipped_tanh(low: float, high: float) -> tuple[Tensor, float, float]:
    """Approximates a tanh onto [low, high] that is clipped to [-1, 1], which a squashed policy cannot express.

    Returns the range of another tanh, and the least-squares slope and intercept of its input.
    """
    start, stop = max(low, -1), min(high, 1)
    if start >= stop:
        # Every action would sit at one bound, where no gradient could move it.
        return torch.tensor([-1.0, 1.0]), 1, 0
    outputs = torch.linspace(-0.95, 0.95, 39, dtype=torch.float64)
    actions = (stop + start) / 2 + (stop - start) / 2 * outputs
    old_inputs, inputs = ((2 * actions - high - low) / (high - low)).atanh(), outputs.atanh()
    centred = old_inputs - old_inputs.mean()
    slope = float(centred @ inputs / (centred @ centred))
    return torch.tensor([start, stop]), slope, float(inputs.mean() - slope * old_inputs.mean())
