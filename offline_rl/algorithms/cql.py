"""Conservative Q-learning."""

import math
from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step, frozen
from offline_rl.algorithms.common import require_bounds
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.episodes.spaces import describe
from offline_rl.errors import InputError
from offline_rl.models.distributions import ActionDistribution, chosen
from offline_rl.models.networks import Networks

_CONTINUOUS_ONLY = ("actor_learning_rate", "temperature_learning_rate", "samples", "lagrange_threshold", "bc_warmup")
_MAX_LOG_MULTIPLIER = math.log(1e6)
_DISCRETE_WEIGHT, _CONTINUOUS_WEIGHT = 0.2, 0.5
RAW_TEMPERATURE_RATE = 1e-4
"""The default without a fitted unit. Format 1 wrote it into every job, also for discrete actions."""
_FITTED_TEMPERATURE_RATE = 1e-3
"""In the fitted unit the temperature starts high, and must come down within a short job."""


class CQL(RewardAlgorithm):
    """Q-learning that distrusts unseen actions: adds w (log Σ_a exp Q(s, a) - Q(s, a_data)) to the TD loss.

    Discrete actions use a double-DQN target and the exact sum. Continuous ones use a soft actor-critic and estimate
    the sum by sampling. Kumar et al. 2020, "Conservative Q-Learning for Offline Reinforcement Learning".
    """

    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    conservative_weight: NonNegativeFloat | None = None
    """The penalty's weight w: by default 0.2 for discrete actions and 0.5 for continuous ones, in the fitted unit."""
    target_rate: float = Field(default=0.005, gt=0, le=1)
    """The share of the way that the target networks move at every update."""
    actor_learning_rate: PositiveFloat = 3e-4
    """Continuous only. The policy's step size; `learning_rate` is that of the Q-functions."""
    temperature_learning_rate: PositiveFloat | None = None
    """Continuous only. Step size of the temperature and the Lagrange multiplier: 0.001, or 0.0001 in raw units."""
    samples: PositiveInt = 2
    """Continuous only. How many actions each of the three proposals contributes to the sum. The paper has 10."""
    lagrange_threshold: float | None = None
    """Continuous only. If set, a learned multiplier on w steers the penalty towards this value."""
    bc_warmup: NonNegativeInt = 0
    """Continuous only. For this many updates the policy clones the data instead of following the Q-functions."""

    def for_actions(self, actions: ActionLayout) -> Self:
        if actions.choices and actions.dimensions:
            raise InputError(
                f"CQL cannot learn actions that mix discrete and continuous parts: {describe(actions.space)}. "
                "Use iql, marwil or bc."
            )
        require_bounds(self, actions)
        resolved = {"conservative_weight": self.weight_for(actions)}
        if actions.choices:
            self._refuse_continuous_settings()
        else:
            resolved["temperature_learning_rate"] = self.temperature_rate()
        return self.model_copy(update=resolved)

    def _refuse_continuous_settings(self) -> None:
        for name in _CONTINUOUS_ONLY:
            value = getattr(self, name)
            is_format_1_default = name == "temperature_learning_rate" and value == RAW_TEMPERATURE_RATE
            if value != type(self).model_fields[name].default and not is_format_1_default:
                raise InputError(f"algorithm.{name} is for continuous actions, but these are discrete. Remove it.")

    def temperature_rate(self) -> float:
        if self.temperature_learning_rate is not None:
            return self.temperature_learning_rate
        return _FITTED_TEMPERATURE_RATE if self.normalize_rewards else RAW_TEMPERATURE_RATE

    def weight_for(self, actions: ActionLayout) -> float:
        if self.conservative_weight is not None:
            return self.conservative_weight
        if self.normalize_rewards:
            return _DISCRETE_WEIGHT if actions.choices else _CONTINUOUS_WEIGHT
        return 1.0 if actions.choices else 5.0

    def build(self, networks: Networks) -> Objective:
        return (DiscreteCQLObjective if networks.actions.choices else ContinuousCQLObjective)(self, networks)


def double_q_value(online: Tensor, target: Tensor) -> Tensor:
    """The target network's value of the online network's best action: [rows] from two of [rows, choices, values]."""
    return chosen(target, online.argmax(dim=2))


def discrete_penalty(q_values: Tensor, actions: Tensor) -> Tensor:
    """[rows] from Q [rows, choices, values]. Q adds up over the choices, so the log-sum-exp does too."""
    return q_values.logsumexp(dim=2).sum(dim=1) - chosen(q_values, actions)


def sampled_log_sum_exp(q_values: Tensor, log_densities: Tensor) -> Tensor:
    """[..., rows] from Q [..., rows, samples] and the log densities [rows, samples] that proposed the actions."""
    return (q_values - log_densities).logsumexp(dim=-1)


def temperature_loss(log_temperature: Tensor, log_probabilities: Tensor, target_entropy: float) -> Tensor:
    """[rows]. Its gradient raises the temperature while the policy's entropy is below the target."""
    return -log_temperature * (log_probabilities.detach() + target_entropy)


