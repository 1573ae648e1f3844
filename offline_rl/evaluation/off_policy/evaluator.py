"""Runs the off-policy estimators on one set of logged episodes, and combines their results into an assessment."""

import math
from dataclasses import dataclass

import pyarrow.compute as pc
import torch

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy import doubts, importance_sampling
from offline_rl.evaluation.off_policy.action_histograms import action_counts
from offline_rl.evaluation.off_policy.behaviour_model import BehaviourModel
from offline_rl.evaluation.off_policy.fqe import FittedQ, FittedValue
from offline_rl.evaluation.off_policy.gain_verdict import Gains, describe_gain, disagreement, verdict_from
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.model_replay.checked_estimate import (
    ReplayAssessment,
    ReplayEvaluator,
    obstacle_to_replay,
)
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.results import TITLES, Assessment, Estimate, Estimator, Gain, Unavailable
from offline_rl.evaluation.off_policy.settings import EstimateSettings
from offline_rl.evaluation.statistics import around, clipped, mean_interval
from offline_rl.evaluation.verdict import VerdictTerms, unclear
from offline_rl.learning.supervised import CPU, seeded
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy

_NO_PROPENSITIES = (
    "The log lacks the probabilities of its actions. Import them with --column action_prob=COLUMN, or let a model "
    "stand in for them: --behaviour fitted, or evaluation.estimates.behaviour in a job."
)
_NOT_FITTED = "Models are fitted for the final weights, and for others if they rank them and there is time."
_ONE_PERIOD = "It judges one period from the log's own states, not the long run."
_IMPORTANCE_WEIGHTED: tuple[Estimator, ...] = ("is", "pdis", "wis", "dr")


