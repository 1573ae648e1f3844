"""A model of what another state and action would have changed about a logged step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.cross_fitting import Folds
from offline_rl.evaluation.off_policy.ensemble import BATCH_SIZE, MEMBERS, Ensemble
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.progress_monitor import Tick
from offline_rl.evaluation.off_policy.replay.step_matrices import ActionMatrix, StateMatrix
from offline_rl.evaluation.statistics import SPLITS
from offline_rl.learning.supervised import descend, fit_clone
from offline_rl.models.behaviour_clone import BehaviourClone

_LEARNING_RATE, _WEIGHT_DECAY = 1e-2, 0.02
_EPOCHS, _USUAL_UPDATES = 40, (200, 2000)
_ONE_STEP_UPDATES = 600
_FIRST_FIT = 0.3
"""The length of the fit that only finds the moved columns, as a share of the main one's."""
_PROBE_ROWS, _PROBE_STEPS = 512, 16
_SMALLEST_EFFECT, _SMALLEST_LOSS, _CLEARLY = 0.05, 0.01, 3


@dataclass(frozen=True)
class Prediction:
    """Each is [members, rows, ...]. `change` and `logits` are for the moved numbers and categories alone."""

    reward: Tensor
    ending: Tensor
    """The logit of termination."""
    change: Tensor
    logits: list[Tensor]


