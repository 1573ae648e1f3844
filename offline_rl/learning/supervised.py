"""Fits small auxiliary models, such as the estimators' and behaviour clones, with the learner that trains policies."""

import copy
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.connectors.batch import Batch
from offline_rl.learning.learner import Learner
from offline_rl.models.behaviour_clone import BehaviourClone

CPU = torch.device("cpu")
_MAX_CHUNK_BYTES = 64 * 2**20
_CLONE_LEARNING_RATE = 5e-3
_CLONE_WEIGHT_DECAY = 0.3
_CLONE_BATCH_SIZE = 256
_CLONE_EPOCHS = 30
_MIN_CLONE_UPDATES = 100
_MAX_CLONE_UPDATES = 1000
_VALIDATE_EVERY = 50
_MAX_VALIDATION_ROWS = 4096
_PATIENCE = 4


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's CPU generator and enables gradients for the block, without disturbing a run that is under way."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


class AdamSettings(NamedTuple):
    learning_rate: float
    schedule: Literal["cosine", "constant"] = "cosine"
    max_gradient_norm: float | None = None


def fit(
    objective: Objective,
    draw_batch: Callable[[], Batch],
    updates: int,
    settings: AdamSettings,
    device: torch.device,
    seconds: float = math.inf,
) -> Generator[int]:
    """Trains on the device, and yields the number of updates done. Batches and the fitted model are on the CPU.

    It yields at least after the first update, and after every `_VALIDATE_EVERY` more. If the updates would take longer
    than `seconds`, the schedule speeds up to end by then; otherwise the clock has no effect.
    """
    learner = Learner(objective.to(device), settings, planned_updates=updates, seed=0)
    advance = _traced_updates(learner, draw_batch, device) if _replays_graphs(device) else None
    started = time.monotonic()
    done = 0
    try:
        while True:
            # Negative for the first half of `seconds`, so that a fit which is on time does not depend on the clock.
            clock_progress = 2 * (time.monotonic() - started) / seconds - 1 if done else 0
            learner.updates = max(done, int(clock_progress * updates))
            if learner.updates >= updates:
                break
            if advance is None:
                learner.update(draw_batch())
                done += 1
            else:
                done += advance(min(updates - learner.updates, _VALIDATE_EVERY - (done - 1) % _VALIDATE_EVERY))
            yield done
    finally:
        objective.zero_grad()
        objective.to(CPU)


def _replays_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _traced_updates(learner: Learner, draw_batch: Callable[[], Batch], device: torch.device) -> Callable[[int], int]:
    """A function that makes up to the given number of updates as one chunk, and returns how many it made."""
    # It imports torch's compiler, which takes seconds.
    from offline_rl.learning.traced_learner import TracedLearner

    traced = TracedLearner([learner], compile=False, cuda_graphs=True)

    def advance(max_updates: int) -> int:
        batches = [draw_batch()]
        affordable = _MAX_CHUNK_BYTES // sum(tensor.nbytes for tensor in batches[0].values())
        batches += [draw_batch() for _ in range(min(max_updates, affordable) - 1)]
        traced.update([{name: torch.stack([batch[name] for batch in batches]).to(device) for name in batches[0]}])
        return len(batches)

    return advance


class _CloneObjective(Objective):
    def __init__(self, clone: BehaviourClone) -> None:
        super().__init__()
        self.clone = clone
        self.weight_decays = dict.fromkeys(clone.mlp.parameters(), _CLONE_WEIGHT_DECAY)

    def negative_log_likelihood(self, batch: Batch) -> Tensor:
        return -self.clone.forward(batch["features"], batch.get("action_mask")).log_prob(batch["action"])

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        return {"policy": Loss(self.negative_log_likelihood(batch))}


def fit_clone(
    clone: BehaviourClone,
    features: Tensor,
    actions: Tensor,
    masks: Tensor | None,
    is_training_row: Tensor | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
    device: torch.device = CPU,
) -> None:
    """Maximises the actions' likelihood. Given `is_training_row`, it uses the other rows for early stopping."""
    columns = {"features": features, "action": actions} | ({} if masks is None else {"action_mask": masks})
    order = torch.randperm(len(features))
    training_rows = order if is_training_row is None else order[is_training_row[order]]
    validation = None
    if is_training_row is not None:
        validation_rows = order[~is_training_row[order]][:_MAX_VALIDATION_ROWS]
        validation = {name: column[validation_rows].to(device) for name, column in columns.items()}

    def draw_batch() -> Batch:
        rows = training_rows[torch.randint(len(training_rows), (_CLONE_BATCH_SIZE,))]
        return {name: column[rows] for name, column in columns.items()} | {"mask": torch.ones_like(rows).bool()}

    objective = _CloneObjective(clone)
    updates = min(max(_CLONE_EPOCHS * len(training_rows) // _CLONE_BATCH_SIZE, _MIN_CLONE_UPDATES), _MAX_CLONE_UPDATES)
    best_loss, best_weights, checks_since_best = math.inf, None, 0
    with closing(fit(objective, draw_batch, updates, AdamSettings(_CLONE_LEARNING_RATE), device)) as progress:
        for done in progress:
            on_progress(done / updates)
            if validation is None or (done % _VALIDATE_EVERY != 1 and done < updates):
                continue
            with torch.no_grad():
                validation_loss = float(objective.negative_log_likelihood(validation).mean())
            if validation_loss < best_loss:
                best_loss, best_weights, checks_since_best = validation_loss, copy.deepcopy(clone.state_dict()), 0
            else:
                checks_since_best += 1
                if checks_since_best >= _PATIENCE:
                    break
    if best_weights is not None:
        clone.load_state_dict(best_weights)
