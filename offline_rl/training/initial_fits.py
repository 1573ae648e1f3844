"""What is fitted to the training split once, before the first update: the reward scale and the fallback."""

from collections.abc import Iterator

import torch
from torch import Tensor

from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.learning.supervised import fit_clone, seeded
from offline_rl.learning.worker import TrainableModule
from offline_rl.loading.data_loader import DataLoader
from offline_rl.policy.fallback import Fallback

_MOST_ROWS = 2**17
_RARE_STATES = 0.01


def fit_reward_scales(trainee: TrainableModule, loader: DataLoader) -> None:
    """Also after a warm start, since the new data may have other units."""
    for module in trainee.objective.modules():
        if isinstance(module, RewardScale):
            module.load_state_dict(RewardScale().state_dict())
            if getattr(trainee.algorithm, "normalize_rewards", True):
                module.fit(_targets(loader, "next_obs" in trainee.algorithm.needs))


def _targets(loader: DataLoader, bootstrapped: bool) -> Iterator[tuple[Tensor, Tensor]]:
    reward, discount = ("reward", "discount") if bootstrapped else ("returns", "final_discount")
    for window in loader.every_step():
        known = window["acted"] & window["has_target"]
        yield window[reward][known], window[discount][known]


def fit_fallback(fallback: Fallback, loader: DataLoader, steps: int, seed: int) -> None:
    """`steps` is about how many the data has. Of a long log, a sample is enough."""
    generator = torch.Generator().manual_seed(seed)
    columns: dict[str, list[Tensor]] = {}
    for batch in loader.in_order():
        kept = batch["mask"].cpu() & (torch.rand(len(batch["mask"]), generator=generator) * steps < _MOST_ROWS)
        chunk = {"features": fallback.features(batch["obs"])}
        chunk |= {name: batch[name] for name in ("action", "action_mask") if name in batch}
        for name, values in chunk.items():
            columns.setdefault(name, []).append(values.cpu()[kept])
    rows = {name: torch.cat(chunks) for name, chunks in columns.items()}
    fallback.seen.fit(rows["features"][:, : fallback.size], _RARE_STATES, generator)
    features = fallback.clone_inputs(rows["features"])
    with seeded(seed):
        fit_clone(fallback.clone, features, rows["action"], rows.get("action_mask"))
