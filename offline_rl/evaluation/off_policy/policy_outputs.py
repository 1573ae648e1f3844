"""What a policy would have done at each logged step."""

import math

import torch
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.action_pieces import ChooseAction
from offline_rl.connectors.batch import Batch
from offline_rl.connectors.features import is_image
from offline_rl.episodes.spaces import leaves
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.progress_monitor import Tick
from offline_rl.evaluation.off_policy.results import Fit
from offline_rl.models.distributions import ActionDistribution
from offline_rl.policy.fallback import SwitchedDistribution
from offline_rl.policy.module_policy import ModulePolicy

_SAMPLES = 4
_CLOSE = 0.1
"""5% of the range from -1 to 1, in which networks work."""
_AT_BOUND = 0.02
_IMAGE_FEATURES = 128


class PolicyOutputs:
    """Tensors are per step. The policy's actions are [steps, samples, ...], with one sample if it is greedy.

    `features` are those of the policy's own encoder and memory, on which the estimators' models are fitted.
    """

    def __init__(self, module: ModulePolicy, log: LoggedEpisodes, tick: Tick) -> None:
        self._module, self.layout = module, module.connectors.layout
        self.samples = any(
            isinstance(piece, ChooseAction) and piece.sample for piece in module.connectors.module_to_env
        )
        """Whether the deployed policy draws its actions."""
        self.weights_sample = self.samples or self.layout.dimensions > 0
        """Whether the policy that importance weights judge does: a single real number has no density."""
        self._noise, self._bounds = torch.Generator().manual_seed(0), log.action_bounds
        self.number_bounds = self._bounds[0][len(self.layout.choices) :], self._bounds[1][len(self.layout.choices) :]
        self._projection, size = None, module.network.trunk.size
        if size > _IMAGE_FEATURES and any(map(is_image, leaves(module.spaces.observation, "obs").values())):
            # A random projection keeps distances, at a small part of the time and memory.
            self._projection = torch.randn(size, _IMAGE_FEATURES, generator=self._noise) / math.sqrt(size)
        self.steps = log.per_step(self._visit, tick)

    def _visit(self, batch: Batch) -> dict[str, Tensor]:
        features, logged = self._module.network.trunk(batch["obs"]), batch["action"]
        here = self._module.distribution(batch["obs"], features, batch.get("action_mask"))
        greedy = self._bounded(here.greedy())
        weighted = torch.where((greedy == logged).reshape(len(logged), -1).all(dim=1), 0, -math.inf)
        found = {
            "features": features if self._projection is None else features @ self._projection,
            "logged": logged,
            "greedy": greedy,
            "log_probability": here.log_prob(logged),
            "weighted_log_probability": here.log_prob(logged, self.number_bounds) if self.weights_sample else weighted,
            "deployed": self._actions(here, self.samples),
            "weighted": self._actions(here, self.weights_sample),
        }
        return found | {name: batch[name] for name in ("reward", "action_logp", "action_mask") if name in batch}

    def _actions(self, distribution: ActionDistribution | SwitchedDistribution, sample: bool) -> Tensor:
        greedy = distribution.greedy()
        if not sample:
            return self._bounded(greedy)[:, None]
        noises = torch.randn(_SAMPLES, len(greedy), self.layout.width, generator=self._noise)
        return torch.stack([self._bounded(distribution.sample(noise)[0]) for noise in noises], dim=1)

    def _bounded(self, actions: Tensor) -> Tensor:
        """As the environment receives them."""
        return actions.clamp(*self._bounds) if self.layout.dimensions else actions

    def fit(self) -> Fit:
        logged, greedy = self.steps["logged"], self.steps["greedy"]
        return Fit(
            steps=len(logged),
            loss=float(-self.steps["log_probability"].double().mean()),
            agreement=float(((greedy - logged).abs() <= _CLOSE).reshape(len(logged), -1).all(dim=1).double().mean()),
            outside_range=float(_outside(self.layout, greedy, logged).double().mean()),
            at_bound=self._at_bound() if self.layout.dimensions else None,
        )

    def _at_bound(self) -> float:
        def shares(actions: Tensor) -> Tensor:
            distances = self.layout.split(actions)[1][:, None] - torch.stack(self.number_bounds)
            return (distances.abs() <= _AT_BOUND).double().mean(dim=0)

        return float((shares(self.steps["greedy"]) * (shares(self.steps["logged"]) < 0.5)).max())


def _outside(layout: ActionLayout, actions: Tensor, logged: Tensor) -> Tensor:
    """[steps]. A log of random numbers never quite reaches their bounds, so there is a margin of 1% of its range."""
    (choices, numbers), (logged_choices, logged_numbers) = layout.split(actions), layout.split(logged)
    low, high = logged_numbers.amin(dim=0), logged_numbers.amax(dim=0)
    margin = (high - low) / 100
    outside = ((numbers < low - margin) | (numbers > high + margin)).any(dim=1)
    for chosen, known in zip(choices.T, logged_choices.T, strict=True):
        outside |= ~torch.isin(chosen, known.unique())
    return outside
