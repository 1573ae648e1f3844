"""Fitted Q evaluation (Le, Voloshin and Yue 2019, "Batch Policy Learning under Constraints")."""

import math
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.algorithms.bc import BC
from offline_rl.connectors.batch import Batch
from offline_rl.estimation.halves import halves
from offline_rl.estimation.importance import Episodes
from offline_rl.estimation.log import Log
from offline_rl.estimation.results import Interval
from offline_rl.estimation.survey import Survey
from offline_rl.learning.learner import Learner
from offline_rl.models.networks import Networks, Trunk

_PAIRS, _STUDENTS_T = 4, 2.776
"""How many splits into halves, and the 97.5% point for as many degrees of freedom."""
_HIDDEN = (64, 64)
_LEARNING_RATE, _TARGET_RATE = 2e-3, 0.1
_NEGLIGIBLE_TAIL = 0.01


@dataclass(frozen=True)
class Horizon:
    """Logged returns stop where episodes are cut off. Where that matters Q stops there too, and is told the step."""

    longest: int
    discount: float
    is_cut: bool

    @classmethod
    def of(cls, log: Log) -> "Horizon":
        open_ended = pc.not_equal(log.trajectories["end"], "terminated").to_numpy()
        tail = float(np.mean(open_ended * log.discount**log.lengths))
        return cls(int(log.lengths.max()), log.discount, tail > _NEGLIGIBLE_TAIL or log.lengths.max() == 1)

    @property
    def steps(self) -> float:
        """The sum of the discounts: what a reward of 1 at every step is worth."""
        if self.discount == 1:
            return self.longest
        return (1 - self.is_cut * self.discount**self.longest) / (1 - self.discount)

    def features(self, steps: Tensor) -> Tensor:
        left = (self.longest - steps.float()).clamp(min=1)
        return torch.stack([2 * left / self.longest - 1, 2 * self.discount**left - 1, 1 / left], dim=1) * self.is_cut


class _QFunctions(nn.Module):
    """Several perceptrons in batched products, over one trunk. Layer normalisation keeps their guesses bounded."""

    def __init__(self, networks: Networks, horizon: Horizon) -> None:
        super().__init__()
        self._layout, self._horizon = networks.actions, horizon
        self.trunk = Trunk(networks.observation_space, networks.settings)
        self._one_choice = self._layout.width == len(self._layout.choices) == 1
        described = sum(self._layout.choices) + self._layout.dimensions
        sizes = [
            self.trunk.size + 3 + described * (not self._one_choice),
            *_HIDDEN,
            described if self._one_choice else 1,
        ]
        self.weights = nn.ParameterList(torch.randn(2 * _PAIRS, a, b) / math.sqrt(3 * a) for a, b in pairwise(sizes))
        self.biases = nn.ParameterList(torch.randn(2 * _PAIRS, 1, b) / math.sqrt(3 * a) for a, b in pairwise(sizes))
        with torch.no_grad():
            self.weights[-1].zero_()
            self.biases[-1].zero_()

    def forward(self, observations: object, steps: Tensor, actions: Tensor) -> Tensor:
        """[members, rows]: the mean over actions [rows, samples, ...]."""
        state = torch.cat([self.trunk(observations), self._horizon.features(steps)], dim=1)
        if self._one_choice:
            return self._heads(state).take_along_dim(actions[None], dim=2).mean(dim=2)
        choices, numbers = self._layout.split(actions)
        hot = [nn.functional.one_hot(choices[..., at], count) for at, count in enumerate(self._layout.choices)]
        inputs = torch.cat([state[:, None].expand(-1, actions.shape[1], -1), *hot, numbers], dim=2)
        return self._heads(inputs.flatten(0, 1)).view(2 * _PAIRS, *actions.shape[:2]).mean(dim=2)

    def _heads(self, inputs: Tensor) -> Tensor:
        values = inputs.expand(2 * _PAIRS, -1, -1)
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, values, weight)
            if number < len(_HIDDEN):
                values = nn.functional.layer_norm(values, values.shape[2:]).relu()
        return values


