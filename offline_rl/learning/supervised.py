"""Supervised fitting of small auxiliary models, such as behaviour clones, to tensors in memory."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from offline_rl.learning.adam import FLUSH_EVERY, Adam
from offline_rl.models.behaviour_clone import BehaviourClone
from offline_rl.private_apis import torch_private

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


def run_adam(
    model: nn.Module,
    loss: Callable[[], Tensor],
    updates: int,
    learning_rate: float,
    *,
    decay: tuple[nn.Module, float] | None = None,
    seconds: float = math.inf,
) -> Iterator[int]:
    """Runs Adam on a cosine schedule, and yields the number of updates done after each.

    `decay` is a submodule and its weight decay. If the updates would take longer than `seconds`, the schedule
    speeds up to end by then; otherwise the clock has no effect.
    """
    parameters = list(model.parameters())
    optimizer = Adam(parameters, [learning_rate] * len(parameters))
    started = time.monotonic()
    decayed = () if decay is None else tuple(decay[0].parameters())
    for update in range(updates):
        # Negative for the first half of `seconds`, so that a fit which is on time does not depend on the clock.
        clock_progress = 2 * (time.monotonic() - started) / seconds - 1 if update else 0
        progress = max(update / updates, clock_progress)
        if progress >= 1:
            break
        lr_scale = (1 + math.cos(math.pi * progress)) / 2
        loss().backward()
        with torch.no_grad():
            optimizer.step(lr_scale)
            if decay is not None:
                torch_private.foreach_mul_(decayed, 1 - learning_rate * lr_scale * decay[1])
            if update % FLUSH_EVERY == FLUSH_EVERY - 1:
                optimizer.flush_negligible_moments()
        optimizer.clear_gradients()
        yield update + 1


def fit_clone(
    clone: BehaviourClone,
    features: Tensor,
    actions: Tensor,
    masks: Tensor | None,
    is_training_row: Tensor | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> None:
    """Maximises the actions' likelihood. Given `is_training_row`, it uses the other rows for early stopping."""

    def loss(rows: Tensor) -> Tensor:
        return -clone.forward(features[rows], None if masks is None else masks[rows]).log_prob(actions[rows]).mean()

    def batch_loss() -> Tensor:
        return loss(training_rows[torch.randint(len(training_rows), (_CLONE_BATCH_SIZE,))])

    order = torch.randperm(len(features))
    training_rows = order if is_training_row is None else order[is_training_row[order]]
    validation_rows = None if is_training_row is None else order[~is_training_row[order]][:_MAX_VALIDATION_ROWS]
    updates = min(max(_CLONE_EPOCHS * len(training_rows) // _CLONE_BATCH_SIZE, _MIN_CLONE_UPDATES), _MAX_CLONE_UPDATES)
    best_loss = math.inf
    # These alias the live weights, so without validation the last ones are kept.
    best_weights = clone.state_dict()
    checks_since_best = 0
    for done in run_adam(clone, batch_loss, updates, _CLONE_LEARNING_RATE, decay=(clone.mlp, _CLONE_WEIGHT_DECAY)):
        on_progress(done / updates)
        if validation_rows is None or (done % _VALIDATE_EVERY != 1 and done < updates):
            continue
        with torch.no_grad():
            validation_loss = float(loss(validation_rows))
        if validation_loss < best_loss:
            best_loss = validation_loss
            best_weights = copy.deepcopy(clone.state_dict())
            checks_since_best = 0
        else:
            checks_since_best += 1
            if checks_since_best >= _PATIENCE:
                break
    clone.load_state_dict(best_weights)
