"""Judges policies by one set of logged episodes."""

import math
from dataclasses import dataclass

import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy import doubts, importance_sampling
from offline_rl.evaluation.off_policy.action_counts import action_counts
from offline_rl.evaluation.off_policy.behaviour_model import BehaviourModel
from offline_rl.evaluation.off_policy.fqe import FittedQ, FittedValue
from offline_rl.evaluation.off_policy.gain_verdict import Gains, disagreement, span, verdict_from
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_monitor import ProgressMonitor
from offline_rl.evaluation.off_policy.replay.assessment import ReplayAssessment, ReplayAssessor, obstacle_to_replay
from offline_rl.evaluation.off_policy.results import TITLES, Assessment, Estimate, Estimator, Gain, Unavailable
from offline_rl.evaluation.off_policy.settings import EstimateSettings
from offline_rl.evaluation.statistics import around, clipped, of_mean
from offline_rl.evaluation.verdict import VerdictTerms, unclear
from offline_rl.learning.supervised import seeded
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy

_NO_PROBABILITIES = (
    "The log lacks the probabilities of its actions. Import them with --column action_prob=COLUMN, or let a model "
    "stand in for them: --behaviour fitted, or evaluation.estimates.behaviour in a job."
)
_NOT_FITTED = "Models are fitted for the final weights, and for others if they rank them and there is time."
_ONE_PERIOD = "It judges one period from the log's own states, not the long run."
_WEIGHTED: tuple[Estimator, ...] = ("is", "pdis", "wis", "dr")


@dataclass(frozen=True)
class _Case:
    """One policy on the log."""

    module: ModulePolicy
    log: LoggedEpisodes
    survey: PolicyOutputs
    episodes: EpisodeSteps
    watch: ProgressMonitor