class FittedQ(Objective):
    """Q of the deployed policy. Each member is fitted to a random half of the episodes.

    The members' spread is a half-sample bootstrap, and those that did not see an episode give its doubly robust terms.
    """

    def __init__(self, log: Log, survey: Survey, episodes: Episodes, updates: int | None) -> None:
        super().__init__()
        self._log, self._actions, self._episodes = log, survey.steps, episodes
        self._horizon = horizon = Horizon.of(log)
        self._trains_on, self._lengths = halves(len(log.lengths), _PAIRS), torch.tensor(log.lengths)
        self._bounds = [float(pick(0, pick(episodes.rewards))) * horizon.steps for pick in (min, max)]
        self._centre = float(episodes.returns.mean())
        self._scale = float(max(np.sqrt(np.mean(episodes.returns**2)), np.sqrt(np.mean(episodes.rewards**2)))) or 1.0
        self.functions = _QFunctions(log.networks, horizon)
        self.targets = self.target_of(self.functions, _TARGET_RATE)
        self.usual_updates = usual_updates(horizon)
        self.updates = updates = updates or self.usual_updates
        learner = Learner(self, BC(learning_rate=_LEARNING_RATE), planned_updates=updates, seed=0)
        with closing(log.batches()) as batches:
            for batch in islice(batches, updates):
                learner.update(batch)
        self.eval()
        self.steps = {name: own.double().numpy() for name, own in log.per_step(self._visit).items()}
        """Per step: `q` of the logged action and `value` of the weighted policy, by members that did not see it."""

    def _q(self, functions: _QFunctions, observations: object, steps: Tensor, actions: Tensor) -> Tensor:
        values: Tensor = self._centre + self._scale * functions(observations, steps, actions)
        return values

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        trajectory, known = batch["trajectory"].long(), batch["has_target"]
        with torch.no_grad():
            discounts = batch["discount"]
            if self._horizon.is_cut:
                known, discounts = batch["mask"], discounts * (batch["step"] + 1 < self._lengths[trajectory])
            after = self._q(self.targets, batch["next_obs"], batch["step"] + 1, self._actions["next"][batch["place"]])
            targets = batch["reward"] + discounts * after.clamp(*self._bounds)
        errors = (
            self._q(self.functions, batch["obs"], batch["step"], batch["action"][:, None]) - targets
        ) / self._scale
        return {"td": Loss((errors.square() * self._trains_on[:, trajectory]).sum(dim=0), known)}

    def _visit(self, batch: Batch) -> dict[str, Tensor]:
        def q(actions: Tensor) -> Tensor:
            return self._q(self.functions, batch["obs"], batch["step"], actions).clamp(*self._bounds)

        unseen = ~self._trains_on[:, batch["trajectory"].long()] / _PAIRS
        return {
            "q": (q(batch["action"][:, None]) * unseen).sum(dim=0),
            "value": (q(self._actions["weighted"][batch["place"]]) * unseen).sum(dim=0),
            "deployed": q(self._actions["deployed"][batch["place"]]).T,
        }

    def with_intervals(self) -> tuple[Interval, Interval]:
        """The mean value of the episodes' first states, and how far that is above their mean return."""
        starts, returns = self.steps["deployed"][self._episodes.firsts], self._episodes.returns
        members, by_episode, own = starts.mean(axis=0), starts.mean(axis=1), self._trains_on.numpy()
        logged = own @ returns / own.sum(axis=1)
        first_states = own @ by_episode / own.sum(axis=1) - by_episode.mean()
        return _from_halves(members + first_states, members.mean()), _from_halves(
            members + first_states - logged, members.mean() - returns.mean()
        )


def usual_updates(horizon: Horizon) -> int:
    return int(np.clip(60 * horizon.steps, 1000, 6000))


def _from_halves(members: np.typing.NDArray[np.float64], value: float) -> Interval:
    """Half the difference between two halves' estimates varies as the whole's estimate does."""
    reach = _STUDENTS_T * math.sqrt(np.mean(np.square((members[:_PAIRS] - members[_PAIRS:]) / 2)))
    return Interval(value=value, low=value - reach, high=value + reach)
