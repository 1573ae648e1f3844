"""Fits small helper models to tensors that are in memory."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from offline_rl.learning.adam import FORGET_EVERY, Adam
from offline_rl.models.behaviour_clone import BehaviourClone
from offline_rl.private_apis import torch_private

_CLONE_RATE, _CLONE_DECAY, _CLONE_BATCH = 5e-3, 0.3, 256
_CLONE_UPDATES, _CLONE_EPOCHS = (100, 1000), 30
_UPDATES_PER_CHECK, _MOST_CHECKED_ROWS, _PATIENCE = 50, 4096, 4


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The same random numbers every time, without disturbing those of a run that is under way."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


def descend(
    model: nn.Module,
    loss: Callable[[], Tensor],
    updates: int,
    rate: float,
    *,
    decay: tuple[nn.Module, float] | None = None,
    seconds: float = math.inf,
) -> Iterator[int]:
    """Runs Adam on a cosine schedule, and yields the number of updates done after each.

    `decay` is a part of the model and its weight decay. If the updates would take longer than `seconds`, the schedule
    speeds up to end by then; otherwise the clock has no effect.
    """
    parameters = list(model.parameters())
    optimizer, started = Adam(parameters, [rate] * len(parameters)), time.monotonic()
    decayed = () if decay is None else tuple(decay[0].parameters())
    for update in range(updates):
        late = 2 * (time.monotonic() - started) / seconds - 1 if update else 0
        if (progress := max(update / updates, late)) >= 1:
            break
        factor = (1 + math.cos(math.pi * progress)) / 2
        loss().backward()
        with torch.no_grad():
            optimizer.step(factor)
            if decay is not None:
                torch_private.foreach_mul_(decayed, 1 - rate * factor * decay[1])
            if update % FORGET_EVERY == FORGET_EVERY - 1:
                optimizer.forget_negligible()
        optimizer.clear_gradients()
        yield update + 1


def fit_clone(
    clone: BehaviourClone,
    features: Tensor,
    actions: Tensor,
    masks: Tensor | None,
    trained: Tensor | None = None,
    tick: Callable[[float], None] = lambda share: None,
) -> None:
    """Given flags for the rows to be `trained` on, it keeps the weights that predict the other rows best."""

    def loss(rows: Tensor) -> Tensor:
        return -clone.forward(features[rows], None if masks is None else masks[rows]).log_prob(actions[rows]).mean()

    def batch_loss() -> Tensor:
        return loss(training[torch.randint(len(training), (_CLONE_BATCH,))])

    order = torch.randperm(len(features))
    training = order if trained is None else order[trained[order]]
    checked = None if trained is None else order[~trained[order]][:_MOST_CHECKED_ROWS]
    updates = min(max(_CLONE_EPOCHS * len(training) // _CLONE_BATCH, _CLONE_UPDATES[0]), _CLONE_UPDATES[1])
    best, kept, checks_since = math.inf, clone.state_dict(), 0
    for done in descend(clone, batch_loss, updates, _CLONE_RATE, decay=(clone.mlp, _CLONE_DECAY)):
        tick(done / updates)
        if checked is None or (done % _UPDATES_PER_CHECK != 1 and done < updates):
            continue
        with torch.no_grad():
            error = float(loss(checked))
        if error < best:
            best, kept, checks_since = error, copy.deepcopy(clone.state_dict()), 0
        elif (checks_since := checks_since + 1) >= _PATIENCE:
            break
    clone.load_state_dict(kept)
