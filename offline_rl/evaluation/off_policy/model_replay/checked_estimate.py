"""Runs model replay on one set of logged episodes: its preconditions, its behaviour-policy check, and its doubts."""

from dataclasses import dataclass

import torch

from offline_rl.connectors.feature_kinds import is_image, vector_size
from offline_rl.episodes.spaces import leaves
from offline_rl.evaluation.off_policy import doubts
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.model_replay.dynamics_model import DynamicsModel
from offline_rl.evaluation.off_policy.model_replay.estimator import ReplayEstimator, fit_seen_states
from offline_rl.evaluation.off_policy.model_replay.simulation import PolicyActor, behaviour_actor
from offline_rl.evaluation.off_policy.model_replay.step_matrices import ActionMatrix, StateMatrix
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.results import Gain, Series
from offline_rl.evaluation.statistics import Interval, SplitErrors, around, clipped
from offline_rl.learning.supervised import seeded
from offline_rl.policy.module_policy import ModulePolicy

_MIN_EPISODES = 10
_MAX_WIDTH = 512
_MAX_EPISODE_LENGTH = 3000
_BYTES_PER_VALUE = 48
_BIAS_SHARE_OF_GAIN = 0.15
"""Intervals widen by this share of the gain: all ensemble members over-smooth the dynamics in the same way."""


@dataclass(frozen=True)
class ReplayAssessment:
    gain: Gain
    trajectory_doubts: list[str]
    """The doubts about where the policy would go, which apply to FQE as well."""
    first_period: Interval | None
    """For a running log, the gain that FQE also estimates."""
    stretches: list[list[Series]]


def obstacle_to_replay(module: ModulePolicy, log: LoggedEpisodes, is_running_log: bool, memory: int) -> str | None:
    """Why model replay cannot run, or None if it can."""
    leaf_spaces = leaves(module.spaces.observation, "obs").values()
    if any(map(is_image, leaf_spaces)) or sum(map(vector_size, leaf_spaces)) > _MAX_WIDTH:
        return f"The log can be replayed only if its states have no images, and at most {_MAX_WIDTH} features."
    if sum(module.connectors.layout.choices) > _MAX_WIDTH:
        return f"The log can be replayed only if its actions have at most {_MAX_WIDTH} choices."
    if log.has_action_masks and log.lengths.max() > 1:
        return "The log cannot be replayed, since it does not say which actions other states would allow."
    if len(log.lengths) < _MIN_EPISODES:
        return f"Replaying the log needs {_MIN_EPISODES - len(log.lengths)} more episodes at least."
    if not is_running_log and log.lengths.max() > _MAX_EPISODE_LENGTH:
        return f"Episodes of over {_MAX_EPISODE_LENGTH:,} steps are too long to be replayed."
    needed = _BYTES_PER_VALUE * sum(map(vector_size, leaf_spaces)) * int(log.lengths.sum())
    if needed > memory:
        return f"Replaying these episodes needs about {needed / 1e6:,.0f} MB. Raise resources.memory, or use fewer."
    return None


class ReplayEvaluator:
    """The dynamics model depends on the log alone, so one fit serves every policy of a run."""

    def __init__(self, module: ModulePolicy, log: LoggedEpisodes, episodes: EpisodeSteps, is_running_log: bool) -> None:
        self._log, self._episodes, self._is_running_log = log, episodes, is_running_log
        columns = log.raw_steps()
        state_columns = {name: column for name, column in columns.items() if name in log.state_columns}
        self._masks = columns.get("action_mask")
        with seeded(0):
            states = StateMatrix(state_columns, module.spaces)
            self.actions = ActionMatrix(columns, module.spaces)
            self._dynamics = DynamicsModel(states, self.actions, episodes, log.terminated)

    def fit(self, monitor: ProgressMonitor, device: torch.device) -> None:
        with seeded(0):
            self._dynamics.fit(monitor.seconds_left(0.55), monitor.stage("fitting a model of the log"), device)
            seen_states = fit_seen_states(self._dynamics)
            self._estimator = ReplayEstimator(self._dynamics, seen_states, self._log.trajectories, self._is_running_log)
            actor = behaviour_actor(self._dynamics)
            self._behaviour_replay = self._estimator.run(actor, monitor, "replaying the log's own policy", extend=False)

    @property
    def was_cut_short(self) -> bool:
        return bool(doubts.check_model(self._dynamics.updates, self._dynamics.default_updates))

    def assess(self, module: ModulePolicy, monitor: ProgressMonitor) -> ReplayAssessment:
        estimator = self._estimator
        episodes = self._episodes.with_discount(1)
        with seeded(0):
            replayed = estimator.run(PolicyActor(module, self._dynamics, self._masks), monitor, "replaying the policy")
            outside, rare = estimator.out_of_support(replayed)
            bias = estimator.reward_bias(replayed)
        value, on_log = float(replayed.gains.mean()), float(self._behaviour_replay.gains.mean())
        allowance = _BIAS_SHARE_OF_GAIN + outside
        errors = SplitErrors.from_halves(replayed.gains, abs(on_log) + abs(bias) + allowance * abs(value))
        logged_values = episodes.returns / episodes.lengths if self._is_running_log else episodes.returns
        bounds = episodes.reward_bounds if self._is_running_log else episodes.return_bounds
        trajectory_doubts = doubts.check_replay(outside, rare, replayed.drifting, replayed.outlasting)
        all_doubts = trajectory_doubts + doubts.check_model(self._dynamics.updates, self._dynamics.default_updates)
        on_log_margin = SplitErrors.from_halves(self._behaviour_replay.gains).margin
        all_doubts += doubts.check_behaviour_value(on_log, on_log_margin, logged_values)
        interval = clipped(around(value, errors.margin), *(bound - logged_values.mean() for bound in bounds))
        first_period = None
        if replayed.first_period is not None:
            first_gain = float(replayed.first_period.mean())
            first_errors = SplitErrors.from_halves(replayed.first_period, allowance * abs(first_gain))
            first_period = around(first_gain, first_errors.margin)
        gain = Gain(**interval.model_dump(), on_log=on_log, errors=errors, doubts=all_doubts)
        return ReplayAssessment(gain, trajectory_doubts, first_period, replayed.stretches)
