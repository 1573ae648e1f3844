"""Action-space checks, networks and loss terms that several algorithms share."""

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Step
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.cures import cure
from offline_rl.episodes.spaces import describe
from offline_rl.errors import InputError
from offline_rl.models.networks import Critics, Networks

_OUTPUT_INIT_RANGE = 3e-3


def require_bounds(algorithm: Algorithm, actions: ActionLayout) -> None:
    if not actions.within_unit_box:
        raise InputError(
            f"{type(algorithm).__name__} needs continuous actions scaled to [-1, 1]. Give the action space finite "
            f"bounds ({cure(action_space=...)} as box:LOW:HIGH), keep the unsquash_actions piece, and leave out "
            "relative_actions."
        )


def require_unmixed(algorithm: Algorithm, actions: ActionLayout) -> None:
    if actions.choices and actions.dimensions:
        raise InputError(
            f"{type(algorithm).__name__} cannot learn actions that mix discrete and continuous parts: "
            f"{describe(actions.space)}. Use iql, marwil or bc."
        )


def require_continuous(algorithm: Algorithm, actions: ActionLayout) -> None:
    if actions.choices:
        raise InputError(
            f"{type(algorithm).__name__} is for continuous actions, but these are {describe(actions.space)}. "
            "Use iql, or bc to copy the log."
        )


def recorded_elements(batch: Batch) -> Tensor:
    """bool, shaped as the batch's continuous `action`: false where a chunk runs past its episode's end."""
    actions = batch["action"]
    if "chunk_mask" not in batch:
        return torch.ones_like(actions, dtype=torch.bool)
    steps: Tensor = batch["chunk_mask"]
    return steps[:, :, None].expand(-1, -1, actions.shape[1] // steps.shape[1]).flatten(1)


def advantage_weights(advantages: Tensor, mean_square: Tensor, beta: float, max_weight: float) -> Tensor:
    """exp(β A / rms(A)), clipped at `max_weight`. `advantages` is [rows], and `mean_square` a scalar."""
    return torch.exp(beta * advantages / (mean_square.sqrt() + 1e-8)).clamp(max=max_weight)


def layer_norm_critics(networks: Networks) -> Critics:
    """Two critics with layer normalisation, which start nearly flat.

    Default weights would give Q steep random slopes, which an actor follows to actions where no data corrects them.
    """
    critics = networks.critics(2, normalised=True)
    for head in critics.heads:
        nn.init.uniform_(head.get_parameter("output.weight"), -_OUTPUT_INIT_RANGE, _OUTPUT_INIT_RANGE)
    return critics


def normalise_q(values: Tensor, scale: RewardScale, step: Step) -> Tensor:
    """Q [rows] divided by its typical magnitude, so that it can be weighed against a cloning term.

    The papers divide by mean |Q|. With the fitted level subtracted that can be near 0, so `span` is added.
    """
    return values / (step.mean(values.abs()) + scale.span + 1e-8)


def smooth_target_actions(actions: Tensor, noise: Tensor, std: float, clip: float) -> Tensor:
    """TD3's target policy smoothing, which keeps targets from exploiting narrow peaks of Q. All [rows, dimensions]."""
    return (actions + (std * noise).clamp(-clip, clip)).clamp(-1, 1)
