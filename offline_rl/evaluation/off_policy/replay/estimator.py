"""A policy's gain over the log, from replays: of whole episodes, or of a running log until the plant has settled."""

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.evaluation.off_policy.ensemble import MEMBERS
from offline_rl.evaluation.off_policy.progress_monitor import ProgressMonitor, Tick
from offline_rl.evaluation.off_policy.replay.dynamics_model import DynamicsModel
from offline_rl.evaluation.off_policy.replay.simulation import ReplayActor, ReplayedStep, replay_step, start_at
from offline_rl.evaluation.off_policy.results import Series
from offline_rl.evaluation.statistics import SPLITS, Numbers
from offline_rl.models.seen_states import SeenStates
from offline_rl.storage.running_log import in_time_order, plants

_CHAINS, _SETTLING_PERIODS, _SETTLING_STEPS, _MOST_DOUBLINGS = 32, 2, (240, 1500), 3
_REPLAYED_STEPS, _EPISODES = 12_000, (32, 4096)
"""Per member."""
_SAMPLED_STEPS = 4096
_RARE_STATES, _RARE_ACTIONS = 0.002, 0.01
_DRIFT_ERRORS, _SMALLEST_DRIFT = 4, 0.005
_MATCHED_ROWS, _MATCHES = 8192, 4
_STRETCHES, _STRETCH_STEPS, _STRETCH_COLUMNS = 3, 240, 2


@dataclass
class Replayed:
    """What one policy's replay came to."""

    gains: Numbers
    """[members], undiscounted, in the verdict's measure."""
    first_period: Numbers | None = None
    """[members]: for a running log, the gain in discounted return over one period from the log's own states."""
    visited: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """A sample of the model's inputs at the steps that count, with their actions."""
    steps: float = 1.0
    """How many steps' rewards add up to the gain."""
    outlasting: float = 0.0
    """The share of episodes that were still going where the log's longest ended, and that the log never cut off."""
    drifting: list[str] = field(default_factory=list)
    """The columns that had not settled."""
    stretches: list[list[Series]] = field(default_factory=list)

    def sample(self, step: ReplayedStep, counted: Tensor, expected_steps: float) -> None:
        kept = counted & (torch.rand(counted.shape) * expected_steps < _SAMPLED_STEPS)
        self.visited.append((step.inputs[kept], step.actions[kept]))