class OffPolicyEvaluator:
    """The policies that it is given must have the same fitted pieces, as those of one run have."""

    def __init__(
        self, policy: Policy, evidence: HoldoutSet, settings: EstimateSettings, discount: float, memory: int
    ) -> None:
        self._evidence, self._settings, self._discount, self._memory = evidence, settings, discount, memory
        dataset = evidence.dataset
        rewarded = evidence.chosen & dataset.index["return"].is_valid().to_numpy()
        chosen = rewarded if rewarded.any() else evidence.chosen
        rows = dataset.index.filter(chosen)
        self._count, agents = pc.count_distinct(rows["episode_id"]).as_py(), rows["agent"].unique().to_pylist()
        by_module = policy.mapping.to_modules(agents)
        self._logs = {
            name: LoggedEpisodes(
                policy.modules[name], dataset, [agents[at] for at in places], chosen, discount, memory // len(by_module)
            )
            for name, places in by_module.items()
        }
        self.terms, self._rewarded = VerdictTerms.of(dataset, evidence.running), bool(rewarded.any())
        self.running = self.terms.measure == "reward_per_step"
        self._behaviour: BehaviourModel | None = None
        self._replay: ReplayAssessor | None = None
        self.obstacle: str | None = None
        """What keeps every estimator from running."""
        if not self._rewarded:
            self.obstacle = "The data has no rewards."
        elif self._count < len(rows) or len(self._logs) > 1:
            self.obstacle = "Several agents act in these episodes, and the estimators judge one. Use an environment."
        elif self._count < 2:
            self.obstacle = "One episode gives no interval. Cut the log into episodes, as --episode-every does."

    def obstacle_to(self, estimator: str) -> str | None:
        stored = all("action_logp" in file.columns for file in self._evidence.dataset.manifest.files)
        lacking = estimator in _WEIGHTED and self._settings.behaviour == "logged" and not stored
        return self.obstacle or (_NO_PROBABILITIES if lacking else None)

    def assess(self, policy: Policy, fit_models: bool = True, watch: ProgressMonitor | None = None) -> Assessment:
        watch, evidence = watch or ProgressMonitor(), self._evidence
        surveys = {
            name: PolicyOutputs(policy.modules[name], log, watch.stage("acting on the log"))
            for name, log in self._logs.items()
        }
        assessment = Assessment(
            dataset=evidence.dataset.reference,
            fingerprint=evidence.dataset.fingerprint,
            held_out=evidence.held_out,
            trained_on=evidence.trained_on,
            episodes=self._count,
            left_out=evidence.left_out,
            updates=policy.updates,
            discount=self._discount,
            behaviour=self._settings.behaviour,
            logged=None,
            modules={name: survey.fit() for name, survey in surveys.items()},
            estimates=_unavailable(self.obstacle or _NO_PROBABILITIES, *TITLES),
            terms=self.terms,
        )
        if self.obstacle is None:
            ((name, log),), (survey,) = self._logs.items(), surveys.values()
            episodes = EpisodeSteps(log.lengths, survey.steps["reward"].double().numpy(), self._discount)
            self._add_estimates(assessment, _Case(policy.modules[name], log, survey, episodes, watch), fit_models)
        elif self._rewarded:
            assessment.verdict = unclear(self.terms.measure, self.obstacle)
        return assessment

    def _add_estimates(self, assessment: Assessment, case: _Case, fit_models: bool) -> None:
        survey, episodes, estimates = case.survey, case.episodes, assessment.estimates
        if not survey.steps["log_probability"].isfinite().all():
            raise InputError("The policy's outputs are not finite on this data, so it cannot be judged.")
        assessment.logged, estimates["fqe"] = of_mean(episodes.returns), Unavailable(unavailable=_NOT_FITTED)
        if self._settings.behaviour == "fitted" or fit_models:
            self._fit_behaviour(case)
        fitted = self._add_models(assessment, case) if fit_models else None
        if (weights := self._weights(case, self._settings.behaviour == "fitted")) is not None:
            estimates["dr"] = Unavailable(unavailable=_NOT_FITTED)
            values = None if fitted is None else (fitted.q, fitted.weighted)
            for name, terms in importance_sampling.weighted_terms(episodes, weights, values).items():
                estimates[name] = self._weighted(episodes, terms, survey.weights_sample)
                assessment.errors[name] = importance_sampling.errors_of(terms.values, terms.divisors)
        if isinstance(fqe := estimates["fqe"], Estimate):
            fqe.doubts += doubts.about_agreement(estimates)
            self._add_verdict(assessment, case)

    def _add_verdict(self, assessment: Assessment, case: _Case) -> None:
        one_step = case.episodes.lengths.max() == 1
        assessment.verdict = verdict = verdict_from(assessment.gains, self.terms.measure, self._count, one_step)
        verdict.reasons[:0] = doubts.about_bounds(case.survey.fit().at_bound)
        assessment.actions = action_counts(case.module, case.log, case.survey)
        if (conflict := disagreement(assessment.gains)) and isinstance(fqe := assessment.estimates["fqe"], Estimate):
            fqe.doubts.append(conflict)
        if self.running and verdict.decision != "better":
            for estimate in assessment.estimates.values():
                if isinstance(estimate, Estimate) and estimate.gain.low > 0:
                    estimate.doubts.append(f"{_ONE_PERIOD} There the gain has not been shown to last.")

    def _fit_behaviour(self, case: _Case) -> None:
        """Once for all weights, unless they change the features."""
        if self._behaviour is None or next(case.module.network.trunk.parameters(), None) is not None:
            with seeded(0):
                behaviour = BehaviourModel(case.survey, case.log.lengths)
                behaviour.fit(case.watch.stage("cloning the log"))
            self._behaviour = behaviour

    def _weights(self, case: _Case, fitted: bool) -> Array | None:
        steps = case.survey.steps
        if fitted:
            assert self._behaviour is not None
            logged = self._behaviour.log_probabilities(steps["logged"], clipped=True)
        elif "action_logp" in steps and not steps["action_logp"].isnan().any():
            logged = steps["action_logp"]
        else:
            return None
        return case.episodes.weights((steps["weighted_log_probability"].double() - logged).numpy())

    def _weighted(
        self, episodes: EpisodeSteps, terms: importance_sampling.WeightedTerms, samples: bool
    ) -> Estimate | Unavailable:
        if not terms.weights.any():
            return Unavailable(unavailable="No logged episode did what the policy does for long enough.")
        value, gain = importance_sampling.with_intervals(terms.values, episodes.returns, terms.divisors)
        return Estimate(
            **clipped(value, *episodes.return_bounds).model_dump(),
            gain=clipped(gain, *episodes.gain_bounds),
            policy="stochastic" if samples else "greedy",
            effective_sample_size=importance_sampling.effective_sample_size(terms.weights),
            doubts=self._seen() + doubts.about_weights(episodes, terms.weights),
        )

    def _seen(self) -> list[str]:
        return [doubts.TRAINED_ON] if self._evidence.trained_on else []

    def _add_models(self, assessment: Assessment, case: _Case) -> FittedValue:
        """Adds FQE's estimate, the gains and the replayed stretches. Returns Q at the estimates' discount."""
        survey, episodes, watch = case.survey, case.episodes, case.watch
        one_step, obstacle = (
            episodes.lengths.max() == 1,
            obstacle_to_replay(case.module, case.log, self.running, self._memory),
        )
        discounts = [self._discount] if self.running or one_step or self._discount == 1 else [self._discount, 1.0]
        with seeded(0):
            fqe, asked = FittedQ(survey, episodes, case.log.terminated, discounts), self._settings.fqe_updates
            seconds = math.inf if asked else watch.seconds(0.65 if obstacle or self._replay else 0.35)
            fqe.fit(asked or fqe.usual_updates, seconds, watch.stage("fitting Q"))
        values = fqe.results()
        replay = None if obstacle else self._replayed(case)
        general = self._seen() + self._about_support(case)
        of_models = general + ([] if replay is None else replay.about_the_plant)

        def doubts_about(fitted: FittedValue, returns: Array) -> list[str]:
            usual = fqe.usual_updates if asked else fqe.usual_updates // 2
            about_fit = doubts.about_fit(fqe.updates, max(usual, fitted.needed_updates))
            return of_models + about_fit + doubts.about_test_on_log(fitted.on_log, fitted.on_log_margin, returns)

        fitted, logged = values[0], episodes.returns.mean()
        assessment.errors["fqe"] = fitted.errors
        assessment.estimates["fqe"] = estimate = Estimate(
            **clipped(around(fitted.value, fitted.errors.margin), *episodes.return_bounds).model_dump(),
            gain=clipped(around(fitted.value - logged, fitted.gain_errors.margin), *episodes.gain_bounds),
            policy="stochastic" if survey.samples else "greedy",
            effective_sample_size=None,
            doubts=doubts_about(fitted, episodes.returns),
        )
        gains: Gains = {"dr": Unavailable(unavailable=_ONE_PERIOD), "fqe": Unavailable(unavailable=_ONE_PERIOD)}
        if not self.running:
            whole, last = episodes.with_discount(1), values[-1]
            gain = clipped(around(last.value - whole.returns.mean(), last.gain_errors.margin), *whole.gain_bounds)
            about = doubts_about(last, whole.returns)
            gains["fqe"] = Gain(**gain.model_dump(), on_log=last.on_log, errors=last.gain_errors, doubts=about)
            gains["dr"] = self._doubly_robust_gain(case, last)
        gains["replay"] = Unavailable(unavailable=obstacle or "") if replay is None else replay.gain
        if replay is not None:
            assessment.stretches = replay.stretches
            replay.gain.doubts[:0] = general
            if replay.first_period and not estimate.doubts and not replay.first_period.overlaps(estimate.gain):
                replay.gain.doubts.append(
                    f"The estimates disagree about the first period: model replay finds {span(replay.first_period)}, "
                    f"and fitted Q evaluation {span(estimate.gain)}."
                )
        assessment.gains = gains
        return fitted

    def _replayed(self, case: _Case) -> ReplayAssessment:
        if (replay := self._replay) is None:
            replay = ReplayAssessor(case.module, case.log, case.episodes, self.running)
            replay.fit(case.watch)
            # Later weights may have the time for a whole fit.
            self._replay = None if replay.was_cut_short else replay
        return replay.judge(case.module, case.watch)

    def _about_support(self, case: _Case) -> list[str]:
        assert self._behaviour is not None
        survey = case.survey
        of_policy, of_logged = (self._behaviour.log_probabilities(survey.steps[key]) for key in ("greedy", "logged"))
        agrees = None if survey.weights_sample else survey.steps["weighted_log_probability"].isfinite().numpy()
        outside = survey.fit().outside_range
        return doubts.about_support(case.episodes, of_policy.numpy(), of_logged.numpy(), outside, agrees)

    def _doubly_robust_gain(self, case: _Case, fitted: FittedValue) -> Gain | Unavailable:
        """Where the log lacks probabilities, those of its clone stand in."""
        if case.survey.weights_sample and not case.survey.samples:
            return Unavailable(unavailable="Importance weights cannot judge a policy that puts out exact numbers.")
        episodes = case.episodes.with_discount(1)
        weights = self._weights(case, self._settings.behaviour == "fitted")
        weights = self._weights(case, fitted=True) if weights is None else weights
        assert weights is not None
        terms = importance_sampling.weighted_terms(episodes, weights, (fitted.q, fitted.weighted))["dr"]
        estimate = self._weighted(episodes, terms, case.survey.samples)
        if isinstance(estimate, Unavailable):
            return estimate
        # For the log's own policy every weight is 1 and Q cancels, so it has no error on the log.
        errors = importance_sampling.errors_of(terms.values - episodes.returns)
        return Gain(**estimate.gain.model_dump(), on_log=0, errors=errors, doubts=estimate.doubts)


def _unavailable(reason: str, *names: Estimator) -> dict[Estimator, Estimate | Unavailable]:
    return dict.fromkeys(names, Unavailable(unavailable=reason))