class DynamicsModel:
    """Only the columns that actions move, at once or through other columns, are modelled.

    The rest, such as the clock and the weather, are the log's to tell.
    """

    def __init__(self, states: StateMatrix, actions: ActionMatrix, episodes: EpisodeSteps, terminated: Array) -> None:
        self.states, self.actions, self.episodes = states, actions, episodes
        self.folds = Folds(episodes.lengths)
        steps = len(episodes.rewards)
        self.goes_on, self.ends = torch.ones(steps, dtype=torch.bool), torch.zeros(steps, dtype=torch.bool)
        self.goes_on[episodes.lasts], self.ends[episodes.lasts[terminated]] = False, True
        self.following = torch.arange(steps) + self.goes_on
        self.changes = states.numbers[self.following] - states.numbers
        changes = self.changes[self.goes_on] if self.goes_on.any() else self.changes
        self._mean_change = changes.mean(dim=0)
        self.change_scale = (changes - self._mean_change).square().mean(dim=0).sqrt()
        self.reward_scale = float(episodes.rewards.std())
        self.rewards = torch.from_numpy((episodes.rewards - episodes.rewards.mean()) / (self.reward_scale or 1)).float()
        self.state_vectors = states.vectors(states.numbers, states.levels)
        self.inputs = torch.cat([self.state_vectors, actions.vectors(actions.logged)], dim=1)
        self._usual_ending = self.ends.float().mean().logit(eps=1e-6)
        self.behaviour = BehaviourClone(states.width, actions.layout)
        self.moved_numbers = self.change_scale > 0
        self.moved_levels = (states.levels[self.following] != states.levels).any(dim=0)
        self.usual_updates = int(np.clip(_EPOCHS * steps / 2 / BATCH_SIZE, *_USUAL_UPDATES))
        if not self.goes_on.any():
            self.usual_updates = min(self.usual_updates, _ONE_STEP_UPDATES)
        self.updates = 0

    def fit(self, seconds: float, tick: Tick) -> None:
        fit_clone(self.behaviour, self.state_vectors, self.actions.logged, None, self.folds.steps[0], lambda _: tick(0))
        with torch.no_grad():
            numbers = self.actions.layout.split(self.actions.logged)[1]
            self._action_noise = numbers - self.actions.layout.split(self.behaviour(self.state_vectors).greedy())[1]
            self._action_range = numbers.amin(dim=0), numbers.amax(dim=0)
        first = _FIRST_FIT / (1 + _FIRST_FIT)
        if self.goes_on.any():
            self._fit(round(_FIRST_FIT * self.usual_updates), first * seconds, lambda share: tick(first * share))
            self._find_moved_columns()
        self._fit(self.usual_updates, (1 - first) * seconds, lambda share: tick(first + (1 - first) * share))

    def _fit(self, updates: int, seconds: float, tick: Tick) -> None:
        self.level_columns = self.moved_levels.nonzero()[:, 0].tolist()
        self._widths = [1, 1, int(self.moved_numbers.sum()), *(self.states.counts[at] for at in self.level_columns)]
        self._network = network = Ensemble(self.inputs.shape[1], sum(self._widths), bounded=False)
        self._mean, self._scale = self._mean_change[self.moved_numbers], self.change_scale[self.moved_numbers]
        changes, may_end = self.changes[:, self.moved_numbers], bool(self.ends.any() and self.goes_on.any())

        def loss() -> Tensor:
            rows = self.folds.draw()
            predicted = self.predict(self.inputs[rows])
            onward = ((predicted.change - changes[rows]) / self._scale).square().sum(dim=2)
            for at, logits in zip(self.level_columns, predicted.logits, strict=True):
                onward = onward - logits.log_softmax(dim=2).gather(2, self.next_levels(rows, at)[..., None])[..., 0]
            total = ((predicted.reward - self.rewards[rows]).square() + onward * self.goes_on[rows]).mean()
            if may_end:
                total = total + nn.functional.binary_cross_entropy_with_logits(
                    predicted.ending, self.ends[rows].float()
                )
            return total

        decay = (network.weights, _WEIGHT_DECAY)
        for done in descend(network, loss, updates, _LEARNING_RATE, decay=decay, seconds=seconds):
            self.updates = done
            tick(self.updates / updates)

    def next_levels(self, rows: Tensor, column: int) -> Tensor:
        return self.states.levels[self.following[rows], column]

    def predict(self, inputs: Tensor) -> Prediction:
        reward, ending, change, *logits = self._network(inputs).split(self._widths, dim=2)
        return Prediction(
            reward[..., 0], ending[..., 0] + self._usual_ending, self._mean + self._scale * change, logits
        )

    def logging_actions(self, state_vectors: Tensor) -> Tensor:
        """[rows, ...]: drawn as the log's own policy would. Numbers get the noise of random logged steps."""
        layout, distribution = self.actions.layout, self.behaviour.forward(state_vectors)
        choices = layout.split(distribution.sample(torch.randn(len(state_vectors), layout.width))[0])[0]
        noise = self._action_noise[torch.randint(len(self._action_noise), (len(state_vectors),))]
        return self.actions.join(choices, (layout.split(distribution.greedy())[1] + noise).clamp(*self._action_range))

    def _find_moved_columns(self) -> None:
        """A category that is found to be moved may move others, so the probe is repeated with it set free."""
        free = torch.zeros_like(self.moved_levels)
        numbers, levels = self._probe(free)
        while (levels & ~free).any():
            free = free | levels
            numbers, levels = self._probe(free)
        self.moved_numbers, self.moved_levels = numbers, free

    @torch.no_grad()
    def _probe(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Follows logged stretches under other draws of the log's own policy, and flags the columns that they move.

        For a number, members of different halves must agree on the shift. A category's logged value must be predicted
        clearly worse from the other draws. Only the `free` categories may leave their logged values.
        """
        states, rows = self.states, self.goes_on.nonzero()[:, 0]
        rows = first = rows[torch.randint(len(rows), (_PROBE_ROWS,))]
        offsets = torch.zeros(MEMBERS, _PROBE_ROWS, states.numbers.shape[1])
        levels, losses = states.levels[rows].repeat(MEMBERS, 1, 1), torch.zeros(states.levels.shape)
        for _ in range(min(_PROBE_STEPS, int(self.episodes.lengths.max()) - 1)):
            drawn = self.actions.vectors(self.logging_actions(self.state_vectors[rows])).expand(MEMBERS, -1, -1)
            other = self.predict(torch.cat([states.vectors(states.numbers[rows] + offsets, levels), drawn], dim=2))
            logged, going = self.predict(self.inputs[rows].expand(MEMBERS, -1, -1)), self.goes_on[rows]
            offsets[..., self.moved_numbers] += (other.change - logged.change) * going[:, None]
            for number, at in enumerate(self.level_columns):
                chances, logged_chances = other.logits[number].softmax(dim=2), logged.logits[number].softmax(dim=2)
                outcome = self.next_levels(rows, at).expand(MEMBERS, -1)
                lost = (logged_chances - chances).gather(2, outcome[..., None])[..., 0]
                losses[rows[going], at] = ((lost * ~self.folds.steps[:, rows]).sum(dim=0) / SPLITS)[going]
                drawn = counterfactual(outcome, logged_chances, chances) if free[at] else outcome
                levels[..., at] = torch.where(going, drawn, levels[..., at])
            rows = self.following[rows]
        agreed = (offsets[:SPLITS] * offsets[SPLITS:]).mean(dim=(0, 1))
        travelled = (states.numbers[rows] - states.numbers[first]).square().mean(dim=0)
        switches = ((states.levels[self.following] != states.levels) & (losses != 0)).sum(dim=0)
        least = (_CLEARLY * losses.square().sum(dim=0).sqrt()).maximum(_SMALLEST_LOSS * switches)
        return agreed > _SMALLEST_EFFECT**2 * travelled, losses.sum(dim=0) > least


def counterfactual(logged: Tensor, logged_chances: Tensor, chances: Tensor) -> Tensor:
    """A draw from `chances` [..., values] that equals the `logged` draw from `logged_chances` as often as it can."""
    ratio = (chances / logged_chances.clamp(min=1e-12)).gather(-1, logged[..., None])[..., 0]
    surplus = (chances - logged_chances).clamp(min=0)
    other = (surplus / torch.empty_like(surplus).exponential_()).argmax(dim=-1)
    return torch.where(torch.rand_like(ratio) < ratio, logged, other)