class ReplayEstimator:
    """Each member replays the half of the episodes that it was not fitted to."""

    def __init__(self, dynamics: DynamicsModel, trajectories: pa.Table, running: bool) -> None:
        self.dynamics, self._running, episodes = dynamics, running, dynamics.episodes
        self._seen = SeenStates(dynamics.states.width)
        self._seen.fit(dynamics.state_vectors, _RARE_STATES, torch.default_generator)
        self._rewards, self._firsts = torch.from_numpy(episodes.rewards), torch.from_numpy(episodes.firsts)
        self._episode_of = torch.from_numpy(np.repeat(np.arange(len(episodes.lengths)), episodes.lengths))
        order, groups = in_time_order(trajectories), plants(trajectories)
        self._unseen = [order[~trained[order]] for trained in dynamics.folds.episodes]
        self._next_period = torch.zeros(MEMBERS, len(order), dtype=torch.long)
        for member, unseen in enumerate(self._unseen):
            # A plant's periods follow each other in time, and after its last comes its first again.
            for periods in np.split(unseen, np.flatnonzero(np.diff(groups[unseen])) + 1):
                self._next_period[member, periods] = torch.from_numpy(np.roll(periods, -1))

    @torch.no_grad()
    def run(self, actor: ReplayActor, watch: ProgressMonitor, title: str, *, extend: bool = True) -> Replayed:
        tick = watch.stage(title)
        return self._long_run(actor, tick, watch, extend) if self._running else self._episodes(actor, tick)

    def _spread(self, count: int) -> Tensor:
        """[members, count]: episodes from all over each member's unseen half."""
        picks = [unseen[(np.arange(count) * len(unseen)) // count] for unseen in self._unseen]
        return torch.from_numpy(np.stack(picks))

    def _episodes(self, actor: ReplayActor, tick: Tick) -> Replayed:
        dynamics, episodes = self.dynamics, self.dynamics.episodes
        lengths, longest = torch.from_numpy(episodes.lengths), int(episodes.lengths.max())
        fewest = min(map(len, self._unseen))
        count = int(np.clip(_REPLAYED_STEPS // longest, *_EPISODES))
        chosen = self._spread(count if count < fewest else fewest * min(count // fewest, 4))
        terminated = dynamics.ends[torch.from_numpy(episodes.lasts)]
        limits = torch.where(terminated, longest, lengths)[chosen]
        position, alive = start_at(dynamics, self._firsts[chosen]), torch.ones_like(chosen).bool()
        result, totals, trace = Replayed(np.zeros(MEMBERS), steps=0), torch.zeros(chosen.shape).double(), []
        for step in range(longest):
            # An episode that outlasts the logged one goes on with the noise of other steps.
            borrowed = step + 1 >= lengths[chosen]
            rows = torch.where(
                borrowed, dynamics.folds.draw(chosen.shape[1], unseen=True), self._firsts[chosen] + step + 1
            )
            replayed, position = replay_step(dynamics, actor, position, rows, borrowed)
            position.restarted.fill_(False)
            totals += position.last_reward * alive
            result.steps += float(alive.float().mean())
            result.sample(replayed, alive, chosen.numel() * float(episodes.lengths.mean()))
            if step < _STRETCH_STEPS:
                trace.append(self._traced(replayed, alive))
            if dynamics.ends.any():
                alive = alive & ~replayed.ends
            if (
                step + 1 == longest > 1
                and terminated.any()
                and (lengths == longest).sum() <= max(1, 0.01 * len(lengths))
            ):
                result.outlasting = float(alive.float().mean())
            if not (alive := alive & (step + 1 < limits)).any():
                break
            tick((step + 1) / longest)
        logged = torch.from_numpy(episodes.with_discount(1).returns)[chosen]
        result.gains = (totals - logged).mean(dim=1).numpy()
        if longest > 1:
            logs = [torch.arange(episodes.firsts[at], episodes.lasts[at] + 1) for at in chosen[:_STRETCHES, 0].tolist()]
            result.stretches = self._stretches(trace, logs)
        return result

    def _long_run(self, actor: ReplayActor, tick: Tick, watch: ProgressMonitor, extend: bool) -> Replayed:
        """The first half of each chain of periods lets the plant settle, and the second is measured."""
        dynamics, episodes = self.dynamics, self.dynamics.episodes
        period = int(np.median(episodes.lengths))
        half = min(period * max(_SETTLING_PERIODS, math.ceil(_SETTLING_STEPS[0] / period)), _SETTLING_STEPS[1])
        chosen = self._spread(_CHAINS)
        starts = self._firsts[chosen]
        if period > half:
            starts = starts + (torch.rand(chosen.shape) * torch.from_numpy(episodes.lengths)[chosen]).long()
        position, never = start_at(dynamics, starts), torch.zeros_like(chosen).bool()
        extras: list[Tensor] = []
        trace, logs = [], []
        first_length = torch.from_numpy(episodes.lengths)[chosen]
        for doubling in range(_MOST_DOUBLINGS + 1):
            result, began, stop = Replayed(np.zeros(MEMBERS)), watch.seconds(), 2 * half * 2**doubling
            midway, before = position, len(extras)
            for step in range(before, stop):
                midway = position if step == stop // 2 else midway
                later = self._firsts[self._next_period.gather(1, self._episode_of[position.rows])]
                rows = torch.where(dynamics.goes_on[position.rows], position.rows + 1, later)
                replayed, position = replay_step(dynamics, actor, position, rows, never)
                extras.append(replayed.extra_reward)
                if step >= stop // 2:
                    result.sample(replayed, ~never, chosen.numel() * stop / 2)
                if step < _STRETCH_STEPS:
                    trace.append(self._traced(replayed, ~never))
                    logs.append(replayed.position.rows[:_STRETCHES, 0])
                tick((step + 1) / stop)
            result.drifting = self._drifting(position.numbers - midway.numbers, position.rows, midway.rows, stop // 2)
            cost_of_doubling = (began - watch.seconds()) * stop / (stop - before)
            if not (extend and result.drifting) or cost_of_doubling > watch.seconds():
                break
        gains = dynamics.reward_scale * torch.stack(extras).double()
        result.gains = gains[stop // 2 :].mean(dim=(0, 2)).numpy()
        if period <= half:
            steps = torch.arange(stop)[:, None, None]
            result.first_period = (
                (gains * episodes.discount**steps * (steps < first_length)).sum(dim=0).mean(dim=1).numpy()
            )
        result.stretches = self._stretches(trace, list(torch.stack(logs).T))
        return result

    def _drifting(self, moves: Tensor, rows: Tensor, earlier_rows: Tensor, steps: int) -> list[str]:
        """The moved numbers that still went one way in nearly all chains, and not just because the log's did."""
        dynamics, numbers = self.dynamics, self.dynamics.states.numbers
        drifting = dynamics.moved_numbers.clone()
        for drift in (moves, moves - (numbers[rows] - numbers[earlier_rows])):
            drift = drift.flatten(0, 1)
            by_chance = _DRIFT_ERRORS * drift.std(dim=0) / math.sqrt(len(drift) / 2)
            drifting &= drift.mean(dim=0).abs() > by_chance.maximum(_SMALLEST_DRIFT * steps * dynamics.change_scale)
        return [dynamics.states.names[at] for at in drifting.nonzero()[:, 0].tolist()]

    def _shown(self, numbers: Tensor, levels: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        dynamics = self.dynamics
        return torch.cat(
            [dynamics.states.values(numbers, levels), dynamics.actions.values(actions), rewards[:, None]], 1
        )

    def _traced(self, step: ReplayedStep, alive: Tensor) -> Tensor:
        """[stretches, columns]: the first trajectory of the first few members, or NaN once it has ended."""
        position, some = step.position, (slice(_STRETCHES), 0)
        rewards = self._rewards[position.rows[some]] + self.dynamics.reward_scale * step.extra_reward[some]
        values = self._shown(position.numbers[some], position.levels[some], step.actions[some], rewards)
        return values.masked_fill(~alive[some][:, None], math.nan)

    def _stretches(self, trace: list[Tensor], logs: list[Tensor]) -> list[list[Series]]:
        """The states that the policy moves most, its first action, and the reward."""
        dynamics, states = self.dynamics, self.dynamics.states
        names, replays = [*states.names, *dynamics.actions.names, "reward"], torch.stack(trace, dim=1)
        logs = [rows[:_STRETCH_STEPS] for rows in logs]
        logged = [
            self._shown(states.numbers[rows], states.levels[rows], dynamics.actions.logged[rows], self._rewards[rows])
            for rows in logs
        ]
        every = torch.cat(logged)
        moved = torch.cat([dynamics.moved_numbers, dynamics.moved_levels]).nonzero()[:, 0]
        shift = (replays.nanmean(dim=(0, 1)) - every.mean(dim=0)).abs() / (every.std(dim=0, correction=0) + 1e-12)
        shown = [*moved[shift[moved].argsort(descending=True)][:_STRETCH_COLUMNS].tolist(), len(states.names), -1]
        return [
            [Series(name=names[at], logged=_rounded(log[:, at]), replayed=_rounded(replay[:, at])) for at in shown]
            for log, replay in zip(logged, replays, strict=True)
        ]

    @torch.no_grad()
    def reach(self, replayed: Replayed) -> tuple[float, float]:
        """The shares of the replayed steps at a state, and with an action, that the log hardly ever had."""
        dynamics, width = self.dynamics, self.dynamics.states.width
        inputs, actions = (torch.cat(parts) for parts in zip(*replayed.visited, strict=True))
        usual = dynamics.behaviour.forward(dynamics.state_vectors).log_prob(dynamics.actions.logged)
        rare = dynamics.behaviour.forward(inputs[:, :width]).log_prob(actions) < np.quantile(usual, _RARE_ACTIONS) - 1
        return float(self._seen.outside(inputs[:, :width]).float().mean()), float(rare.float().mean())

    @torch.no_grad()
    def reward_bias(self, replayed: Replayed) -> float:
        """The model's error at the unseen logged steps that are most like the replayed ones, in the gain's units."""
        dynamics = self.dynamics
        rows = torch.randperm(len(dynamics.inputs))[:_MATCHED_ROWS]
        errors = dynamics.predict(dynamics.inputs[rows].expand(MEMBERS, -1, -1)).reward - dynamics.rewards[rows]
        errors = (errors * ~dynamics.folds.steps[:, rows]).sum(dim=0) / SPLITS
        inputs = torch.cat([inputs for inputs, _ in replayed.visited])
        matches = [
            torch.cdist(chunk, dynamics.inputs[rows]).topk(min(_MATCHES, len(rows)), largest=False).indices
            for chunk in inputs.split(1024)
        ]
        return float(errors[torch.cat(matches)].mean() - errors.mean()) * dynamics.reward_scale * replayed.steps


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.6g}") for value in values[~values.isnan()].tolist()]
