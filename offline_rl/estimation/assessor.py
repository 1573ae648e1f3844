"""Judges policies by one set of logged episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow.compute as pc
import torch

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.estimation import doubts, importance
from offline_rl.estimation.behaviour import BehaviourModel
from offline_rl.estimation.fqe import FittedQ
from offline_rl.estimation.importance import Episodes, with_intervals
from offline_rl.estimation.log import Log
from offline_rl.estimation.results import TITLES, Assessment, Estimate, Estimator, Interval, Unavailable
from offline_rl.estimation.settings import EstimateSettings
from offline_rl.estimation.survey import Survey
from offline_rl.policy.policy import Policy
from offline_rl.storage.dataset import Dataset

Estimates = dict[Estimator, Estimate | Unavailable]
Model = TypeVar("Model")

_BEHAVIOUR_UPDATES = 1500
_NO_PROBABILITIES = (
    "The log lacks the probabilities of its actions. Import them with --column action_prob=COLUMN, or let a model "
    "stand in for them: --behaviour fitted, or evaluation.estimates.behaviour in a job."
)
_WEIGHTED: tuple[Estimator, ...] = ("is", "pdis", "wis", "dr")


@dataclass(frozen=True)
class Evidence:
    dataset: Dataset
    chosen: Array
    """A flag per row of its index."""
    held_out: bool = False
    trained_on: bool = False


class Assessor:
    """The policies that it is given must have the same fitted pieces, as those of one run have."""

    def __init__(
        self, policy: Policy, evidence: Evidence, settings: EstimateSettings, discount: float, memory: int
    ) -> None:
        self._evidence, self._settings, self._discount = evidence, settings, discount
        dataset = evidence.dataset
        rewarded = evidence.chosen & dataset.index["return"].is_valid().to_numpy()
        chosen = rewarded if rewarded.any() else evidence.chosen
        rows = dataset.index.filter(chosen)
        self._count, agents = pc.count_distinct(rows["episode_id"]).as_py(), rows["agent"].unique().to_pylist()
        by_module = policy.mapping.to_modules(agents)
        self._logs = {
            name: Log(
                policy.modules[name], dataset, [agents[at] for at in own], chosen, discount, memory // len(by_module)
            )
            for name, own in by_module.items()
        }
        self._behaviour: BehaviourModel | None = None
        self.obstacle: str | None = None
        """What keeps every estimator from running."""
        if not rewarded.any():
            self.obstacle = "The data has no rewards."
        elif self._count < len(rows) or len(self._logs) > 1:
            self.obstacle = "Several agents act in these episodes, and the estimators judge one. Use an environment."
        elif self._count < 2:
            self.obstacle = "One episode gives no interval. Cut the log into episodes, as --episode-every does."

    def obstacle_to(self, estimator: str) -> str | None:
        stored = all("action_logp" in file.columns for file in self._evidence.dataset.manifest.files)
        lacking = estimator in _WEIGHTED and self._settings.behaviour == "logged" and not stored
        return self.obstacle or (_NO_PROBABILITIES if lacking else None)

    def assess(self, policy: Policy, fit_q: bool = True) -> Assessment:
        surveys = {name: Survey(policy.modules[name], log) for name, log in self._logs.items()}
        logged, estimates = None, _unavailable(self.obstacle or "", *TITLES)
        if self.obstacle is None:
            (log,), (survey,) = self._logs.values(), surveys.values()
            episodes = Episodes(log.lengths, survey.steps["reward"].double().numpy(), self._discount)
            logged = with_intervals(episodes.returns, episodes.returns)[0]
            estimates = self._estimates(log, survey, episodes, fit_q)
        return Assessment(
            dataset=self._evidence.dataset.reference,
            fingerprint=self._evidence.dataset.fingerprint,
            held_out=self._evidence.held_out,
            trained_on=self._evidence.trained_on,
            episodes=self._count,
            updates=policy.updates,
            discount=self._discount,
            behaviour=self._settings.behaviour,
            logged=logged,
            modules={name: survey.fit() for name, survey in surveys.items()},
            estimates={name: estimates[name] for name in TITLES},
        )

    def _estimates(self, log: Log, survey: Survey, episodes: Episodes, fit_q: bool) -> Estimates:
        if not survey.steps["log_probability"].isfinite().all():
            raise InputError("The policy's outputs are not finite on this data, so it cannot be judged.")
        estimates = _unavailable("Q is fitted only for the final weights, unless it ranks them.", "dr", "fqe")
        fitted = _seeded(lambda: FittedQ(log, survey, episodes, self._settings.fqe_updates)) if fit_q else None
        if fitted is not None:
            model = self._behaviour_model(log)
            support = (model.log_probabilities(survey.steps[own]).numpy() for own in ("greedy", "logged"))
            agrees = None if survey.weights_sample else survey.steps["weighted_log_probability"].isfinite().numpy()
            found = doubts.about_support(episodes, next(support), next(support), survey.fit().outside_range, agrees)
            estimates["fqe"] = self._estimate(fitted.with_intervals(), survey.samples, None, found)

        logged = survey.steps.get("logged_log_probability", torch.tensor(np.nan))
        if self._settings.behaviour == "fitted":
            logged = self._behaviour_model(log).log_probabilities(survey.steps["logged"])
        if logged.isnan().any():
            estimates |= _unavailable(_NO_PROBABILITIES, *_WEIGHTED)
        else:
            weights = episodes.weights((survey.steps["weighted_log_probability"].double() - logged).numpy())
            estimates |= self._weighted(episodes, weights, fitted, survey.weights_sample)
        if fitted is not None and isinstance(fqe := estimates["fqe"], Estimate):
            fqe.doubts += doubts.about_fit(fitted.updates, fitted.usual_updates, estimates)
        return estimates

    def _weighted(self, episodes: Episodes, weights: Array, fitted: FittedQ | None, samples: bool) -> Estimates:
        def estimate(values: Array, by_episode: Array, divisors: Array | None = None) -> Estimate | Unavailable:
            if not by_episode.any():
                return Unavailable(unavailable="No logged episode did what the policy does for long enough.")
            size = importance.effective_sample_size(by_episode)
            intervals = with_intervals(values, episodes.returns, divisors)
            return self._estimate(intervals, samples, size, doubts.about_weights(episodes, by_episode))

        last, mattering = weights[episodes.lasts], doubts.weights_that_matter(episodes, weights)
        estimates: Estimates = {
            "is": estimate(importance.ordinary(episodes, weights), last),
            "wis": estimate(importance.ordinary(episodes, weights), last, last),
            "pdis": estimate(importance.per_decision(episodes, weights), mattering),
        }
        if fitted is not None:
            terms = importance.doubly_robust(episodes, weights, fitted.steps["q"], fitted.steps["value"])
            estimates["dr"] = estimate(terms, mattering)
        return estimates

    def _behaviour_model(self, log: Log) -> BehaviourModel:
        if self._behaviour is None:
            # As a check on the support, it need not be better fitted than Q is.
            most = self._settings.fqe_updates if self._settings.behaviour == "logged" else None
            self._behaviour = _seeded(lambda: BehaviourModel(log, min(most or _BEHAVIOUR_UPDATES, _BEHAVIOUR_UPDATES)))
        return self._behaviour

    def _estimate(
        self, intervals: tuple[Interval, Interval], samples: bool, size: float | None, found: list[str]
    ) -> Estimate:
        seen = ["The policy was trained on these episodes, or on some, so it can look better than it is."]
        return Estimate(
            **intervals[0].model_dump(),
            gain=intervals[1],
            policy="stochastic" if samples else "greedy",
            effective_sample_size=size,
            doubts=found + seen * self._evidence.trained_on,
        )


def _unavailable(reason: str, *names: Estimator) -> Estimates:
    return dict.fromkeys(names, Unavailable(unavailable=reason))


def _seeded(make: Callable[[], Model]) -> Model:
    """The same first weights every time, without disturbing the random numbers of a run that is under way."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        return make()
