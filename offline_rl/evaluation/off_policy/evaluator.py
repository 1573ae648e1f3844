"""Runs the off-policy estimators on one set of logged episodes, and combines their results into an assessment."""

from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType

import pyarrow.compute as pc
import torch

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.evaluation.limits import Limits, OutcomeEstimate, check_limits, with_limits
from offline_rl.evaluation.off_policy.action_histograms import action_counts
from offline_rl.evaluation.off_policy.doubts import TRAINED_ON
from offline_rl.evaluation.off_policy.functions.module import FunctionModule
from offline_rl.evaluation.off_policy.functions.outputs import FunctionOutputs
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.model_replay.checked_estimate import ReplayAssessment, obstacle_to_replay
from offline_rl.evaluation.off_policy.outcome_estimates import fit_outcome_q, outcome_estimate, outcome_gains
from offline_rl.evaluation.off_policy.policy_on_log import (
    ColumnGains,
    PolicyOnLog,
    obstacle_to_fqe,
    obstacle_to_weights,
)
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor, Tick
from offline_rl.evaluation.off_policy.results import IMPORTANCE_WEIGHTED, TITLES, Assessment, Unavailable
from offline_rl.evaluation.off_policy.reward_estimates import (
    NOT_FITTED,
    add_all_estimates,
    add_replay_estimate,
    add_weighted_estimates,
    fit_reward_q,
)
from offline_rl.evaluation.off_policy.settings import EstimateSettings
from offline_rl.evaluation.off_policy.shared_models import SharedModels
from offline_rl.evaluation.statistics import mean_interval
from offline_rl.evaluation.verdict import VerdictTerms, unclear
from offline_rl.learning.supervised import CPU
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.policy.widening import widened_for

_NO_PROPENSITIES = (
    f"The log lacks the probabilities of its actions. Import them with {column_cure(action_prob=...)}, or let a model "
    f"stand in for them: {cure(behaviour='fitted')}, or evaluation.estimates.behaviour in a job."
)
_TIME_SHARES = (0.65, 0.35, 0.28, 0.24)
"""The share of the time left that a fit of Q may take, by the number of models that are fitted after it."""


@dataclass
class Judgement:
    """An assessment, with the details that a comparison with another policy needs. Those are unset without models."""

    assessment: Assessment
    case: PolicyOnLog | None = None
    reward: ColumnGains | None = None
    outcomes: dict[str, ColumnGains] = field(default_factory=dict)


