"""The replay estimator for one set of logged episodes: when it can run, its test on the log, and its doubts."""

from dataclasses import dataclass

from offline_rl.connectors.features import is_image, vector_size
from offline_rl.episodes.spaces import leaves
from offline_rl.evaluation.off_policy import doubts
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.progress_monitor import ProgressMonitor
from offline_rl.evaluation.off_policy.replay.dynamics_model import DynamicsModel
from offline_rl.evaluation.off_policy.replay.estimator import ReplayEstimator
from offline_rl.evaluation.off_policy.replay.simulation import PolicyActor, logging_actor
from offline_rl.evaluation.off_policy.replay.step_matrices import ActionMatrix, StateMatrix
from offline_rl.evaluation.off_policy.results import Gain, Series
from offline_rl.evaluation.statistics import Interval, SplitErrors, around, clipped
from offline_rl.learning.supervised import seeded
from offline_rl.policy.module_policy import ModulePolicy

_FEWEST_EPISODES, _WIDEST, _LONGEST_EPISODE, _BYTES_PER_VALUE = 10, 512, 3000, 48
_SHARE_OF_GAIN = 0.15
"""A smooth model flattens what it is fitted to, and all members alike. This much of the gain is allowed for it."""


@dataclass(frozen=True)
class ReplayAssessment:
    gain: Gain
    about_the_plant: list[str]
    """Those of its doubts that are about where the policy would go, and so hold for any model."""
    first_period: Interval | None
    """For a running log, the gain that FQE also estimates."""
    stretches: list[list[Series]]


def obstacle_to_replay(module: ModulePolicy, log: LoggedEpisodes, running: bool, memory: int) -> str | None:
    parts = leaves(module.spaces.observation, "obs").values()
    if any(map(is_image, parts)) or sum(map(vector_size, parts)) > _WIDEST:
        return f"The log can be replayed only if its states have no images, and at most {_WIDEST} features."
    if sum(module.connectors.layout.choices) > _WIDEST:
        return f"The log can be replayed only if its actions have at most {_WIDEST} choices."
    if log.has_action_masks and log.lengths.max() > 1:
        return "The log cannot be replayed, since it does not say which actions other states would allow."
    if len(log.lengths) < _FEWEST_EPISODES:
        return f"Replaying the log needs {_FEWEST_EPISODES - len(log.lengths)} more episodes at least."
    if not running and log.lengths.max() > _LONGEST_EPISODE:
        return f"Episodes of over {_LONGEST_EPISODE:,} steps are too long to be replayed."
    if (needed := _BYTES_PER_VALUE * sum(map(vector_size, parts)) * int(log.lengths.sum())) > memory:
        return f"Replaying these episodes needs about {needed / 1e6:,.0f} MB. Raise resources.memory, or use fewer."
    return None


class ReplayAssessor:
    """The model depends on the log alone, so one fit serves every policy of a run."""

    def __init__(self, module: ModulePolicy, log: LoggedEpisodes, episodes: EpisodeSteps, running: bool) -> None:
        columns, self._episodes, self._running = log.raw_steps(), episodes, running
        state = {name: column for name, column in columns.items() if name in log.state_columns}
        self._masks, self._log = columns.get("action_mask"), log
        with seeded(0):
            states, self.actions = StateMatrix(state, module.spaces), ActionMatrix(columns, module.spaces)
            self._dynamics = DynamicsModel(states, self.actions, episodes, log.terminated)

    def fit(self, watch: ProgressMonitor) -> None:
        with seeded(0):
            self._dynamics.fit(watch.seconds(0.55), watch.stage("fitting a model of the log"))
            self._estimator = ReplayEstimator(self._dynamics, self._log.trajectories, self._running)
            actor = logging_actor(self._dynamics)
            self._of_log = self._estimator.run(actor, watch, "replaying the log's own policy", extend=False)

    @property
    def was_cut_short(self) -> bool:
        return bool(doubts.about_model(self._dynamics.updates, self._dynamics.usual_updates))

    def judge(self, module: ModulePolicy, watch: ProgressMonitor) -> ReplayAssessment:
        estimator, episodes = self._estimator, self._episodes.with_discount(1)
        with seeded(0):
            replayed = estimator.run(PolicyActor(module, self._dynamics, self._masks), watch, "replaying the policy")
            (outside, rare), bias = estimator.reach(replayed), estimator.reward_bias(replayed)
        value, on_log = float(replayed.gains.mean()), float(self._of_log.gains.mean())
        allowance = _SHARE_OF_GAIN + outside
        errors = SplitErrors.from_halves(replayed.gains, abs(on_log) + abs(bias) + allowance * abs(value))
        logged = episodes.returns / episodes.lengths if self._running else episodes.returns
        bounds = episodes.reward_bounds if self._running else episodes.return_bounds
        about_the_plant = doubts.about_replay(outside, rare, replayed.drifting, replayed.outlasting)
        found = about_the_plant + doubts.about_model(self._dynamics.updates, self._dynamics.usual_updates)
        found += doubts.about_test_on_log(on_log, SplitErrors.from_halves(self._of_log.gains).margin, logged)
        interval = clipped(around(value, errors.margin), *(bound - logged.mean() for bound in bounds))
        first_period = None
        if replayed.first_period is not None:
            first = float(replayed.first_period.mean())
            first_period = around(first, SplitErrors.from_halves(replayed.first_period, allowance * abs(first)).margin)
        gain = Gain(**interval.model_dump(), on_log=on_log, errors=errors, doubts=found)
        return ReplayAssessment(gain, about_the_plant, first_period, replayed.stretches)
