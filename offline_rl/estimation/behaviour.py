"""A model of the policy that made the log."""

import copy
import math
from contextlib import closing
from itertools import islice

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.algorithms.bc import BC
from offline_rl.connectors.batch import Batch
from offline_rl.estimation.halves import halves
from offline_rl.estimation.log import Log
from offline_rl.learning.learner import Learner

_UPDATES_PER_CHECK, _PATIENCE = 50, 6


class BehaviourModel(Objective):
    """Two clones, each of one half of the episodes. Each is asked only about the other half."""

    def __init__(self, log: Log, most_updates: int) -> None:
        super().__init__()
        self._log, self._first_half = log, halves(len(log.lengths), 1)[0]
        self.clones = nn.ModuleList(log.networks.policy() for _ in range(2))
        self._fit(most_updates)

    def _fit(self, most_updates: int) -> None:
        """Stops where the unseen halves are predicted best, since an overconfident model makes wild weights."""
        learner = Learner(self, BC(learning_rate=2e-3), planned_updates=most_updates, seed=0)
        best, kept, checks_since = math.inf, self.state_dict(), 0
        with closing(self._log.batches()) as batches:
            while learner.updates < most_updates and checks_since < _PATIENCE:
                for batch in islice(batches, min(_UPDATES_PER_CHECK, most_updates - learner.updates)):
                    learner.update(batch)
                checks_since += 1
                if (loss := learner.drain()[0]["unseen"]) < best:
                    best, kept, checks_since = loss, copy.deepcopy(self.state_dict()), 0
        self.load_state_dict(kept)
        self.eval()

    def _seen_and_unseen(self, batch: Batch, actions: Tensor) -> tuple[Tensor, Tensor]:
        first, second = (clone(batch["obs"], batch.get("action_mask")).log_prob(actions) for clone in self.clones)
        in_first = self._first_half[batch["trajectory"].long()]
        return torch.where(in_first, first, second), torch.where(in_first, second, first)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        seen, unseen = self._seen_and_unseen(batch, batch["action"])
        step.log("unseen", -unseen)
        return {"cloning": Loss(-seen)}

    def log_probabilities(self, actions: Tensor) -> Tensor:
        """[steps], of one action per step."""
        return self._log.per_step(lambda batch: {"": self._seen_and_unseen(batch, actions[batch["place"]])[1]})[""]
