"""Estimates a policy's gain over the log by replaying whole episodes, or a running log until it is in steady state."""

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.evaluation.off_policy.action_gaps import POOL_ROWS, ActionGaps, sampled_rows
from offline_rl.evaluation.off_policy.mlp_ensemble import MEMBERS
from offline_rl.evaluation.off_policy.model_replay.dynamics_model import DynamicsModel
from offline_rl.evaluation.off_policy.model_replay.simulation import ReplayActor, ReplayedStep, replay_step, start_at
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor, Tick
from offline_rl.evaluation.off_policy.results import Series
from offline_rl.evaluation.statistics import SPLITS, Numbers
from offline_rl.models.seen_states import SeenStates
from offline_rl.storage.continuing_task_detection import group_codes, in_time_order

_CHAINS = 32
_BURN_IN_PERIODS = 2
_BURN_IN_STEPS_RANGE = (240, 1500)
_MAX_DOUBLINGS = 3
_STEPS_PER_MEMBER = 12_000
_EPISODES_PER_MEMBER_RANGE = (32, 4096)
_SAMPLED_STEPS = 4096
_SURVIVAL_FACTOR, _MAX_SURVIVAL = 8, 3000
_RARE_STATE_QUANTILE, _RARE_ACTION_QUANTILE = 0.002, 0.01
_DRIFT_STANDARD_ERRORS = 4
_MIN_DRIFT = 0.005
_NEIGHBOUR_POOL_ROWS = 8192
_NEIGHBOURS = 4
_STRETCHES, _STRETCH_STEPS, _STRETCH_COLUMNS = 3, 240, 2


@dataclass
class ReplayResult:
    """The result of replaying one policy."""

    gains: Numbers
    """[members], undiscounted, in the verdict's measure."""
    first_period: Numbers | None = None
    """[members]: for a running log, the gain in discounted return over one period from the log's own states."""
    visited: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """A sample of the model's inputs at the measured steps, with their actions."""
    steps: float = 1.0
    """How many steps' rewards add up to the gain."""
    outlasting: float = 0.0
    """The share of episodes that outlast the log's longest, if the log shows no time limit."""
    drifting: list[str] = field(default_factory=list)
    """The columns that had not reached a steady state."""
    stretches: list[list[Series]] = field(default_factory=list)

    def sample(self, step: ReplayedStep, measured: Tensor, expected_steps: float) -> None:
        sampled = measured & (torch.rand(measured.shape) * expected_steps < _SAMPLED_STEPS)
        self.visited.append((step.inputs[sampled], step.actions[sampled]))

    def nearest_rows(self, pool: Tensor) -> Tensor:
        """[visited, neighbours]: the rows of `pool`, logged inputs of the model, nearest to each visited one."""
        chunks = torch.cat([inputs for inputs, _ in self.visited]).split(1024)
        count = min(_NEIGHBOURS, len(pool))
        return torch.cat([torch.cdist(chunk, pool).topk(count, largest=False).indices for chunk in chunks])


def neighbour_pool(dynamics: DynamicsModel) -> Tensor:
    """Random logged rows, at which a model's held-out error is looked up."""
    return torch.randperm(len(dynamics.inputs))[:_NEIGHBOUR_POOL_ROWS]


def fit_seen_states(dynamics: DynamicsModel) -> SeenStates:
    seen_states = SeenStates(dynamics.states.width)
    seen_states.fit(dynamics.state_vectors, _RARE_STATE_QUANTILE, torch.default_generator)
    return seen_states