@dataclass(frozen=True)
class _Case:
    """One module under assessment, with the data that the estimators share."""

    module: ModulePolicy
    log: LoggedEpisodes
    outputs: PolicyOutputs
    episodes: EpisodeSteps
    monitor: ProgressMonitor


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
    ) -> None:
        """The estimators' models are fitted on `device`. All else is computed on the CPU."""
        self._device = device
        self._holdout_set, self._settings, self._discount, self._memory = holdout_set, settings, discount, memory
        dataset = holdout_set.dataset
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
        self._behaviour: BehaviourModel | None = None
        self._replay: ReplayEvaluator | None = None
        self.obstacle: str | None = None
        """Why no estimator can run, if that is so."""
        if not self._has_rewards:
            self.obstacle = "The data has no rewards."
        elif self._episode_count < len(trajectories) or len(self._logs) > 1:
            self.obstacle = "Several agents act in these episodes, and the estimators judge one. Use an environment."
        elif self._episode_count < 2:
            self.obstacle = "One episode gives no interval. Cut the log into episodes, as --episode-every does."

    def obstacle_to(self, estimator: str) -> str | None:
        """Why that estimator cannot run, or None if it can."""
        has_propensities = all("action_logp" in file.columns for file in self._holdout_set.dataset.manifest.files)
        lacks_propensities = (
            estimator in _IMPORTANCE_WEIGHTED and self._settings.behaviour == "logged" and not has_propensities
        )
        return self.obstacle or (_NO_PROPENSITIES if lacks_propensities else None)

    def assess(self, policy: Policy, fit_models: bool = True, monitor: ProgressMonitor | None = None) -> Assessment:
        monitor = monitor or ProgressMonitor()
        holdout_set = self._holdout_set
        outputs_by_module = {
            name: PolicyOutputs(policy.modules[name], log, monitor.stage("acting on the log"))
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
            estimates=_unavailable(self.obstacle or _NO_PROPENSITIES, *TITLES),
            terms=self.terms,
        )
        if self.obstacle is None:
            ((name, log),) = self._logs.items()
            outputs = outputs_by_module[name]
            episodes = EpisodeSteps(log.lengths, outputs.steps["reward"].double().numpy(), self._discount)
            case = _Case(policy.modules[name], log, outputs, episodes, monitor)
            self._add_estimates(assessment, case, fit_models)
        elif self._has_rewards:
            assessment.verdict = unclear(self.terms.measure, self.obstacle)
        return assessment

    def _add_estimates(self, assessment: Assessment, case: _Case, fit_models: bool) -> None:
        outputs, episodes, estimates = case.outputs, case.episodes, assessment.estimates
        if not outputs.steps["log_probability"].isfinite().all():
            raise InputError("The policy's outputs are not finite on this data, so it cannot be judged.")
        assessment.logged = mean_interval(episodes.returns)
        estimates["fqe"] = Unavailable(unavailable=_NOT_FITTED)
        if self._settings.behaviour == "fitted" or fit_models:
            self._fit_behaviour(case)
        fitted = self._add_model_estimates(assessment, case) if fit_models else None
        weights = self._importance_weights(case, self._settings.behaviour == "fitted")
        if weights is not None:
            estimates["dr"] = Unavailable(unavailable=_NOT_FITTED)
            q_and_v = None if fitted is None else (fitted.q, fitted.v)
            for name, terms in importance_sampling.weighted_terms(episodes, weights, q_and_v).items():
                estimates[name] = self._weighted_estimate(episodes, terms, outputs.weighted_is_stochastic)
                assessment.errors[name] = importance_sampling.errors_of(terms.values, terms.divisors)
        if isinstance(fqe := estimates["fqe"], Estimate):
            fqe.doubts += doubts.check_agreement(estimates)
            self._add_verdict(assessment, case)

    def _add_verdict(self, assessment: Assessment, case: _Case) -> None:
        one_step = case.episodes.lengths.max() == 1
        assessment.verdict = verdict = verdict_from(assessment.gains, self.terms.measure, self._episode_count, one_step)
        verdict.reasons[:0] = doubts.check_bounds(case.outputs.fit_metrics().at_bound)
        assessment.actions = action_counts(case.module, case.log, case.outputs)
        conflict = disagreement(assessment.gains)
        fqe = assessment.estimates["fqe"]
        if conflict and isinstance(fqe, Estimate):
            fqe.doubts.append(conflict)
        if self.running and verdict.decision != "better":
            for estimate in assessment.estimates.values():
                if isinstance(estimate, Estimate) and estimate.gain.low > 0:
                    estimate.doubts.append(f"{_ONE_PERIOD} There the gain has not been shown to last.")

    def _fit_behaviour(self, case: _Case) -> None:
        """Fits the behaviour model: once for all checkpoints, unless a trainable trunk gives each other features."""
        if self._behaviour is None or next(case.module.network.trunk.parameters(), None) is not None:
            with seeded(0):
                behaviour = BehaviourModel(case.outputs, case.log.lengths)
                behaviour.fit(case.monitor.stage("cloning the log"), self._device)
            self._behaviour = behaviour

    def _importance_weights(self, case: _Case, fitted: bool) -> Array | None:
        """[steps], from the `fitted` or the logged propensities. None if the log lacks some of those."""
        steps = case.outputs.steps
        if fitted:
            assert self._behaviour is not None
            log_propensities = self._behaviour.log_probabilities(steps["logged"], clipped=True)
        elif "action_logp" in steps and not steps["action_logp"].isnan().any():
            log_propensities = steps["action_logp"]
        else:
            return None
        return case.episodes.weights((steps["weighted_log_probability"].double() - log_propensities).numpy())

    def _weighted_estimate(
        self, episodes: EpisodeSteps, terms: importance_sampling.WeightedTerms, stochastic: bool
    ) -> Estimate | Unavailable:
        if not terms.weights.any():
            return Unavailable(unavailable="No logged episode did what the policy does for long enough.")
        value, gain = importance_sampling.with_intervals(terms.values, episodes.returns, terms.divisors)
        return Estimate(
            **clipped(value, *episodes.return_bounds).model_dump(),
            gain=clipped(gain, *episodes.gain_bounds),
            policy="stochastic" if stochastic else "greedy",
            effective_sample_size=importance_sampling.effective_sample_size(terms.weights),
            doubts=self._leak_doubts() + doubts.check_weights(episodes, terms.weights),
        )

    def _leak_doubts(self) -> list[str]:
        return [doubts.TRAINED_ON] if self._holdout_set.trained_on else []

    def _add_model_estimates(self, assessment: Assessment, case: _Case) -> FittedValue:
        """Adds FQE's estimate, the gains and the replayed stretches. Returns FQE's fit at the estimates' discount."""
        outputs, episodes, monitor = case.outputs, case.episodes, case.monitor
        one_step = episodes.lengths.max() == 1
        obstacle = obstacle_to_replay(case.module, case.log, self.running, self._memory)
        discounts = [self._discount] if self.running or one_step or self._discount == 1 else [self._discount, 1.0]
        requested_updates = self._settings.fqe_updates
        with seeded(0):
            fqe = FittedQ(outputs, episodes, case.log.terminated, discounts)
            # FQE gets less of the time if the replay's model still has to be fitted.
            time_share = 0.65 if obstacle or self._replay else 0.35
            seconds = math.inf if requested_updates else monitor.seconds_left(time_share)
            fqe.fit(requested_updates or fqe.default_updates, seconds, monitor.stage("fitting Q"), self._device)
        fits = fqe.results()
        replay = None if obstacle else self._assess_by_replay(case)
        data_doubts = self._leak_doubts() + self._support_doubts(case)
        model_doubts = data_doubts + ([] if replay is None else replay.trajectory_doubts)

        def doubts_about(fitted: FittedValue, returns: Array) -> list[str]:
            min_updates = fqe.default_updates if requested_updates else fqe.default_updates // 2
            fit_doubts = doubts.check_fit(fqe.updates, max(min_updates, fitted.needed_updates))
            check_doubts = doubts.check_behaviour_value(fitted.on_log, fitted.on_log_margin, returns)
            return model_doubts + fit_doubts + check_doubts

        fitted = fits[0]
        logged_value = episodes.returns.mean()
        assessment.errors["fqe"] = fitted.errors
        assessment.estimates["fqe"] = estimate = Estimate(
            **clipped(around(fitted.value, fitted.errors.margin), *episodes.return_bounds).model_dump(),
            gain=clipped(around(fitted.value - logged_value, fitted.gain_errors.margin), *episodes.gain_bounds),
            policy="stochastic" if outputs.deployed_is_stochastic else "greedy",
            effective_sample_size=None,
            doubts=doubts_about(fitted, episodes.returns),
        )
        gains: Gains = {"dr": Unavailable(unavailable=_ONE_PERIOD), "fqe": Unavailable(unavailable=_ONE_PERIOD)}
        if not self.running:
            undiscounted, undiscounted_fit = episodes.with_discount(1), fits[-1]
            errors = undiscounted_fit.gain_errors
            gain = around(undiscounted_fit.value - undiscounted.returns.mean(), errors.margin)
            gains["fqe"] = Gain(
                **clipped(gain, *undiscounted.gain_bounds).model_dump(),
                on_log=undiscounted_fit.on_log,
                errors=errors,
                doubts=doubts_about(undiscounted_fit, undiscounted.returns),
            )
            gains["dr"] = self._doubly_robust_gain(case, undiscounted_fit)
        gains["replay"] = Unavailable(unavailable=obstacle or "") if replay is None else replay.gain
        if replay is not None:
            assessment.stretches = replay.stretches
            replay.gain.doubts[:0] = data_doubts
            if replay.first_period and not estimate.doubts and not replay.first_period.overlaps(estimate.gain):
                replay.gain.doubts.append(
                    "The estimates disagree about the first period: model replay finds "
                    f"{describe_gain(replay.first_period)}, and fitted Q evaluation {describe_gain(estimate.gain)}."
                )
        assessment.gains = gains
        return fitted

    def _assess_by_replay(self, case: _Case) -> ReplayAssessment:
        replay = self._replay
        if replay is None:
            replay = ReplayEvaluator(case.module, case.log, case.episodes, self.running)
            replay.fit(case.monitor, self._device)
            # A fit that ran out of time is not cached: a later checkpoint may have time for a full one.
            self._replay = None if replay.was_cut_short else replay
        return replay.assess(case.module, case.monitor)

    def _support_doubts(self, case: _Case) -> list[str]:
        assert self._behaviour is not None
        outputs = case.outputs
        policy_log_probs = self._behaviour.log_probabilities(outputs.steps["greedy"]).numpy()
        logged_log_probs = self._behaviour.log_probabilities(outputs.steps["logged"]).numpy()
        agrees = (
            None if outputs.weighted_is_stochastic else outputs.steps["weighted_log_probability"].isfinite().numpy()
        )
        outside_range = outputs.fit_metrics().outside_range
        return doubts.check_support(case.episodes, policy_log_probs, logged_log_probs, outside_range, agrees)

    def _doubly_robust_gain(self, case: _Case, fitted: FittedValue) -> Gain | Unavailable:
        """The undiscounted gain. If the log has no propensities, the behaviour model's are used."""
        if case.outputs.weighted_is_stochastic and not case.outputs.deployed_is_stochastic:
            return Unavailable(unavailable="Importance weights cannot judge a policy that puts out exact numbers.")
        episodes = case.episodes.with_discount(1)
        weights = self._importance_weights(case, self._settings.behaviour == "fitted")
        if weights is None:
            weights = self._importance_weights(case, fitted=True)
        assert weights is not None
        terms = importance_sampling.weighted_terms(episodes, weights, (fitted.q, fitted.v))["dr"]
        estimate = self._weighted_estimate(episodes, terms, case.outputs.deployed_is_stochastic)
        if isinstance(estimate, Unavailable):
            return estimate
        # For the behaviour policy every importance weight is 1 and Q cancels, so `on_log` is exactly 0.
        errors = importance_sampling.errors_of(terms.values - episodes.returns)
        return Gain(**estimate.gain.model_dump(), on_log=0, errors=errors, doubts=estimate.doubts)


def _unavailable(reason: str, *names: Estimator) -> dict[Estimator, Estimate | Unavailable]:
    return dict.fromkeys(names, Unavailable(unavailable=reason))
