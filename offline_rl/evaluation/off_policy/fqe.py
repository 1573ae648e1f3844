"""Fitted Q evaluation (Le, Voloshin and Yue 2019, "Batch Policy Learning under Constraints")."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.connectors.batch import Batch
from offline_rl.connectors.target_pieces import discounted_sums
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.cross_fitting import Folds
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.mlp_ensemble import MEMBERS, Ensemble, action_vectors, nearly_equal, standardized
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.evaluation.statistics import SPLITS, SplitErrors
from offline_rl.learning.supervised import AdamSettings, fit

_LEARNING_RATE = 3e-3
_TARGET_RATE = 0.2
_NEGLIGIBLE_TRUNCATED_SHARE = 0.01
_DEFAULT_UPDATES_RANGE = (600, 3000)
_UPDATES_PER_STEP = 30
_MIN_UPDATES_PER_STEP = 10
_CHUNK_ROWS = 2048
BIAS_SHARE_OF_GAIN = 0.1
"""Intervals widen by this share of the gain: bias common to all members grows with the distance from the log."""


@dataclass(frozen=True)
class FittedValue:
    """FQE's result at one discount factor."""

    value: float
    errors: SplitErrors
    gain_errors: SplitErrors
    on_log: float
    """Its error on the behaviour policy: the estimated value minus the log's mean return."""
    on_log_margin: float
    needed_updates: int
    """With fewer, a reward at the horizon cannot propagate back to the first step."""
    q: Array
    """[steps]: Q of the logged action, from the ensemble members that were not trained on the step."""
    v: Array
    """[steps]: the same, averaged over the actions of the policy that importance weights evaluate."""


def _q_values(network: Ensemble, states: Tensor, actions: Tensor, discount_count: int) -> Tensor:
    """[members, rows, samples, 2, discounts] from states [members, rows, features] and `samples` actions for each.

    An action is a vector, or the index of a single discrete choice.
    """
    heads = (2, discount_count)
    if not actions.is_floating_point():
        return torch.unflatten(network.of_choices(states, actions, heads[0] * heads[1]), 3, heads)
    inputs = torch.cat([states[:, :, None].expand(-1, -1, actions.shape[2], -1), actions], dim=3)
    return network.forward(inputs.flatten(1, 2)).view(*actions.shape[:3], *heads)


class _FQEObjective(Objective):
    """The squared TD error. The batch's columns are [members, rows, ...], since each member draws its own steps."""

    def __init__(self, network: Ensemble, discount_count: int) -> None:
        super().__init__()
        self.network = network
        self.target = self.target_of(network, _TARGET_RATE)
        self._discount_count = discount_count

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        targets = batch["rewards"][:, :, None]
        if "next_states" in batch:
            with torch.no_grad():
                next_q = _q_values(self.target, batch["next_states"], batch["next_actions"], self._discount_count)
                next_q = torch.stack([next_q[:, :, 1:, 0].mean(dim=2), next_q[:, :, 0, 1]], dim=2)
                next_q = next_q.clamp(batch["next_low"][:, :, None], batch["next_high"][:, :, None])
                targets = targets + batch["discounts"][:, :, None] * next_q
        q_values = _q_values(self.network, batch["states"], batch["actions"], self._discount_count)[:, :, 0]
        return {"td": Loss((q_values - targets).square().mean(dim=(0, 2, 3)))}