class ReplayEstimator:
    """Each ensemble member replays its held-out half of the episodes."""

    def __init__(
        self, dynamics: DynamicsModel, seen_states: SeenStates, trajectories: pa.Table, is_running_log: bool
    ) -> None:
        self.dynamics, self._is_running_log = dynamics, is_running_log
        episodes = dynamics.episodes
        self._seen_states = seen_states
        self._rewards, self._first_rows = torch.from_numpy(episodes.rewards), torch.from_numpy(episodes.first_rows)
        self._episode_of = torch.from_numpy(np.repeat(np.arange(len(episodes.lengths)), episodes.lengths))
        order, groups = in_time_order(trajectories), group_codes(trajectories)
        self._held_out = [order[~trained[order]] for trained in dynamics.folds.episodes]
        self._next_period = torch.zeros(MEMBERS, len(order), dtype=torch.long)
        for member, held_out in enumerate(self._held_out):
            # A group's periods are chained in time order, and wrap around from the last to the first.
            for periods in np.split(held_out, np.flatnonzero(np.diff(groups[held_out])) + 1):
                self._next_period[member, periods] = torch.from_numpy(np.roll(periods, -1))

    @torch.no_grad()
    def run(self, actor: ReplayActor, monitor: ProgressMonitor, title: str, *, extend: bool = True) -> ReplayResult:
        tick = monitor.stage(title)
        return (
            self._replay_long_run(actor, tick, monitor, extend)
            if self._is_running_log
            else self._replay_episodes(actor, tick)
        )

    @torch.no_grad()
    def gains_of_surviving(self, actor: ReplayActor, tick: Tick) -> Numbers:
        """[members]: the gains if episodes may run far past the log's longest, but earn only in states it has seen.

        It tells apart policies that all outlast the log.
        """
        longest = int(self.dynamics.episodes.lengths.max())
        return self._replay_episodes(actor, tick, max(longest, min(_SURVIVAL_FACTOR * longest, _MAX_SURVIVAL))).gains

    def _pick_episodes(self, count: int) -> Tensor:
        """[members, count]: evenly spaced episodes from each member's held-out half."""
        picks = [held_out[(np.arange(count) * len(held_out)) // count] for held_out in self._held_out]
        return torch.from_numpy(np.stack(picks))

    def _replay_episodes(self, actor: ReplayActor, tick: Tick, horizon: int | None = None) -> ReplayResult:
        dynamics, episodes = self.dynamics, self.dynamics.episodes
        lengths = torch.from_numpy(episodes.lengths)
        longest = int(episodes.lengths.max())
        horizon = horizon or longest
        available = min(map(len, self._held_out))
        count = int(np.clip(_STEPS_PER_MEMBER // horizon, *_EPISODES_PER_MEMBER_RANGE))
        chosen = self._pick_episodes(count if count < available else available * min(count // available, 4))
        terminated = dynamics.terminal[torch.from_numpy(episodes.last_rows)]
        limits = torch.where(terminated, horizon, lengths)[chosen]
        state = start_at(dynamics, self._first_rows[chosen])
        alive = torch.ones_like(chosen).bool()
        result = ReplayResult(np.zeros(MEMBERS), steps=0)
        returns = torch.zeros(chosen.shape).double()
        trace = []
        for step in range(horizon):
            # An episode that outlasts the logged one continues with the noise of random held-out steps.
            past_end = step + 1 >= lengths[chosen]
            rows = torch.where(
                past_end, dynamics.folds.draw(chosen.shape[1], unseen=True), self._first_rows[chosen] + step + 1
            )
            replayed, state = replay_step(dynamics, actor, state, rows, past_end)
            state.restarted.fill_(False)
            earning = alive if step < longest else alive & ~self._outside(replayed.inputs)
            returns += state.previous_reward * earning
            result.steps += float(alive.float().mean())
            result.sample(replayed, alive, chosen.numel() * float(episodes.lengths.mean()))
            if step < _STRETCH_STEPS:
                trace.append(self._trace_row(replayed, alive))
            if dynamics.terminal.any():
                alive = alive & ~replayed.terminated
            # If many logged episodes have the longest length, that is a time limit, which nothing could outlast.
            if (
                step + 1 == longest > 1
                and terminated.any()
                and (lengths == longest).sum() <= max(1, 0.01 * len(lengths))
            ):
                result.outlasting = float(alive.float().mean())
            alive = alive & (step + 1 < limits)
            if not alive.any():
                break
            tick((step + 1) / horizon)
        logged_returns = torch.from_numpy(episodes.with_discount(1).returns)[chosen]
        result.gains = (returns - logged_returns).mean(dim=1).numpy()
        if longest > 1:
            logged_rows = [
                torch.arange(episodes.first_rows[episode], episodes.last_rows[episode] + 1)
                for episode in chosen[:_STRETCHES, 0].tolist()
            ]
            result.stretches = self._stretches(trace, logged_rows)
        return result

    def _outside(self, inputs: Tensor) -> Tensor:
        """Whether the state in each of the model's inputs [..., width] is one that the log has not seen."""
        states = inputs[..., : self.dynamics.states.width]
        return self._seen_states.outside(states.flatten(0, -2)).view(states.shape[:-1])

    def _replay_long_run(self, actor: ReplayActor, tick: Tick, monitor: ProgressMonitor, extend: bool) -> ReplayResult:
        """Replays chains of periods: the first half of each is burn-in, and the second is measured.

        If `extend`, the chains double in length while a column still drifts and there is time.
        """
        dynamics, episodes = self.dynamics, self.dynamics.episodes
        period = int(np.median(episodes.lengths))
        burn_in = min(
            period * max(_BURN_IN_PERIODS, math.ceil(_BURN_IN_STEPS_RANGE[0] / period)), _BURN_IN_STEPS_RANGE[1]
        )
        chosen = self._pick_episodes(_CHAINS)
        starts = self._first_rows[chosen]
        if period > burn_in:
            starts = starts + (torch.rand(chosen.shape) * torch.from_numpy(episodes.lengths)[chosen]).long()
        state = start_at(dynamics, starts)
        past_end = torch.zeros_like(chosen).bool()
        alive = ~past_end
        extra_rewards: list[Tensor] = []
        trace, logged_rows = [], []
        first_length = torch.from_numpy(episodes.lengths)[chosen]
        for doubling in range(_MAX_DOUBLINGS + 1):
            result = ReplayResult(np.zeros(MEMBERS))
            seconds_before = monitor.seconds_left()
            stop = 2 * burn_in * 2**doubling
            midway = state
            start = len(extra_rewards)
            for step in range(start, stop):
                if step == stop // 2:
                    midway = state
                next_period_rows = self._first_rows[self._next_period.gather(1, self._episode_of[state.rows])]
                rows = torch.where(dynamics.has_next[state.rows], state.rows + 1, next_period_rows)
                replayed, state = replay_step(dynamics, actor, state, rows, past_end)
                extra_rewards.append(replayed.extra_reward)
                if step >= stop // 2:
                    result.sample(replayed, alive, chosen.numel() * stop / 2)
                if step < _STRETCH_STEPS:
                    trace.append(self._trace_row(replayed, alive))
                    logged_rows.append(replayed.state.rows[:_STRETCHES, 0])
                tick((step + 1) / stop)
            result.drifting = self._drifting(state.numbers - midway.numbers, state.rows, midway.rows, stop // 2)
            cost_of_doubling = (seconds_before - monitor.seconds_left()) * stop / (stop - start)
            if not (extend and result.drifting) or cost_of_doubling > monitor.seconds_left():
                break
        gains = dynamics.reward_scale * torch.stack(extra_rewards).double()
        result.gains = gains[stop // 2 :].mean(dim=(0, 2)).numpy()
        if period <= burn_in:
            steps = torch.arange(stop)[:, None, None]
            result.first_period = (
                (gains * episodes.discount**steps * (steps < first_length)).sum(dim=0).mean(dim=1).numpy()
            )
        result.stretches = self._stretches(trace, list(torch.stack(logged_rows).T))
        return result

    def _drifting(self, changes: Tensor, rows: Tensor, earlier_rows: Tensor, steps: int) -> list[str]:
        """The columns that still drift one way at the end of the replay, whether or not the log's trend is removed."""
        dynamics, numbers = self.dynamics, self.dynamics.states.numbers
        drifting = dynamics.controlled_numbers.clone()
        for drift in (changes, changes - (numbers[rows] - numbers[earlier_rows])):
            drift = drift.flatten(0, 1)
            noise = _DRIFT_STANDARD_ERRORS * drift.std(dim=0) / math.sqrt(len(drift) / 2)
            drifting &= drift.mean(dim=0).abs() > noise.maximum(_MIN_DRIFT * steps * dynamics.change_scale)
        return [dynamics.states.names[column] for column in drifting.nonzero()[:, 0].tolist()]

    def _display_rows(self, numbers: Tensor, levels: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        """[rows, columns]: the state, the action and the reward, in the log's units."""
        dynamics = self.dynamics
        return torch.cat(
            [dynamics.states.values(numbers, levels), dynamics.actions.values(actions), rewards[:, None]], 1
        )

    def _trace_row(self, step: ReplayedStep, alive: Tensor) -> Tensor:
        """[stretches, columns]: the first trajectory of the first few members, or NaN once it has ended."""
        state = step.state
        traced = (slice(_STRETCHES), 0)
        rewards = self._rewards[state.rows[traced]] + self.dynamics.reward_scale * step.extra_reward[traced]
        values = self._display_rows(state.numbers[traced], state.levels[traced], step.actions[traced], rewards)
        return values.masked_fill(~alive[traced][:, None], math.nan)

    def _stretches(self, trace: list[Tensor], logged_rows: list[Tensor]) -> list[list[Series]]:
        """Logged and replayed series of the state columns that shift most, the first action, and the reward."""
        dynamics, states = self.dynamics, self.dynamics.states
        names = [*states.names, *dynamics.actions.names, "reward"]
        replays = torch.stack(trace, dim=1)
        logged_rows = [rows[:_STRETCH_STEPS] for rows in logged_rows]
        logged = [
            self._display_rows(
                states.numbers[rows], states.levels[rows], dynamics.actions.logged[rows], self._rewards[rows]
            )
            for rows in logged_rows
        ]
        all_logged = torch.cat(logged)
        controlled = torch.cat([dynamics.controlled_numbers, dynamics.controlled_levels]).nonzero()[:, 0]
        shift = (replays.nanmean(dim=(0, 1)) - all_logged.mean(dim=0)).abs() / (
            all_logged.std(dim=0, correction=0) + 1e-12
        )
        most_shifted = controlled[shift[controlled].argsort(descending=True)][:_STRETCH_COLUMNS].tolist()
        shown_columns = [*most_shifted, len(states.names), -1]
        return [
            [
                Series(name=names[column], logged=_rounded(log[:, column]), replayed=_rounded(replay[:, column]))
                for column in shown_columns
            ]
            for log, replay in zip(logged, replays, strict=True)
        ]

    @torch.no_grad()
    def out_of_support(self, replayed: ReplayResult) -> tuple[float, float]:
        """The shares of replayed steps whose state, and whose action, is outside the log's support."""
        dynamics, width = self.dynamics, self.dynamics.states.width
        inputs, actions = (torch.cat(tensors) for tensors in zip(*replayed.visited, strict=True))
        logged_log_probs = dynamics.behaviour.forward(dynamics.state_vectors).log_prob(dynamics.actions.logged)
        log_probs = dynamics.behaviour.forward(inputs[:, :width]).log_prob(actions)
        rare = log_probs < np.quantile(logged_log_probs, _RARE_ACTION_QUANTILE) - 1
        return float(self._outside(inputs).float().mean()), float(rare.float().mean())

    @torch.no_grad()
    def share_in_gaps(self, replayed: ReplayResult) -> float:
        """The share of replayed steps whose action lies between the modes of the logged actions."""
        dynamics, layout = self.dynamics, self.dynamics.actions.layout
        if not layout.dimensions:
            return 0.0
        inputs, actions = (torch.cat(tensors) for tensors in zip(*replayed.visited, strict=True))
        rows = sampled_rows(len(dynamics.inputs), POOL_ROWS)
        logged_states, states = dynamics.state_vectors[rows], inputs[:, : dynamics.states.width]
        logged_means, means = (layout.split(dynamics.behaviour(part).greedy())[1] for part in (logged_states, states))
        logged = layout.split(dynamics.actions.logged[rows])[1]
        gaps = ActionGaps(logged_states, logged, logged_means, self._episode_of[rows])
        return gaps.share(states, layout.split(actions)[1] - means)

    @torch.no_grad()
    def reward_bias(self, replayed: ReplayResult) -> float:
        """The model's held-out reward error at the replayed steps' nearest logged neighbours, in the gain's units."""
        dynamics = self.dynamics
        rows = neighbour_pool(dynamics)
        errors = dynamics.predict(dynamics.inputs[rows].expand(MEMBERS, -1, -1)).reward - dynamics.rewards[rows]
        errors = (errors * ~dynamics.folds.steps[:, rows]).sum(dim=0) / SPLITS
        nearest = replayed.nearest_rows(dynamics.inputs[rows])
        return float(errors[nearest].mean() - errors.mean()) * dynamics.reward_scale * replayed.steps


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.6g}") for value in values[~values.isnan()].tolist()]
