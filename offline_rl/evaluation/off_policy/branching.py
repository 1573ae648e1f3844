"""Tests whether a log has several ways to act in one state, which a clone that takes the mean action would blend.

A better fit is no evidence for that: a flow also fits mere noise better, where the mean is the action to take. But
if the actions have one symmetric mode, the logged one is more often near the mean than near another draw (Anderson's
inequality). So a flow names the states in which it has several modes, and the held-out actions there decide.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.batch import Batch
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.evaluation.statistics import Interval, around, margin_of_mean
from offline_rl.models.networks import FlowNetwork
from offline_rl.policy.module_policy import ModulePolicy

_DRAWS = 32
_MIN_EXCESS = 0.05
"""How much nearer draws must be to each other than to their mean. For a Gaussian that is -0.11, for two points 0.35."""
_MIN_SPREAD = 0.1
"""In standard deviations of the actions. Modes that are closer together can be averaged."""


@dataclass(frozen=True)
class Branching:
    """Agreement runs from 0 to 1. It is averaged over an episode's branching steps, and then over episodes."""

    share: float
    """Of the steps, those at which the flow has several modes."""
    clone: Interval
    flow: Interval
    gain: Interval
    """The flow's agreement with the logged actions, less the clone's."""


def _closeness(differences: Tensor) -> Tensor:
    """A Gaussian kernel whose bandwidth is half a unit."""
    return (-2 * differences.square()).exp()


def agreement_at_steps(draws: Tensor, cloned: Tensor, logged: Tensor) -> dict[str, Tensor]:
    """Whether the draws [steps, draws, width] branch, and how close they and the clone's are to the logged actions.

    All are measured along the draws' principal axis, so that noise in other directions cannot hide a gap.
    """
    mean = draws.mean(dim=1, keepdim=True)
    axes = torch.linalg.svd(draws - mean, full_matrices=False).Vh[:, :1]
    positions = ((torch.cat([draws, cloned[:, None], logged[:, None]], dim=1) - mean) * axes).sum(dim=2)
    spread = positions[:, :-2].std(dim=1, correction=0)
    count = draws.shape[1]
    drawn, clone, log = (positions / spread.clamp(min=_MIN_SPREAD)[:, None]).split([count, 1, 1], dim=1)
    among_draws = (_closeness(drawn[:, None] - drawn[:, :, None]).sum(dim=(1, 2)) - count) / (count * (count - 1))
    return {
        "branches": (among_draws - _closeness(drawn).mean(dim=1) > _MIN_EXCESS) & (spread > _MIN_SPREAD),
        "clone": _closeness(clone - log)[:, 0],
        "flow": _closeness(drawn - log).mean(dim=1),
    }


def measure_branching(clone: ModulePolicy, flow: ModulePolicy, log: LoggedEpisodes, tick: Tick) -> Branching | None:
    """None if the flow branches in fewer than two episodes. Both have the same pieces, and `log` gives their chunks."""
    network, generator = flow.network, torch.Generator().manual_seed(0)
    assert isinstance(network, FlowNetwork)
    played = flow.connectors.layout.width * flow.chunk.executed

    def compute(batch: Batch) -> dict[str, Tensor]:
        features = network.trunk(batch["obs"])
        noises = torch.randn(_DRAWS, *batch["action"].shape, generator=generator)
        draws = torch.stack([network.generate(features, noise) for noise in noises], dim=1)
        actions = draws, clone.network(batch["obs"]).greedy(), batch["action"]
        results = agreement_at_steps(*(network.standardize(values)[..., :played] for values in actions))
        if "chunk_mask" in batch:
            results["branches"] &= batch["chunk_mask"][:, flow.chunk.executed - 1]
        return results

    steps = {name: values.double().numpy() for name, values in log.per_step(compute, tick).items()}
    episodes = np.repeat(np.arange(len(log.lengths)), log.lengths)
    counts = np.bincount(episodes, steps["branches"])
    if np.count_nonzero(counts) < 2:
        return None
    of_clone, of_flow = (
        np.bincount(episodes, steps[name] * steps["branches"])[counts > 0] / counts[counts > 0]
        for name in ("clone", "flow")
    )
    return Branching(float(steps["branches"].mean()), _mean(of_clone), _mean(of_flow), _mean(of_flow - of_clone))


def _mean(values: Array) -> Interval:
    return around(float(values.mean()), margin_of_mean(float(values.std(ddof=1)), len(values)))
