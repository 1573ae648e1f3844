"""Runs model replay on one set of logged episodes: its preconditions, its behaviour-policy check, and its doubts."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.feature_kinds import is_image, vector_size
from offline_rl.episodes.spaces import Array, leaves
from offline_rl.evaluation.off_policy import doubts
from offline_rl.evaluation.off_policy.functions.module import FunctionModule
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.model_replay.dynamics_model import DynamicsModel
from offline_rl.evaluation.off_policy.model_replay.estimator import ReplayEstimator, ReplayResult, fit_seen_states
from offline_rl.evaluation.off_policy.model_replay.function_actor import FunctionReplayActor
from offline_rl.evaluation.off_policy.model_replay.outcome_model import OutcomeMeter, OutcomeModel
from offline_rl.evaluation.off_policy.model_replay.simulation import PolicyActor, ReplayActor, behaviour_actor
from offline_rl.evaluation.off_policy.model_replay.step_matrices import ActionMatrix, StateMatrix
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.results import Gain, Series
from offline_rl.evaluation.statistics import Interval, Numbers, SplitErrors, around, clipped
from offline_rl.learning.supervised import seeded
from offline_rl.policy.module_policy import ModulePolicy

_MIN_EPISODES = 10
_MAX_WIDTH = 512
_MAX_EPISODE_LENGTH = 3000
_BYTES_PER_VALUE = 48
BIAS_SHARE_OF_GAIN = 0.15
"""Intervals widen by this share of the gain: all ensemble members over-smooth the dynamics in the same way."""


@dataclass(frozen=True)
class ReplayAssessment:
    gain: Gain
    trajectory_doubts: list[str]
    """The doubts about where the policy would go, which apply to FQE as well."""
    first_period: Interval | None
    """For a running log, the gain that FQE also estimates."""
    stretches: list[list[Series]]
    outcomes: dict[str, Gain]
    outlasting: float
    """The share of the policy's episodes that would outlast the log's longest."""


def obstacle_to_replay(module: ModulePolicy, log: LoggedEpisodes, is_running_log: bool, memory: int) -> str | None:
    """Why model replay cannot run, or None if it can."""
    leaf_spaces = leaves(module.spaces.observation, "obs").values()
    if any(map(is_image, leaf_spaces)) or sum(map(vector_size, leaf_spaces)) > _MAX_WIDTH:
        return f"The log can be replayed only if its states have no images, and at most {_MAX_WIDTH} features."
    if sum(module.connectors.layout.choices) > _MAX_WIDTH:
        return f"The log can be replayed only if its actions have at most {_MAX_WIDTH} choices."
    if log.has_action_masks and log.lengths.max() > 1:
        return "The log cannot be replayed, since it does not say which actions other states would allow."
    if isinstance(module, FunctionModule) and module.reads_infos and log.lengths.max() > 1:
        return "The log cannot be replayed, since it does not say what `info` the function would get in other states."
    if len(log.lengths) < _MIN_EPISODES:
        return f"Replaying the log needs {_MIN_EPISODES - len(log.lengths)} more episodes at least."
    if not is_running_log and log.lengths.max() > _MAX_EPISODE_LENGTH:
        return f"Episodes of over {_MAX_EPISODE_LENGTH:,} steps are too long to be replayed."
    needed = _BYTES_PER_VALUE * sum(map(vector_size, leaf_spaces)) * int(log.lengths.sum())
    if needed > memory:
        return f"Replaying these episodes needs about {needed / 1e6:,.0f} MB. Raise resources.memory, or use fewer."
    return None


class ReplayEvaluator:
    """The dynamics model depends on the log alone, so one fit serves every policy that reads the log alike."""

    def __init__(
        self,
        module: ModulePolicy,
        log: LoggedEpisodes,
        episodes: EpisodeSteps,
        is_running_log: bool,
        outcomes: Mapping[str, Array] | None = None,
    ) -> None:
        """`outcomes` are further columns [steps], each of which gets a gain as the reward does."""
        self._log, self._episodes, self._is_running_log = log, episodes, is_running_log
        self._outcomes = dict(outcomes or {})
        self._outcome_model: OutcomeModel | None = None
        self._columns = columns = log.raw_steps()
        state_columns = {name: column for name, column in columns.items() if name in log.state_columns}
        self._masks = columns.get("action_mask")
        with seeded(0):
            states = StateMatrix(state_columns, module.spaces)
            self.actions = ActionMatrix(columns, module.spaces)
            self._dynamics = DynamicsModel(states, self.actions, episodes, log.terminated)

    def serves(self, module: ModulePolicy, log: LoggedEpisodes) -> bool:
        """Whether another policy reads the same episodes with the same columns, order and codes."""
        if log is self._log:
            return True
        columns = log.raw_steps()
        return (
            ActionLayout(module.spaces.action).choices == self.actions.layout.choices
            and list(columns) == list(self._columns)
            and all(column.equal(self._columns[name]) for name, column in columns.items())
        )

    def fit(self, monitor: ProgressMonitor, device: torch.device) -> None:
        with seeded(0):
            seconds = monitor.seconds_left(0.45 if self._outcomes else 0.55)
            self._dynamics.fit(seconds, monitor.stage("fitting a model of the log"), device)
            seen_states = fit_seen_states(self._dynamics)
            self._estimator = ReplayEstimator(self._dynamics, seen_states, self._log.trajectories, self._is_running_log)
            if self._outcomes:
                with seeded(0):
                    self._outcome_model = OutcomeModel(self._dynamics, list(self._outcomes.values()))
                    self._outcome_model.fit(monitor.seconds_left(0.55), monitor.stage("modelling outcomes"), device)
            actor = behaviour_actor(self._dynamics)
            _, self._behaviour_gains = self._run(actor, monitor, "replaying the log's own policy", extend=False)

    @property
    def was_cut_short(self) -> bool:
        return bool(self._fit_doubts(with_outcomes=True))

    def _fit_doubts(self, with_outcomes: bool) -> list[str]:
        updates = self._dynamics.updates
        if with_outcomes and self._outcome_model is not None:
            updates = min(updates, self._outcome_model.updates)
        return doubts.check_model(updates, self._dynamics.default_updates)

    def _run(
        self, actor: ReplayActor, monitor: ProgressMonitor, title: str, extend: bool = True
    ) -> tuple[ReplayResult, list[Numbers]]:
        """The replay, and the members' gains in the reward and then in each outcome."""
        meter = None if self._outcome_model is None else OutcomeMeter(actor, self._outcome_model)
        replayed = self._estimator.run(meter or actor, monitor, title, extend=extend)
        return replayed, [replayed.gains, *([] if meter is None else meter.gains(self._is_running_log).T)]

    def _actor(self, module: ModulePolicy) -> ReplayActor:
        if isinstance(module, FunctionModule):
            return FunctionReplayActor(module, self._dynamics, self._log, self._is_running_log)
        return PolicyActor(module, self._dynamics, self._masks)

    def assess(self, module: ModulePolicy, monitor: ProgressMonitor) -> ReplayAssessment:
        estimator = self._estimator
        with seeded(0):
            replayed, member_gains = self._run(self._actor(module), monitor, "replaying the policy")
            outside, rare = estimator.out_of_support(replayed)
            biases = [estimator.reward_bias(replayed)]
            if self._outcome_model is not None:
                biases += self._outcome_model.bias(replayed).tolist()
        allowance = BIAS_SHARE_OF_GAIN + outside
        trajectory_doubts = doubts.check_replay(outside, rare, replayed.drifting, replayed.outlasting)
        trajectory_doubts += doubts.check_gaps(estimator.share_in_gaps(replayed))
        gains = []
        for index, values in enumerate([self._episodes.rewards, *self._outcomes.values()]):
            gain = self._gain(values, member_gains[index], self._behaviour_gains[index], biases[index], allowance)
            gain.doubts[:0] = trajectory_doubts + self._fit_doubts(with_outcomes=index > 0)
            gains.append(gain)
        gains[0].doubts += doubts.check_attainable(
            around(float(member_gains[0].mean()), gains[0].errors.margin), self._gain_bounds(self._episodes.rewards)[1]
        )
        first_period = None
        if replayed.first_period is not None:
            first_gain = float(replayed.first_period.mean())
            first_errors = SplitErrors.from_halves(replayed.first_period, allowance * abs(first_gain))
            first_period = around(first_gain, first_errors.margin)
        outcomes = dict(zip(self._outcomes, gains[1:], strict=True))
        return ReplayAssessment(
            gains[0], trajectory_doubts, first_period, replayed.stretches, outcomes, replayed.outlasting
        )

    def gain_of_surviving(self, module: ModulePolicy, monitor: ProgressMonitor, within_log: Gain) -> Interval:
        """For a policy that outlasts the log's episodes, of which `within_log` is the gain up to their longest."""
        with seeded(0):
            gains = self._estimator.gains_of_surviving(self._actor(module), monitor.stage("replaying for longer"))
        value = float(gains.mean())
        shared = within_log.errors.shared + BIAS_SHARE_OF_GAIN * abs(value - within_log.value)
        return around(value, SplitErrors.from_halves(gains, shared).margin)

    def _gain(self, values: Array, gains: Numbers, behaviour_gains: Numbers, bias: float, allowance: float) -> Gain:
        """The gain in one column [steps], from the members' gains for the policy and for the log's clone."""
        episodes = EpisodeSteps(self._episodes.lengths, values, 1)
        value, on_log = float(gains.mean()), float(behaviour_gains.mean())
        errors = SplitErrors.from_halves(gains, abs(on_log) + abs(bias) + allowance * abs(value))
        interval = clipped(around(value, errors.margin), *self._gain_bounds(values))
        on_log_margin = SplitErrors.from_halves(behaviour_gains).margin
        check_doubts = doubts.check_behaviour_value(on_log, on_log_margin, self._logged_values(episodes))
        return Gain(**interval.model_dump(), on_log=on_log, errors=errors, doubts=check_doubts)

    def _logged_values(self, episodes: EpisodeSteps) -> Array:
        return episodes.returns / episodes.lengths if self._is_running_log else episodes.returns

    def _gain_bounds(self, values: Array) -> tuple[float, float]:
        episodes = EpisodeSteps(self._episodes.lengths, values, 1)
        low, high = episodes.reward_bounds if self._is_running_log else episodes.return_bounds
        logged = float(self._logged_values(episodes).mean())
        return low - logged, high - logged