class FittedQ:
    """Fits Q of the deployed policy, and Q of the behaviour policy as a check, at several discount factors at once.

    Tensors with a value for each of those heads end in [2, discounts]. Logged returns stop where episodes are
    truncated, so if truncation is common Q stops there too, and gets the number of remaining steps as an input.
    """

    def __init__(
        self,
        outputs: PolicyOutputs,
        episodes: EpisodeSteps,
        terminated: Array,
        discounts: Sequence[float],
        rewards_by_head: Sequence[Array] | None = None,
    ) -> None:
        """`rewards_by_head` gives each discount factor a column [steps] of its own, in place of the rewards."""
        columns = [episodes.rewards] * len(discounts) if rewards_by_head is None else rewards_by_head
        self._heads = [EpisodeSteps(episodes.lengths, *head) for head in zip(columns, discounts, strict=True)]
        self._outputs, self._episodes, self._layout = outputs, episodes, outputs.layout
        self._discounts = torch.tensor(discounts, dtype=torch.float64)
        lengths = episodes.lengths
        self.is_one_step = bool(lengths.max() == 1)
        finite_horizon = np.mean(~terminated) > _NEGLIGIBLE_TRUNCATED_SHARE
        limits = np.repeat(np.where(terminated.any(), lengths.max(), lengths), lengths)
        remaining = torch.from_numpy(limits - episodes.steps).double()[:, None]
        self._has_next = torch.ones(len(remaining), dtype=torch.bool)
        self._has_next[episodes.last_rows] = False
        usable = self._has_next | torch.from_numpy(np.repeat(terminated | finite_horizon, lengths))
        self._folds = Folds(lengths, usable)

        # The networks learn Q minus a baseline that pays the mean reward at every step, so a reward offset is harmless.
        rewards = torch.from_numpy(np.stack(columns, axis=1))
        step_discounts = self._has_next[:, None] * self._discounts
        survival_discounts = self._discounts * (1 - terminated.sum() / lengths.sum())
        baseline_steps = remaining if finite_horizon else torch.full_like(remaining, np.inf)
        baseline = rewards.mean(dim=0) * _geometric_sum(survival_discounts, baseline_steps)
        returns = discounted_sums(rewards, step_discounts)
        self._scale = (returns - baseline).square().mean(dim=0).sqrt()
        largest = rewards.abs().amax(dim=0)
        self._scale = torch.where(self._scale > 1e-9 * largest, self._scale, largest + 1e-30)
        self._baseline = baseline
        self._rewards = ((rewards + step_discounts * baseline.roll(-1, 0) - baseline) / self._scale).float()
        self._step_discounts = step_discounts.float()
        q_bounds = [head.return_bounds for head in self._heads]
        self._low, self._high = (((bound - baseline) / self._scale).float() for bound in torch.tensor(q_bounds).T)
        self._horizons = _geometric_sum(self._discounts, torch.tensor(float(lengths.max()))).tolist()

        features = [outputs.steps["features"]]
        if finite_horizon:
            time_features = [remaining / lengths.max(), self._discounts[:1] ** remaining, 1 / remaining]
            features.append(torch.cat(time_features, dim=1).float())
        self._states = standardized(torch.cat(features, dim=1))
        # A single discrete action gets one output per choice, as in DQN. Any other action is an input.
        self._single_discrete = self._layout.width == len(self._layout.choices) == 1
        action_width = sum(self._layout.choices) + self._layout.dimensions
        if not self._single_discrete:
            logged = action_vectors(self._layout, outputs.steps["logged"])
            self._action_mean, deviation = logged.mean(dim=0), logged.std(dim=0, correction=0)
            self._action_deviation = torch.where(
                torch.arange(action_width) < sum(self._layout.choices), 1, deviation.clamp(min=0.05)
            )
        action_inputs, head_width = (0, action_width) if self._single_discrete else (action_width, 1)
        self._network = Ensemble(self._states.shape[1] + action_inputs, head_width * 2 * len(discounts), bounded=True)
        self.default_updates = int(np.clip(_UPDATES_PER_STEP * max(self._horizons), *_DEFAULT_UPDATES_RANGE))
        self.updates = 0

    def _action_inputs(self, actions: Tensor) -> Tensor:
        """Packed actions as `_q_values` takes them."""
        if self._single_discrete:
            return actions
        return (action_vectors(self._layout, actions) - self._action_mean) / self._action_deviation

    def _draw_batch(self, actions: Tensor) -> Batch:
        """`actions` is [steps, 1 + samples, ...]: the logged action, then the policy's."""
        rows = self._folds.draw()
        batch = {
            "mask": torch.ones(rows.shape[1], dtype=torch.bool),
            "states": self._states[rows],
            "actions": self._action_inputs(actions[:, :1][rows]),
            "rewards": self._rewards[rows],
        }
        if not self.is_one_step:
            next_rows = rows + self._has_next[rows]
            batch |= {
                "next_states": self._states[next_rows],
                "next_actions": self._action_inputs(actions[next_rows]),
                "next_low": self._low[next_rows],
                "next_high": self._high[next_rows],
                "discounts": self._step_discounts[rows],
            }
        return batch

    def fit(self, updates: int, seconds: float, tick: Tick, device: torch.device) -> None:
        steps = self._outputs.steps
        draw_batch = partial(self._draw_batch, torch.cat([steps["logged"][:, None], steps["deployed"]], dim=1))
        objective = _FQEObjective(self._network, len(self._discounts))
        with closing(fit(objective, draw_batch, updates, AdamSettings(_LEARNING_RATE), device, seconds)) as progress:
            for done in progress:
                self.updates = done
                tick(self.updates / updates)

    def take_fit_of(self, other: "FittedQ") -> bool:
        """Takes the network of a fit to the same single decisions, where Q does not depend on the policy.

        Returns False, and takes nothing, if episodes are longer or the other's inputs differ.
        """
        same_problem = (
            self.is_one_step
            and self._layout.choices == other._layout.choices
            and nearly_equal(self._states, other._states)
            and nearly_equal(self._outputs.steps["logged"], other._outputs.steps["logged"])
            and self._rewards.equal(other._rewards)
        )
        if same_problem:
            self._network, self.updates = other._network, other.updates
        return same_problem

    @torch.no_grad()
    def _values(self, rows: Tensor, actions: Tensor) -> Tensor:
        """Q [members, rows, 2, discounts] in the log's units, averaged over actions [steps, samples, ...]."""
        values = []
        for chunk in rows.expand(MEMBERS, -1).split(_CHUNK_ROWS, dim=1):
            action_inputs = self._action_inputs(actions[chunk])
            values.append(
                _q_values(self._network, self._states[chunk], action_inputs, len(self._discounts)).mean(dim=2)
            )
        return self._baseline[rows, None] + self._scale * torch.cat(values, dim=1)

    def results(self) -> list[FittedValue]:
        """One result per discount factor."""
        steps = self._outputs.steps
        first_rows = torch.from_numpy(self._episodes.first_rows)
        all_rows = torch.arange(len(self._states))
        held_out_weights = ~self._folds.steps[..., None] / SPLITS
        q, v = (
            (self._values(all_rows, actions)[:, :, 0] * held_out_weights).sum(dim=0).numpy()
            for actions in (steps["logged"][:, None], steps["weighted"])
        )
        policy_starts = self._values(first_rows, steps["deployed"])[:, :, 0].numpy()
        behaviour_starts = self._values(first_rows, steps["logged"][:, None])[:, :, 1].numpy()
        fold_weights = self._folds.episodes / self._folds.episodes.sum(axis=1, keepdims=True)
        results = []
        for index, head in enumerate(self._heads):
            returns = head.returns
            # A fold's estimate varies with its own fit, and with the initial states that it happens to hold.
            policy_values, behaviour_values = (
                starts.mean(axis=1) + fold_weights @ starts.mean(axis=0) - starts.mean()
                for starts in (policy_starts[..., index], behaviour_starts[..., index])
            )
            value = float(policy_starts[..., index].mean())
            on_log = float(behaviour_starts[..., index].mean() - returns.mean())
            shared_error = abs(on_log) + BIAS_SHARE_OF_GAIN * abs(value - returns.mean())
            results.append(
                FittedValue(
                    value=value,
                    errors=SplitErrors.from_halves(policy_values, shared_error),
                    gain_errors=SplitErrors.from_halves(policy_values - fold_weights @ returns, shared_error),
                    on_log=on_log,
                    on_log_margin=SplitErrors.from_halves(behaviour_values - fold_weights @ returns).margin,
                    needed_updates=round(_MIN_UPDATES_PER_STEP * self._horizons[index]),
                    q=q[:, index],
                    v=v[:, index],
                )
            )
        return results


def _geometric_sum(base: Tensor, count: Tensor) -> Tensor:
    """1 + base + ... + base^(count - 1)."""
    return torch.where(base < 1, (1 - base**count) / (1 - base), count)
