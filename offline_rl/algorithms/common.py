"""What several algorithms have in common."""

import torch
from torch import Tensor

from offline_rl.algorithms.base import Algorithm
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.spaces import describe
from offline_rl.errors import InputError


def require_bounds(algorithm: Algorithm, actions: ActionLayout) -> None:
    if not actions.within_unit_box:
        raise InputError(
            f"{type(algorithm).__name__} needs continuous actions scaled to [-1, 1]. Give the action space finite "
            "bounds (--action-space box:LOW:HIGH), and keep the unsquash_actions piece."
        )


def require_continuous(algorithm: Algorithm, actions: ActionLayout) -> None:
    if actions.choices:
        raise InputError(
            f"{type(algorithm).__name__} is for continuous actions, but these are {describe(actions.space)}. Use iql."
        )
    require_bounds(algorithm, actions)


def advantage_weights(advantages: Tensor, mean_square: Tensor, beta: float, max_weight: float) -> Tensor:
    """[rows] from advantages [rows] and their scalar mean square."""
    return torch.exp(beta * advantages / (mean_square.sqrt() + 1e-8)).clamp(max=max_weight)


def smoothed(actions: Tensor, noise: Tensor, deviation: float, most: float) -> Tensor:
    """TD3's target action: moved by clipped noise, so that no narrow peak of Q is believed. All [rows, dimensions]."""
    return (actions + (deviation * noise).clamp(-most, most)).clamp(-1, 1)
