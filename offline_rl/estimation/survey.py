"""What a policy would have done at each logged step."""

import math

import torch
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.actions import ChooseAction
from offline_rl.connectors.batch import Batch
from offline_rl.estimation.log import Log
from offline_rl.estimation.results import Fit
from offline_rl.models.distributions import ActionDistribution
from offline_rl.policy.module import ModulePolicy

_SAMPLES = 4
_CLOSE = 0.1
"""5% of the range from -1 to 1, in which networks work."""


class Survey:
    """Tensors are per step. The policy's actions are [steps, samples, ...], with one sample if it is greedy."""

    def __init__(self, module: ModulePolicy, log: Log) -> None:
        self._network, self._layout = module.network, module.connectors.layout
        self.samples = any(isinstance(own, ChooseAction) and own.sample for own in module.connectors.module_to_env)
        """Whether the deployed policy draws its actions."""
        self.weights_sample = self.samples or self._layout.dimensions > 0
        """Whether the policy that importance weights judge does: a single real number has no density."""
        self._noise = torch.Generator().manual_seed(0)
        self.steps = log.per_step(self._visit)

    def _visit(self, batch: Batch) -> dict[str, Tensor]:
        here, logged = self._network(batch["obs"], batch.get("action_mask")), batch["action"]
        greedy, log_probability = self._bounded(here.greedy()), here.log_prob(logged)
        same = (greedy == logged).reshape(len(logged), -1).all(dim=1)
        found = {
            "logged": logged,
            "greedy": greedy,
            "log_probability": log_probability,
            "weighted_log_probability": log_probability if self.weights_sample else torch.where(same, 0, -math.inf),
            "deployed": self._actions(here, self.samples),
            "weighted": self._actions(here, self.weights_sample),
        }
        if "next_obs" in batch:
            after = self._network(batch["next_obs"], batch.get("next_action_mask"))
            found |= {"reward": batch["reward"], "next": self._actions(after, self.samples)}
        return found | ({"logged_log_probability": batch["action_logp"]} if "action_logp" in batch else {})

    def _actions(self, distribution: ActionDistribution, sample: bool) -> Tensor:
        greedy = distribution.greedy()
        if not sample:
            return self._bounded(greedy)[:, None]
        noise = torch.randn(_SAMPLES, len(greedy), self._layout.width, generator=self._noise)
        return torch.stack([self._bounded(distribution.sample(own)[0]) for own in noise], dim=1)

    def _bounded(self, actions: Tensor) -> Tensor:
        """As the environment receives them."""
        return actions.clamp(*self._layout.bounds()) if self._layout.dimensions else actions

    def fit(self) -> Fit:
        logged, greedy = self.steps["logged"], self.steps["greedy"]
        return Fit(
            steps=len(logged),
            loss=float(-self.steps["log_probability"].double().mean()),
            agreement=float(((greedy - logged).abs() <= _CLOSE).reshape(len(logged), -1).all(dim=1).double().mean()),
            outside_range=float(_outside(self._layout, greedy, logged).double().mean()),
        )


def _outside(layout: ActionLayout, actions: Tensor, logged: Tensor) -> Tensor:
    """[steps]. A log of random numbers never quite reaches their bounds, so there is a margin of 1% of its range."""
    (choices, numbers), (logged_choices, logged_numbers) = layout.split(actions), layout.split(logged)
    low, high = logged_numbers.amin(dim=0), logged_numbers.amax(dim=0)
    margin = (high - low) / 100
    outside = ((numbers < low - margin) | (numbers > high + margin)).any(dim=1)
    for own, known in zip(choices.T, logged_choices.T, strict=True):
        outside |= ~torch.isin(own, known.unique())
    return outside
