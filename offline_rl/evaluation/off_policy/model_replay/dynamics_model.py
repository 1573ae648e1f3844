"""A dynamics and reward model, which predicts how a logged step would differ under another state and action."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.connectors.batch import Batch
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.cross_fitting import Folds
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.mlp_ensemble import BATCH_SIZE, MEMBERS, Ensemble
from offline_rl.evaluation.off_policy.model_replay.step_matrices import ActionMatrix, StateMatrix
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.evaluation.statistics import SPLITS
from offline_rl.learning.supervised import AdamSettings, fit, fit_clone
from offline_rl.models.behaviour_clone import BehaviourClone

_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 0.02
_EPOCHS = 40
_DEFAULT_UPDATES_RANGE = (200, 2000)
_ONE_STEP_UPDATES = 600
_FIRST_FIT_RATIO = 0.3
"""The length of the first fit, which only finds the controlled columns, relative to the main fit's."""
_PROBE_ROWS, _PROBE_STEPS = 512, 16
_MIN_EFFECT = 0.05
_MIN_PROBABILITY_DROP = 0.01
_MIN_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Prediction:
    """Each is [members, rows, ...]. `change` and `logits` cover only the controlled numbers and categories."""

    reward: Tensor
    termination_logit: Tensor
    change: Tensor
    logits: list[Tensor]


class _DynamicsObjective(Objective):
    """The ensemble and its losses. The batch's columns are [members, rows, ...]."""

    mean_change: Tensor
    change_scale: Tensor
    base_logit: Tensor

    def __init__(
        self, inputs: int, mean_change: Tensor, change_scale: Tensor, level_counts: Sequence[int], base_logit: Tensor
    ) -> None:
        """`base_logit` is that of terminating, over the whole log."""
        super().__init__()
        self._widths = [1, 1, len(mean_change), *level_counts]
        self.network = Ensemble(inputs, sum(self._widths), bounded=False)
        self.weight_decays = dict.fromkeys(self.network.weights, _WEIGHT_DECAY)
        self.register_buffer("mean_change", mean_change)
        self.register_buffer("change_scale", change_scale)
        self.register_buffer("base_logit", base_logit)

    def predict(self, inputs: Tensor) -> Prediction:
        reward, termination_logit, change, *logits = self.network(inputs).split(self._widths, dim=2)
        change = self.mean_change + self.change_scale * change
        return Prediction(reward[..., 0], termination_logit[..., 0] + self.base_logit, change, logits)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        predicted = self.predict(batch["inputs"])
        state_loss = ((predicted.change - batch["changes"]) / self.change_scale).square().sum(dim=2)
        for head, logits in enumerate(predicted.logits):
            state_loss = state_loss - logits.log_softmax(dim=2).gather(2, batch["next_levels"][..., head, None])[..., 0]
        losses = {"reward": (predicted.reward - batch["rewards"]).square(), "state": state_loss * batch["has_next"]}
        if "terminal" in batch:
            losses["termination"] = nn.functional.binary_cross_entropy_with_logits(
                predicted.termination_logit, batch["terminal"], reduction="none"
            )
        return {name: Loss(values.mean(dim=0)) for name, values in losses.items()}


