"""Conservative Q-learning."""

import math
from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step, frozen
from offline_rl.algorithms.common import require_bounds, require_unmixed
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.errors import InputError
from offline_rl.models.distributions import ActionDistribution, gather_choices
from offline_rl.models.networks import Networks

_CONTINUOUS_ONLY = ("actor_learning_rate", "temperature_learning_rate", "samples", "lagrange_threshold", "bc_warmup")
_MAX_LOG_MULTIPLIER = math.log(1e6)
_DISCRETE_WEIGHT, _CONTINUOUS_WEIGHT = 0.2, 0.5
RAW_TEMPERATURE_RATE = 1e-4
"""The default without `normalize_rewards`. Format 1 wrote it into every job, also for discrete actions."""
_NORMALISED_TEMPERATURE_RATE = 1e-3
"""With `normalize_rewards` the temperature starts high, and must come down within a short job."""


class CQL(RewardAlgorithm):
    """Conservative Q-learning, which adds w (log Σ_a exp Q(s, a) - Q(s, a_data)) to the TD loss.

    Discrete actions use a double-DQN target and the exact sum. Continuous ones use a soft actor-critic and estimate
    the sum by sampling. Kumar et al. 2020, "Conservative Q-Learning for Offline Reinforcement Learning".
    """

    purpose: ClassVar[str] = "Improves on mixed or poor data, above all with discrete actions."
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    conservative_weight: NonNegativeFloat | None = None
    """Penalty weight w. With `normalize_rewards`, the default is 0.2 for discrete actions and 0.5 for continuous."""
    target_rate: float = Field(default=0.005, gt=0, le=1)
    """Polyak averaging coefficient τ of the target networks, applied at every update."""
    actor_learning_rate: PositiveFloat = 3e-4
    """Continuous only. The actor's learning rate; `learning_rate` is the critics'."""
    temperature_learning_rate: PositiveFloat | None = None
    """Continuous only. For the temperature and Lagrange multiplier: 0.001, or 0.0001 without `normalize_rewards`."""
    samples: PositiveInt = 2
    """Continuous only. Actions sampled from each of the three proposals for the log-sum-exp. The paper uses 10."""
    lagrange_threshold: float | None = None
    """Continuous only. If set, a learned Lagrange multiplier on w drives the penalty towards this value."""
    bc_warmup: NonNegativeInt = 0
    """Continuous only. Number of initial updates in which the actor does behaviour cloning instead of maximising Q."""

    def for_actions(self, actions: ActionLayout) -> Self:
        require_unmixed(self, actions)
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
        return _NORMALISED_TEMPERATURE_RATE if self.normalize_rewards else RAW_TEMPERATURE_RATE

    def weight_for(self, actions: ActionLayout) -> float:
        if self.conservative_weight is not None:
            return self.conservative_weight
        if self.normalize_rewards:
            return _DISCRETE_WEIGHT if actions.choices else _CONTINUOUS_WEIGHT
        return 1.0 if actions.choices else 5.0

    def build(self, networks: Networks) -> Objective:
        if networks.actions.choices:
            return DiscreteCQLObjective(self, networks)
        return ContinuousCQLObjective(self, networks)


def double_q_value(online: Tensor, target: Tensor) -> Tensor:
    """The target network's Q [rows] of the online network's best action. Both inputs are [rows, choices, values]."""
    return gather_choices(target, online.argmax(dim=2))


def discrete_penalty(q_values: Tensor, actions: Tensor) -> Tensor:
    """The CQL penalty [rows] from Q [rows, choices, values]. Q is a sum over the choices, so the log-sum-exp is too."""
    return q_values.logsumexp(dim=2).sum(dim=1) - gather_choices(q_values, actions)


def sampled_log_sum_exp(q_values: Tensor, log_densities: Tensor) -> Tensor:
    """An importance-sampled log-sum-exp [..., rows] of Q [..., rows, samples].

    `log_densities` [rows, samples] are those of the actions under the proposals that they were drawn from.
    """
    return (q_values - log_densities).logsumexp(dim=-1)


def temperature_loss(log_temperature: Tensor, log_probabilities: Tensor, target_entropy: float) -> Tensor:
    """SAC's temperature loss, [rows]. It raises the temperature while the policy's entropy is below the target."""
    return -log_temperature * (log_probabilities.detach() + target_entropy)


