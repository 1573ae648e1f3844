"""What is fitted to the training split once, before the first update: reward and action scales, and the fallback."""

from collections.abc import Iterator

import torch
from torch import Tensor

from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.moments import Moments
from offline_rl.learning.supervised import fit_clone, seeded
from offline_rl.learning.worker import TrainableModule
from offline_rl.loading.data_loader import DataLoader
from offline_rl.models.networks import FlowNetwork
from offline_rl.policy.fallback import Fallback

_MAX_FALLBACK_ROWS = 2**17
_RARE_STATE_FRACTION = 0.01


def fit_reward_scales(trainable: TrainableModule, loader: DataLoader) -> None:
    """Resets and fits the objective's reward scales, also after a warm start, as new data may have other units."""
    for module in trainable.objective.modules():
        if isinstance(module, RewardScale):
            module.load_state_dict(RewardScale().state_dict())
            if getattr(trainable.algorithm, "normalize_rewards", True):
                module.fit(_rewards_and_discounts(loader, "next_obs" in trainable.algorithm.needs))


def _rewards_and_discounts(loader: DataLoader, bootstrapped: bool) -> Iterator[tuple[Tensor, Tensor]]:
    reward, discount = ("reward", "discount") if bootstrapped else ("returns", "final_discount")
    for window in loader.every_step():
        valid = window["acted"] & window["has_target"]
        yield window[reward][valid], window[discount][valid]


def fit_action_scales(trainable: TrainableModule, loader: DataLoader) -> None:
    """Fits the moments by which flows standardise actions. Each step of a chunk has its own."""
    flows = [module for module in trainable.objective.modules() if isinstance(module, FlowNetwork)]
    if not flows:
        return
    moments = Moments((flows[0].layout.dimensions,))
    for batch in loader.in_order():
        moments.add(batch["action"][batch["mask"]].cpu())
    for flow in flows:
        flow.set_action_moments(moments.mean, moments.deviation)


def fit_fallback(fallback: Fallback, loader: DataLoader, steps: int, seed: int) -> None:
    """Fits the fallback's novelty test and its clone, on a sample if the log is long. `steps` is the log's length."""
    generator = torch.Generator().manual_seed(seed)
    columns: dict[str, list[Tensor]] = {}
    for batch in loader.in_order(dropout_seed=seed):
        sampled = batch["mask"].cpu() & (
            torch.rand(len(batch["mask"]), generator=generator) * steps < _MAX_FALLBACK_ROWS
        )
        if "chunk_mask" in batch:
            sampled &= batch["chunk_mask"][:, -1].cpu()
        chunk = {"features": fallback.features(batch["obs"])}
        chunk |= {name: batch[name] for name in ("action", "action_mask") if name in batch}
        for name, values in chunk.items():
            columns.setdefault(name, []).append(values.cpu()[sampled])
    rows = {name: torch.cat(chunks) for name, chunks in columns.items()}
    fallback.seen.fit(rows["features"][:, : fallback.size], _RARE_STATE_FRACTION, generator)
    features = fallback.clone_inputs(rows["features"])
    with seeded(seed):
        fit_clone(fallback.clone, features, rows["action"], rows.get("action_mask"))
