"""Action-space checks and loss terms that several algorithms share."""

import torch
from torch import Tensor

from offline_rl.algorithms.base import Algorithm
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.cures import cure
from offline_rl.episodes.spaces import describe
from offline_rl.errors import InputError


def require_bounds(algorithm: Algorithm, actions: ActionLayout) -> None:
    if not actions.within_unit_box:
        raise InputError(
            f"{type(algorithm).__name__} needs continuous actions scaled to [-1, 1]. Give the action space finite "
            f"bounds ({cure(action_space=...)} as box:LOW:HIGH), and keep the unsquash_actions piece."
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
            f"{type(algorithm).__name__} is for continuous actions, but these are {describe(actions.space)}. Use iql."
        )
    require_bounds(algorithm, actions)


def advantage_weights(advantages: Tensor, mean_square: Tensor, beta: float, max_weight: float) -> Tensor:
    """exp(β A / rms(A)), clipped at `max_weight`. `advantages` is [rows], and `mean_square` a scalar."""
    return torch.exp(beta * advantages / (mean_square.sqrt() + 1e-8)).clamp(max=max_weight)


def smooth_target_actions(actions: Tensor, noise: Tensor, std: float, clip: float) -> Tensor:
    """TD3's target policy smoothing, which keeps targets from exploiting narrow peaks of Q. All [rows, dimensions]."""
    return (actions + (std * noise).clamp(-clip, clip)).clamp(-1, 1)