class OffPolicyEvaluator:
    """Every policy that it assesses must have the same fitted connector pieces, as one run's checkpoints do."""

    def __init__(
        self,
        policy: Policy,
        holdout_set: HoldoutSet,
        settings: EstimateSettings,
        discount: float,
        memory: int,
        device: torch.device = CPU,
        limits: Limits = MappingProxyType({}),
    ) -> None:
        """The estimators' models are fitted on `device`. All else is computed on the CPU."""
        check_limits(limits, holdout_set.dataset.outcomes, holdout_set.dataset.reference)
        self._limits = limits
        self.models = SharedModels(device)
        """Evaluators of the same episodes may be given the same."""
        self._holdout_set, self._settings, self._discount, self._memory = holdout_set, settings, discount, memory
        dataset = holdout_set.dataset
        policy = widened_for(policy, dataset.spaces)
        rewarded = holdout_set.chosen & dataset.index["return"].is_valid().to_numpy()
        chosen = rewarded if rewarded.any() else holdout_set.chosen
        trajectories = dataset.index.filter(chosen)
        self._episode_count = pc.count_distinct(trajectories["episode_id"]).as_py()
        agents = trajectories["agent"].unique().to_pylist()
        by_module = policy.mapping.to_modules(agents)
        self._logs: dict[str, LoggedEpisodes] = {}
        for name, indices in by_module.items():
            module_agents = [agents[index] for index in indices]
            self._logs[name] = LoggedEpisodes(
                policy.modules[name], dataset, module_agents, chosen, discount, memory // len(by_module)
            )
        self.terms = VerdictTerms.of(dataset, holdout_set.running)
        self._has_rewards = bool(rewarded.any())
        self.running = self.terms.measure == "reward_per_step"
        module = policy.modules[next(iter(self._logs))]
        self._policy_obstacles: dict[str, str | None] = {"fqe": obstacle_to_fqe(module)}
        self._policy_obstacles |= dict.fromkeys(IMPORTANCE_WEIGHTED, obstacle_to_weights(module))
        self.obstacle: str | None = None
        """Why no estimator can run, if that is so."""
        if not self._has_rewards:
            self.obstacle = "The data has no rewards."
        elif self._episode_count < len(trajectories) or len(self._logs) > 1:
            self.obstacle = "Several agents act in these episodes, and the estimators judge one. Use an environment."
        elif self._episode_count < 2:
            self.obstacle = f"One episode gives no interval. Cut the log into episodes with {cure(episode_every=...)}."

    def obstacle_to(self, estimator: str) -> str | None:
        """Why that estimator cannot run, or None if it can."""
        has_propensities = all("action_logp" in file.columns for file in self._holdout_set.dataset.manifest.files)
        lacks_propensities = (
            estimator in IMPORTANCE_WEIGHTED and self._settings.behaviour == "logged" and not has_propensities
        )
        return self._obstacle_despite_propensities(estimator) or (_NO_PROPENSITIES if lacks_propensities else None)

    def _obstacle_despite_propensities(self, estimator: str) -> str | None:
        return self.obstacle or self._policy_obstacles.get(estimator)

    def assess(self, policy: Policy, fit_models: bool = True, monitor: ProgressMonitor | None = None) -> Assessment:
        return self.judge(policy, fit_models, monitor or ProgressMonitor()).assessment

    def judge(self, policy: Policy, fit_models: bool, monitor: ProgressMonitor) -> Judgement:
        holdout_set = self._holdout_set
        policy = widened_for(policy, holdout_set.dataset.spaces)
        outputs_by_module = {
            name: _outputs_of(policy.modules[name], log, monitor.stage("acting on the log"))
            for name, log in self._logs.items()
        }
        assessment = Assessment(
            dataset=holdout_set.dataset.reference,
            fingerprint=holdout_set.dataset.fingerprint,
            held_out=holdout_set.held_out,
            trained_on=holdout_set.trained_on,
            episodes=self._episode_count,
            left_out=holdout_set.left_out,
            updates=policy.updates,
            discount=self._discount,
            behaviour=self._settings.behaviour,
            logged=None,
            modules={name: outputs.fit_metrics() for name, outputs in outputs_by_module.items()},
            loss_is_energy_score=not all(policy.modules[name].has_density for name in self._logs),
            estimates={
                name: Unavailable(unavailable=self._obstacle_despite_propensities(name) or _NO_PROPENSITIES)
                for name in TITLES
            },
            terms=self.terms,
        )
        judgement = Judgement(assessment)
        if self.obstacle is None:
            ((name, outputs),) = outputs_by_module.items()
            case = self._case(policy.modules[name], self._logs[name], outputs, monitor)
            assessment.logged = mean_interval(case.episodes.returns)
            if fit_models:
                judgement = self._judge_with_models(assessment, case)
            else:
                assessment.estimates["fqe"] = Unavailable(unavailable=self.obstacle_to("fqe") or NOT_FITTED)
                add_weighted_estimates(assessment, case, None)
        else:
            assessment.outcomes = {
                name: OutcomeEstimate(doubts=[self.obstacle]) for name in holdout_set.dataset.outcomes
            }
            if self._has_rewards:
                assessment.verdict = unclear(self.terms.measure, self.obstacle)
        for name, outcome in assessment.outcomes.items():
            if name in self._limits:
                outcome.limit, outcome.status = self._limits[name], outcome.status_under(self._limits[name])
        if assessment.verdict is not None:
            assessment.verdict = with_limits(assessment.verdict, self._limits, assessment.outcomes)
        return judgement

    def _case(
        self, module: ModulePolicy, log: LoggedEpisodes, outputs: PolicyOutputs, monitor: ProgressMonitor
    ) -> PolicyOnLog:
        checked = outputs.steps.get("log_probability" if module.has_density else "deployed")
        if checked is not None and not checked.isfinite().all():
            raise InputError("The policy's outputs are not finite on this data, so it cannot be judged.")
        episodes = EpisodeSteps(log.lengths, outputs.steps["reward"].double().numpy(), self._discount)
        leak_doubts = [*([TRAINED_ON] if self._holdout_set.trained_on else []), *self._holdout_set.doubts]
        return PolicyOnLog(
            module, log, outputs, episodes, self.running, leak_doubts, self._settings, self.models, monitor
        )

    @cached_property
    def _outcomes(self) -> dict[str, Array]:
        (log,) = self._logs.values()
        return log.outcome_steps()

    def _judge_with_models(self, assessment: Assessment, case: PolicyOnLog) -> Judgement:
        module, log, outcomes, monitor = case.module, case.log, self._outcomes, case.monitor
        obstacle = obstacle_to_replay(module, log, self.running, self._memory)
        # Cloning cannot be cut short, so it comes before the time is shared out.
        self.models.behaviour(case.outputs, log.lengths, monitor)
        needs_q = self.obstacle_to("fqe") is None
        needs_outcome_q = needs_q and bool(outcomes) and not self.running
        # Each fit of Q leaves time for those that come after it.
        later_fits = 0 if obstacle or self.models.has_replay_for(module, log) else 1 + bool(outcomes)
        fqe = fit_reward_q(case, _TIME_SHARES[later_fits + needs_outcome_q]) if needs_q else None
        outcome_fqe = fit_outcome_q(case, outcomes, _TIME_SHARES[later_fits]) if needs_outcome_q else None
        replay: ReplayAssessment | Unavailable
        if obstacle:
            replay = Unavailable(unavailable=obstacle)
        else:
            evaluator = self.models.replay(module, log, case.episodes, self.running, outcomes, monitor)
            replay = evaluator.assess(module, monitor)
        if fqe is None:
            reward = add_replay_estimate(assessment, case, replay)
        else:
            reward = add_all_estimates(assessment, case, fqe, replay)
        columns = outcome_gains(case, outcomes, outcome_fqe, replay)
        assessment.outcomes = {name: outcome_estimate(case, name, column) for name, column in columns.items()}
        assessment.actions = action_counts(module, log, case.outputs)
        return Judgement(assessment, case, reward, columns)


def _outputs_of(module: ModulePolicy, log: LoggedEpisodes, tick: Tick) -> PolicyOutputs:
    return (
        FunctionOutputs(module, log, tick) if isinstance(module, FunctionModule) else PolicyOutputs(module, log, tick)
    )