class DiscreteCQLObjective(Objective):
    """The policy's logits are Q. The TD loss is squared, since the paper's Huber loss ignores rare, large rewards.

    If every step has the same reward, all safe actions have nearly the same value, and a close fit leaves the choice
    among them to noise. In that case the paper's Huber loss and relatively stronger penalty are used, which keep the
    policy away from failure.
    """

    def __init__(self, settings: CQL, networks: Networks) -> None:
        super().__init__()
        self.weight = settings.weight_for(networks.actions)
        self.normalize_rewards = settings.normalize_rewards
        self.reward_scale = RewardScale(counts_steps=True)
        self.policy = networks.policy()
        self.target = self.target_of(self.policy, settings.target_rate)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        q_values = self.policy(batch["obs"], batch.get("action_mask")).logits
        with torch.no_grad():
            next_inputs = batch["next_obs"], batch.get("next_action_mask")
            next_values = double_q_value(self.policy(*next_inputs).logits, self.target(*next_inputs).logits)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], next_values)
        q_data = gather_choices(q_values, batch["action"])
        step.log("q", self.reward_scale.value(q_data))
        td_loss = nn.functional.huber_loss(q_data, targets, reduction="none")
        if self.normalize_rewards:
            td_loss = torch.where(
                self.reward_scale.counting > 0, _DISCRETE_WEIGHT * td_loss, (q_data - targets).square()
            )
        return {
            "td": Loss(td_loss, batch["has_target"]),
            "conservative": Loss(self.weight * discrete_penalty(q_values, batch["action"])),
        }


class ContinuousCQLObjective(Objective):
    """SAC with the CQL penalty.

    The entropy term and the log-sum-exp are scaled by the spread of one step's reward, which can be far smaller than
    the unit that values are normalised by.
    """

    def __init__(self, settings: CQL, networks: Networks) -> None:
        super().__init__()
        self.settings = settings
        self.dimensions = networks.actions.dimensions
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
        distribution = self.policy(batch["obs"])
        features = self.critics.trunk(batch["obs"])
        critic_losses = self._critic_losses(batch, step, distribution, features)
        actor_losses = self._actor_losses(batch, step, distribution, features.detach())
        return critic_losses | actor_losses

    def _critic_losses(
        self, batch: Batch, step: Step, distribution: ActionDistribution, features: Tensor
    ) -> dict[str, Loss]:
        settings = self.settings
        shape = (settings.samples, self.dimensions)
        with torch.no_grad():
            next_distribution = self.policy(batch["next_obs"])
            next_actions, _ = next_distribution.sample(step.normal(self.dimensions))
            next_values = self.targets(batch["next_obs"], next_actions).amin(dim=0)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], next_values)
            uniform = step.uniform(*shape)
            proposals, log_densities = zip(
                (uniform, torch.full_like(uniform[..., 0], -self.dimensions * math.log(2))),
                distribution.sample(step.normal(*shape)),
                next_distribution.sample(step.normal(*shape)),
                strict=True,
            )
        # All proposals are scored at s, even those sampled from the policy at s'.
        q_values = self.critics.score(features, torch.cat([batch["action"][:, None], *proposals], dim=1))
        q_data = q_values[..., 0]
        reward_spread = self.reward_scale.reward_spread
        log_sum_exp = reward_spread * sampled_log_sum_exp(
            q_values[..., 1:] / reward_spread, torch.cat(log_densities, dim=1)
        )
        penalty = (log_sum_exp - q_data).mean(dim=0)
        step.log("q", self.reward_scale.value(q_data.mean(dim=0)))

        losses = {"td": Loss((q_data - targets).square().mean(dim=0), batch["has_target"])}
        weighted_penalty = self.weight * penalty
        if settings.lagrange_threshold is None:
            return losses | {"conservative": Loss(weighted_penalty)}
        multiplier = self.log_multiplier.clamp(max=_MAX_LOG_MULTIPLIER).exp()
        step.log("multiplier", multiplier)
        return losses | {
            "conservative": Loss(multiplier.detach() * weighted_penalty),
            "multiplier": Loss(-multiplier * (penalty.detach() - settings.lagrange_threshold)),
        }

    def _actor_losses(
        self, batch: Batch, step: Step, distribution: ActionDistribution, features: Tensor
    ) -> dict[str, Loss]:
        actions, log_probabilities = distribution.sample(step.normal(self.dimensions))
        if step.update < self.settings.bc_warmup:
            actor_objective = distribution.log_prob(batch["action"])
        else:
            with frozen(self.critics.heads):
                actor_objective = self.critics.score(features, actions).amin(dim=0)
        temperature = self.reward_scale.reward_spread * self.log_temperature.detach().exp()
        step.log("temperature", temperature)
        step.log("entropy", -log_probabilities)
        return {
            "actor": Loss(temperature * log_probabilities - actor_objective),
            "temperature": Loss(temperature_loss(self.log_temperature, log_probabilities, -self.dimensions)),
        }
