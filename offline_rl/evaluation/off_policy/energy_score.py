"""The energy score, by which policies that have no density are compared with logged actions."""

import numpy as np
import torch
from torch import Tensor

from offline_rl.algorithms.common import recorded_elements
from offline_rl.connectors.batch import Batch
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.policy.module_policy import ModulePolicy

_DRAWS = 16


def energy_scores(draws: Tensor, logged: Tensor) -> Tensor:
    """E|x - a| - E|x - x'| / 2 for each step, from draws x [steps, samples, width] and logged actions a [steps, width].

    A proper scoring rule that needs no density: it is lowest for the log's own distribution.
    """
    samples = draws.shape[1]
    to_logged = (draws - logged[:, None]).square().sum(dim=2).sqrt().mean(dim=1)
    apart = torch.cdist(draws, draws).sum(dim=(1, 2)) / max(samples * (samples - 1), 1)
    return to_logged - apart / 2


def scores_of_clones(clone: ModulePolicy, flow: ModulePolicy, log: LoggedEpisodes, tick: Tick) -> Array:
    """[2, episodes]: the mean energy scores of the clone's action with Gaussian noise, and of the flow's draws.

    That noise has the size of the clone's errors on these episodes, since its own spread may not have settled. Both
    modules have the same pieces, and `log` gives their chunks, of which the executed part counts.
    """
    generator = torch.Generator().manual_seed(0)
    bounds = flow.connectors.chunk_layout.bounds()
    executed = flow.connectors.layout.width * flow.chunk.executed

    def clone_errors(batch: Batch) -> dict[str, Tensor]:
        recorded = recorded_elements(batch)
        errors = clone.network(batch["obs"]).greedy() - batch["action"]
        return {"squares": errors.square() * recorded, "recorded": recorded}

    sums = {name: values.sum(dim=0) for name, values in log.per_step(clone_errors, lambda share: tick(0)).items()}
    deviation = (sums["squares"] / sums["recorded"].clamp(min=1)).sqrt()

    def scores(batch: Batch) -> dict[str, Tensor]:
        # Both get the same noise, so that much of the chance cancels.
        noises = torch.randn(_DRAWS, *batch["action"].shape, generator=generator)
        distribution, recorded = flow.network(batch["obs"]), recorded_elements(batch)
        of_clone = clone.network(batch["obs"]).greedy() + deviation * noises
        of_flow = torch.stack([distribution.sample(noise)[0] for noise in noises])
        logged = (batch["action"] * recorded)[:, :executed]
        draws = ((actions.clamp(*bounds) * recorded)[..., :executed] for actions in (of_clone, of_flow))
        return {"scores": torch.stack([energy_scores(actions.transpose(0, 1), logged) for actions in draws], dim=1)}

    by_step = log.per_step(scores, tick)["scores"].double().numpy()
    return np.asarray(np.add.reduceat(by_step, np.cumsum(log.lengths) - log.lengths).T / log.lengths)
