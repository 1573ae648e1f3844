"""Fitted Q evaluation (Le, Voloshin and Yue 2019, "Batch Policy Learning under Constraints")."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.target_pieces import discounted_sums
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.cross_fitting import Folds
from offline_rl.evaluation.off_policy.ensemble import MEMBERS, Ensemble, action_vectors, standardized
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_monitor import Tick
from offline_rl.evaluation.statistics import SPLITS, SplitErrors
from offline_rl.learning.supervised import descend
from offline_rl.private_apis import torch_private

_LEARNING_RATE, _TARGET_RATE = 3e-3, 0.2
_NEGLIGIBLE_SHARE = 0.01
_UPDATES_PER_STEP, _USUAL_UPDATES = 30, (600, 3000)
_FEWEST_UPDATES_PER_STEP = 10
_ROWS_AT_ONCE = 2048
_SHARE_OF_GAIN = 0.1
"""What all members miss alike grows with the distance from the log. This much of the gain is allowed for it."""


@dataclass(frozen=True)
class FittedValue:
    """What FQE finds at one discount."""

    value: float
    errors: SplitErrors
    gain_errors: SplitErrors
    on_log: float
    """Its value of the log's own policy, less the log's mean return."""
    on_log_margin: float
    needed_updates: int
    """With fewer, a reward at the horizon cannot reach the first step."""
    q: Array
    """[steps]: of the logged action, by the members that did not see the step."""
    weighted: Array
    """[steps]: the same, for the actions of the policy that importance weights judge."""


class FittedQ:
    """Q of the deployed policy, and as a test Q of the log's own, at each of some discounts.

    Tensors with a value for each of those end in [2, discounts]. Logged returns stop where episodes are cut off, so
    where that is common Q stops there too, and is told how many steps are left.
    """

    def __init__(
        self, survey: PolicyOutputs, episodes: EpisodeSteps, terminated: Array, discounts: Sequence[float]
    ) -> None:
        self._survey, self._episodes, self._layout = survey, episodes, survey.layout
        self._discounts, lengths = torch.tensor(discounts, dtype=torch.float64), episodes.lengths
        is_cut = np.mean(~terminated) > _NEGLIGIBLE_SHARE
        limits = np.repeat(np.where(terminated.any(), lengths.max(), lengths), lengths)
        left = torch.from_numpy(limits - episodes.steps).double()[:, None]
        self._goes_on = torch.ones(len(left), dtype=torch.bool)
        self._goes_on[episodes.lasts] = False
        usable = self._goes_on | torch.from_numpy(np.repeat(terminated | is_cut, lengths))
        self._folds = Folds(lengths, usable)

        # The networks learn what is left after the mean reward is paid at every step, so its level does not matter.
        rewards, onward = torch.from_numpy(episodes.rewards)[:, None], self._goes_on[:, None] * self._discounts
        lasting = self._discounts * (1 - terminated.sum() / lengths.sum())
        baseline = rewards.mean() * _sum_of_powers(lasting, left if is_cut else torch.full_like(left, np.inf))
        returns = discounted_sums(rewards.expand_as(onward), onward)
        self._scale = (returns - baseline).square().mean(dim=0).sqrt()
        self._scale = torch.where(self._scale > 1e-9 * rewards.abs().max(), self._scale, rewards.abs().max() + 1e-30)
        self._baseline = baseline
        self._rewards = ((rewards + onward * baseline.roll(-1, 0) - baseline) / self._scale).float()
        self._onward = onward.float()
        limits_of_q = [episodes.with_discount(discount).return_bounds for discount in discounts]
        self._low, self._high = (((bound - baseline) / self._scale).float() for bound in torch.tensor(limits_of_q).T)
        self._horizons = _sum_of_powers(self._discounts, torch.tensor(float(lengths.max()))).tolist()

        clock = torch.cat([left / lengths.max(), self._discounts[:1] ** left, 1 / left], dim=1)
        self._states = standardized(torch.cat([survey.steps["features"], *([clock.float()] if is_cut else [])], dim=1))
        self._one_choice = self._layout.width == len(self._layout.choices) == 1
        described = sum(self._layout.choices) + self._layout.dimensions
        if not self._one_choice:
            logged = action_vectors(self._layout, survey.steps["logged"])
            self._action_mean, deviation = logged.mean(dim=0), logged.std(dim=0, correction=0)
            self._action_deviation = torch.where(
                torch.arange(described) < sum(self._layout.choices), 1, deviation.clamp(min=0.05)
            )
        inputs, outputs = (0, described) if self._one_choice else (described, 1)
        self._network = Ensemble(self._states.shape[1] + inputs, outputs * 2 * len(discounts), bounded=True)
        self.usual_updates = int(np.clip(_UPDATES_PER_STEP * max(self._horizons), *_USUAL_UPDATES))
        self.updates = 0

    def _q(self, network: Ensemble, rows: Tensor, actions: Tensor) -> Tensor:
        """[members, rows, samples, 2, discounts] from steps [members, rows] and actions [members, rows, samples]."""
        states, heads = self._states[rows], (2, len(self._discounts))
        if self._one_choice:
            return torch.unflatten(network.of_choices(states, actions, heads[0] * heads[1]), 3, heads)
        vectors = (action_vectors(self._layout, actions) - self._action_mean) / self._action_deviation
        inputs = torch.cat([states[:, :, None].expand(-1, -1, actions.shape[2], -1), vectors], dim=3)
        return network.forward(inputs.flatten(1, 2)).view(*actions.shape[:3], *heads)

    def _loss(self, target: Ensemble, next_actions: Tensor) -> Tensor:
        rows = self._folds.draw()
        targets = self._rewards[rows][:, :, None]
        if self._episodes.lengths.max() > 1:
            with torch.no_grad():
                following = rows + self._goes_on[rows]
                values = self._q(target, following, next_actions[following])
                values = torch.stack([values[:, :, 1:, 0].mean(dim=2), values[:, :, 0, 1]], dim=2)
                values = values.clamp(self._low[following][:, :, None], self._high[following][:, :, None])
                targets = targets + self._onward[rows][:, :, None] * values
        return (self._q(self._network, rows, next_actions[:, :1][rows])[:, :, 0] - targets).square().mean()

    def fit(self, updates: int, seconds: float, tick: Tick) -> None:
        target, steps = copy.deepcopy(self._network), self._survey.steps
        loss = partial(self._loss, target, torch.cat([steps["logged"][:, None], steps["deployed"]], dim=1))
        followers, sources = tuple(target.parameters()), tuple(self._network.parameters())
        for done in descend(self._network, loss, updates, _LEARNING_RATE, seconds=seconds):
            self.updates = done
            with torch.no_grad():
                torch_private.foreach_lerp_(followers, sources, _TARGET_RATE)
            tick(self.updates / updates)

    @torch.no_grad()
    def _values(self, rows: Tensor, actions: Tensor) -> Tensor:
        """[members, rows, 2, discounts] in the log's units, for the mean of actions [steps, samples, ...]."""
        chunks = (chunk.expand(MEMBERS, -1) for chunk in rows.split(_ROWS_AT_ONCE))
        values = torch.cat([self._q(self._network, chunk, actions[chunk]).mean(dim=2) for chunk in chunks], dim=1)
        return self._baseline[rows, None] + self._scale * values

    def results(self) -> list[FittedValue]:
        """One for each discount."""
        steps, firsts = self._survey.steps, torch.from_numpy(self._episodes.firsts)
        every, unseen = torch.arange(len(self._states)), ~self._folds.steps[..., None] / SPLITS
        q, weighted = (
            (self._values(every, actions)[:, :, 0] * unseen).sum(dim=0).numpy()
            for actions in (steps["logged"][:, None], steps["weighted"])
        )
        of_policy = self._values(firsts, steps["deployed"])[:, :, 0].numpy()
        of_log = self._values(firsts, steps["logged"][:, None])[:, :, 1].numpy()
        share = self._folds.episodes / self._folds.episodes.sum(axis=1, keepdims=True)
        found = []
        for at, discount in enumerate(self._discounts.tolist()):
            returns = self._episodes.with_discount(discount).returns
            # Each half's estimate has its own fit, and the luck of its own first states.
            values, logged = (
                starts.mean(axis=1) + share @ starts.mean(axis=0) - starts.mean()
                for starts in (of_policy[..., at], of_log[..., at])
            )
            value, on_log = float(of_policy[..., at].mean()), float(of_log[..., at].mean() - returns.mean())
            shared = abs(on_log) + _SHARE_OF_GAIN * abs(value - returns.mean())
            found.append(
                FittedValue(
                    value=value,
                    errors=SplitErrors.from_halves(values, shared),
                    gain_errors=SplitErrors.from_halves(values - share @ returns, shared),
                    on_log=on_log,
                    on_log_margin=SplitErrors.from_halves(logged - share @ returns).margin,
                    needed_updates=round(_FEWEST_UPDATES_PER_STEP * self._horizons[at]),
                    q=q[:, at],
                    weighted=weighted[:, at],
                )
            )
        return found


def _sum_of_powers(base: Tensor, count: Tensor) -> Tensor:
    """1 + base + ... + base^(count - 1)."""
    return torch.where(base < 1, (1 - base**count) / (1 - base), count)