class DiscreteCQLObjective(Objective):
    """The policy's logits are Q. The loss is squared, since the paper's, Huber's, ignores rare and large rewards.

    Where every step pays the same, all safe actions are worth nearly the same, and a close fit leaves the choice among
    them to noise. The paper's loss and stronger penalty keep such a policy away from failure, so they are used there.
    """

    def __init__(self, settings: CQL, networks: Networks) -> None:
        super().__init__()
        self.weight, self.normalized = settings.weight_for(networks.actions), settings.normalize_rewards
        self.reward_scale = RewardScale(counts_steps=True)
        self.policy = networks.policy()
        self.target = self.target_of(self.policy, settings.target_rate)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        q_values = self.policy(batch["obs"], batch.get("action_mask")).logits
        with torch.no_grad():
            successor = batch["next_obs"], batch.get("next_action_mask")
            next_values = double_q_value(self.policy(*successor).logits, self.target(*successor).logits)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], next_values)
        taken = chosen(q_values, batch["action"])
        step.log("q", self.reward_scale.value(taken))
        td_loss = nn.functional.huber_loss(taken, targets, reduction="none")
        if self.normalized:
            td_loss = torch.where(
                self.reward_scale.counting > 0, _DISCRETE_WEIGHT * td_loss, (taken - targets).square()
            )
        return {
            "td": Loss(td_loss, batch["has_target"]),
            "conservative": Loss(self.weight * discrete_penalty(q_values, batch["action"])),
        }


class ContinuousCQLObjective(Objective):
    """Entropy and the soft maximum are weighed against one step's reward, which can be far smaller than the unit."""

    def __init__(self, settings: CQL, networks: Networks) -> None:
        super().__init__()
        self.settings, self.dimensions = settings, networks.actions.dimensions
        self.weight = settings.weight_for(networks.actions)
        self.reward_scale = RewardScale()
        self.policy = networks.policy(squashed=True)
        self.critics = networks.critics(2)
        self.targets = self.target_of(self.critics, settings.target_rate)
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.set_learning_rate(self.policy, settings.actor_learning_rate)
        self.set_learning_rate(self.log_temperature, settings.temperature_rate())
        if settings.lagrange_threshold is not None:
            self.log_multiplier = nn.Parameter(torch.zeros(()))
            self.set_learning_rate(self.log_multiplier, settings.temperature_rate())

    def phase(self, update: int) -> bool:
        return update < self.settings.bc_warmup

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        here = self.policy(batch["obs"])
        features = self.critics.trunk(batch["obs"])
        return self._critic_losses(batch, step, here, features) | self._actor_losses(
            batch, step, here, features.detach()
        )

    def _critic_losses(self, batch: Batch, step: Step, here: ActionDistribution, features: Tensor) -> dict[str, Loss]:
        settings, shape = self.settings, (self.settings.samples, self.dimensions)
        with torch.no_grad():
            after = self.policy(batch["next_obs"])
            next_values = self.targets(batch["next_obs"], after.sample(step.normal(self.dimensions))[0]).amin(dim=0)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], next_values)
            uniform = step.uniform(*shape)
            proposals, log_densities = zip(
                (uniform, torch.full_like(uniform[..., 0], -self.dimensions * math.log(2))),
                here.sample(step.normal(*shape)),
                after.sample(step.normal(*shape)),
                strict=True,
            )
        # All proposals are scored at s, those of the policy at s' too.
        scores = self.critics.score(features, torch.cat([batch["action"][:, None], *proposals], dim=1))
        taken = scores[..., 0]
        softness = self.reward_scale.reward_spread
        soft_maximum = softness * sampled_log_sum_exp(scores[..., 1:] / softness, torch.cat(log_densities, dim=1))
        penalty = (soft_maximum - taken).mean(dim=0)
        step.log("q", self.reward_scale.value(taken.mean(dim=0)))

        losses = {"td": Loss((taken - targets).square().mean(dim=0), batch["has_target"])}
        weighted = self.weight * penalty
        if settings.lagrange_threshold is None:
            return losses | {"conservative": Loss(weighted)}
        multiplier = self.log_multiplier.clamp(max=_MAX_LOG_MULTIPLIER).exp()
        step.log("multiplier", multiplier)
        return losses | {
            "conservative": Loss(multiplier.detach() * weighted),
            "multiplier": Loss(-multiplier * (penalty.detach() - settings.lagrange_threshold)),
        }

    def _actor_losses(self, batch: Batch, step: Step, here: ActionDistribution, features: Tensor) -> dict[str, Loss]:
        actions, log_probabilities = here.sample(step.normal(self.dimensions))
        if step.update < self.settings.bc_warmup:
            gain = here.log_prob(batch["action"])
        else:
            with frozen(self.critics.heads):
                gain = self.critics.score(features, actions).amin(dim=0)
        temperature = self.reward_scale.reward_spread * self.log_temperature.detach().exp()
        step.log("temperature", temperature)
        step.log("entropy", -log_probabilities)
        return {
            "actor": Loss(temperature * log_probabilities - gain),
            "temperature": Loss(temperature_loss(self.log_temperature, log_probabilities, -self.dimensions)),
        }