class DynamicsModel:
    """Models only the controlled columns: those that actions affect, directly or through other columns.

    Exogenous columns, such as the clock and the weather, are read from the log.
    """

    def __init__(self, states: StateMatrix, actions: ActionMatrix, episodes: EpisodeSteps, terminated: Array) -> None:
        self.states, self.actions, self.episodes = states, actions, episodes
        self.folds = Folds(episodes.lengths)
        steps = len(episodes.rewards)
        self.has_next = torch.ones(steps, dtype=torch.bool)
        self.has_next[episodes.last_rows] = False
        self.terminal = torch.zeros(steps, dtype=torch.bool)
        self.terminal[episodes.last_rows[terminated]] = True
        self.next_rows = torch.arange(steps) + self.has_next
        self.changes = states.numbers[self.next_rows] - states.numbers
        changes = self.changes[self.has_next] if self.has_next.any() else self.changes
        self._mean_change = changes.mean(dim=0)
        self.change_scale = (changes - self._mean_change).square().mean(dim=0).sqrt()
        self.reward_scale = float(episodes.rewards.std())
        self.rewards = torch.from_numpy((episodes.rewards - episodes.rewards.mean()) / (self.reward_scale or 1)).float()
        self.state_vectors = states.vectors(states.numbers, states.levels)
        self.inputs = torch.cat([self.state_vectors, actions.vectors(actions.logged)], dim=1)
        self._base_termination_logit = self.terminal.float().mean().logit(eps=1e-6)
        self.behaviour = BehaviourClone(states.width, actions.layout)
        self.controlled_numbers = self.change_scale > 0
        self.controlled_levels = (states.levels[self.next_rows] != states.levels).any(dim=0)
        self.default_updates = int(np.clip(_EPOCHS * steps / 2 / BATCH_SIZE, *_DEFAULT_UPDATES_RANGE))
        if not self.has_next.any():
            self.default_updates = min(self.default_updates, _ONE_STEP_UPDATES)
        self.updates = 0

    def fit(self, seconds: float, tick: Tick, device: torch.device) -> None:
        first_half = self.folds.steps[0]
        fit_clone(self.behaviour, self.state_vectors, self.actions.logged, None, first_half, lambda _: tick(0), device)
        with torch.no_grad():
            numbers = self.actions.layout.split(self.actions.logged)[1]
            self._action_noise = numbers - self.actions.layout.split(self.behaviour(self.state_vectors).greedy())[1]
            self._action_range = numbers.amin(dim=0), numbers.amax(dim=0)
        first_share = _FIRST_FIT_RATIO / (1 + _FIRST_FIT_RATIO)
        if self.has_next.any():
            first_updates = round(_FIRST_FIT_RATIO * self.default_updates)
            self._fit(first_updates, first_share * seconds, lambda share: tick(first_share * share), device)
            self._find_controlled_columns()
        main_share = 1 - first_share
        self._fit(
            self.default_updates, main_share * seconds, lambda share: tick(first_share + main_share * share), device
        )

    def _fit(self, updates: int, seconds: float, tick: Tick, device: torch.device) -> None:
        self.level_columns = self.controlled_levels.nonzero()[:, 0].tolist()
        self._objective = _DynamicsObjective(
            self.inputs.shape[1],
            self._mean_change[self.controlled_numbers],
            self.change_scale[self.controlled_numbers],
            [self.states.counts[column] for column in self.level_columns],
            self._base_termination_logit,
        )
        changes = self.changes[:, self.controlled_numbers]
        levels = self.states.levels[:, self.controlled_levels]
        may_terminate = bool(self.terminal.any() and self.has_next.any())

        def draw_batch() -> Batch:
            rows = self.folds.draw()
            batch = {
                "mask": torch.ones(rows.shape[1], dtype=torch.bool),
                "inputs": self.inputs[rows],
                "rewards": self.rewards[rows],
                "changes": changes[rows],
                "next_levels": levels[self.next_rows[rows]],
                "has_next": self.has_next[rows],
            }
            if may_terminate:
                batch["terminal"] = self.terminal[rows].float()
            return batch

        settings = AdamSettings(_LEARNING_RATE)
        with closing(fit(self._objective, draw_batch, updates, settings, device, seconds)) as progress:
            for done in progress:
                self.updates = done
                tick(self.updates / updates)

    def next_levels(self, rows: Tensor, column: int) -> Tensor:
        return self.states.levels[self.next_rows[rows], column]

    def predict(self, inputs: Tensor) -> Prediction:
        return self._objective.predict(inputs)

    def behaviour_actions(self, state_vectors: Tensor) -> Tensor:
        """[rows, ...]: samples of the cloned behaviour policy. Numbers get the residuals of random logged steps."""
        layout = self.actions.layout
        distribution = self.behaviour.forward(state_vectors)
        choices = layout.split(distribution.sample(torch.randn(len(state_vectors), layout.width))[0])[0]
        noise = self._action_noise[torch.randint(len(self._action_noise), (len(state_vectors),))]
        return self.actions.join(choices, (layout.split(distribution.greedy())[1] + noise).clamp(*self._action_range))

    def _find_controlled_columns(self) -> None:
        """A controlled category may affect other columns, so the probe is repeated with each new one free to change."""
        free = torch.zeros_like(self.controlled_levels)
        numbers, levels = self._probe(free)
        while (levels & ~free).any():
            free = free | levels
            numbers, levels = self._probe(free)
        self.controlled_numbers, self.controlled_levels = numbers, free

    @torch.no_grad()
    def _probe(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Masks of the numbers and categories that change when logged steps are replayed with resampled actions.

        For a number, members trained on opposite halves must agree on the shift. For a category, the resampled actions
        must predict its logged value clearly worse. Only the `free` categories may leave their logged values.
        """
        states = self.states
        candidates = self.has_next.nonzero()[:, 0]
        rows = start_rows = candidates[torch.randint(len(candidates), (_PROBE_ROWS,))]
        offsets = torch.zeros(MEMBERS, _PROBE_ROWS, states.numbers.shape[1])
        levels = states.levels[rows].repeat(MEMBERS, 1, 1)
        drops = torch.zeros(states.levels.shape)
        for _ in range(min(_PROBE_STEPS, int(self.episodes.lengths.max()) - 1)):
            actions = self.actions.vectors(self.behaviour_actions(self.state_vectors[rows])).expand(MEMBERS, -1, -1)
            resampled = self.predict(
                torch.cat([states.vectors(states.numbers[rows] + offsets, levels), actions], dim=2)
            )
            logged = self.predict(self.inputs[rows].expand(MEMBERS, -1, -1))
            has_next = self.has_next[rows]
            offsets[..., self.controlled_numbers] += (resampled.change - logged.change) * has_next[:, None]
            for head, column in enumerate(self.level_columns):
                probabilities = resampled.logits[head].softmax(dim=2)
                logged_probabilities = logged.logits[head].softmax(dim=2)
                outcome = self.next_levels(rows, column).expand(MEMBERS, -1)
                drop = (logged_probabilities - probabilities).gather(2, outcome[..., None])[..., 0]
                drops[rows[has_next], column] = ((drop * ~self.folds.steps[:, rows]).sum(dim=0) / SPLITS)[has_next]
                drawn = counterfactual_draw(outcome, logged_probabilities, probabilities) if free[column] else outcome
                levels[..., column] = torch.where(has_next, drawn, levels[..., column])
            rows = self.next_rows[rows]
        agreed_shift = (offsets[:SPLITS] * offsets[SPLITS:]).mean(dim=(0, 1))
        logged_shift = (states.numbers[rows] - states.numbers[start_rows]).square().mean(dim=0)
        switches = ((states.levels[self.next_rows] != states.levels) & (drops != 0)).sum(dim=0)
        min_drop = (_MIN_STANDARD_ERRORS * drops.square().sum(dim=0).sqrt()).maximum(_MIN_PROBABILITY_DROP * switches)
        return agreed_shift > _MIN_EFFECT**2 * logged_shift, drops.sum(dim=0) > min_drop


def counterfactual_draw(logged: Tensor, logged_probabilities: Tensor, probabilities: Tensor) -> Tensor:
    """A maximal coupling: a draw from `probabilities` [..., values] that equals `logged` as often as possible."""
    ratio = (probabilities / logged_probabilities.clamp(min=1e-12)).gather(-1, logged[..., None])[..., 0]
    surplus = (probabilities - logged_probabilities).clamp(min=0)
    redrawn = (surplus / torch.empty_like(surplus).exponential_()).argmax(dim=-1)
    return torch.where(torch.rand_like(ratio) < ratio, logged, redrawn)
