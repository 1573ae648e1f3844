"""Scores trained candidates: by rollouts where there is an environment, and otherwise by held-back episodes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from offline_rl.config.job import Job
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.limits import Limit, OutcomeEstimate
from offline_rl.evaluation.off_policy.energy_score import scores_of_clones
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.screening import DecisionTerms, Screening, ScreeningEvaluator, pooled_screening
from offline_rl.evaluation.off_policy.shared_models import SharedModels
from offline_rl.evaluation.rollouts.evaluator import RolloutEvaluator
from offline_rl.evaluation.statistics import Interval
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import Snapshot, load_policy
from offline_rl.runs.lineage import BIASED_SAMPLE, ancestors_of, exclude_trained_episodes
from offline_rl.runs.selection_record import LIMIT_STATES, CandidateScore, LimitState
from offline_rl.settings_base import memory_bytes
from offline_rl.storage.dataset import Dataset
from offline_rl.training.auto.candidate_runs import CandidateRuns, Fit
from offline_rl.training.auto.splits import HOLDOUT, Splits, has_single_choices

_SAMPLED_STEPS = 10_000
_MIN_SAMPLED_EPISODES = 30
_MIN_UNSEEN_EPISODES = 30
"""With fewer, every estimate would be doubted, and no candidate could win."""


class Scorer:
    def __init__(
        self,
        job: Job,
        dataset: Dataset,
        splits: Splits,
        runs: CandidateRuns,
        rollouts: RolloutEvaluator | None,
        device: torch.device,
        allow: Collection[str],
        on_progress: Callable[[str], None],
    ) -> None:
        self._job, self._dataset, self._splits, self._runs = job, dataset, splits, runs
        self._rollouts, self._device, self._allow, self._on_progress = rollouts, device, allow, on_progress
        self._models: dict[int, SharedModels] = {}
        self._validation_rows: dict[int, Array] = {}
        self.terms_of = cache(self._terms_of)
        self.log_breaks_a_limit = False
        """Known once a candidate has been scored."""

    def score(self, fits: Mapping[int | None, Fit]) -> CandidateScore:
        """`fits` are one candidate's, each under the fold that is to score it. With no such fold, the key is None."""
        first = next(iter(fits.values()))
        name, updates = first.candidate.name, first.updates
        if any(self._runs.run_of(fit).record.status == "diverged" for fit in fits.values()):
            return CandidateScore(name=name, updates=updates, score=None, doubts=["Its training diverged."])
        screening = self._screen({fold: fit for fold, fit in fits.items() if fold is not None})
        if self._rollouts is not None:
            screening = replace(screening, gain=self._mean_return(first), doubts=[])
        states = [_limit_state(screening.outcomes.get(outcome), limit) for outcome, limit in self._job.limits.items()]
        self.log_breaks_a_limit |= any(
            _is_over(screening.outcomes.get(outcome), limit) for outcome, limit in self._job.limits.items()
        )
        return CandidateScore(
            name=name,
            updates=updates,
            score=None if screening.gain is None else Interval(**screening.gain.model_dump()),
            doubts=screening.doubts,
            outcomes={
                outcome: estimate.policy
                for outcome, estimate in screening.outcomes.items()
                if outcome in self._job.limits and estimate.policy is not None
            },
            limits=max(states, key=LIMIT_STATES.index, default="surely kept"),
        )

    def agreement(self, fit: Fit, fold: int) -> float:
        policy = self._policy(fit)
        return self._evaluator(fold, policy).agreement(policy, self._monitor(fit))

    def energy_scores(self, clone: Fit, flow: Fit, fold: int) -> Array:
        """[2, episodes]: on the fold's episodes, or on an even sample of them if they are many."""
        policies = [self._policy(fit) for fit in (clone, flow)]
        modules = [next(iter(policy.modules.values())) for policy in policies]
        chosen = self._even_sample(self._rows_of(fold, policies[0]))
        memory = memory_bytes(self._job.resources.memory)
        log = LoggedEpisodes(modules[0], self._dataset, modules[0].agents, chosen, 1, memory, modules[0].chunk)
        return scores_of_clones(modules[0], modules[1], log, self._monitor(flow).stage("drawing actions"))

    def share_in_gaps(self, fit: Fit) -> float:
        """The share of the training steps at which its action lies between the modes of the logged ones."""
        policy = self._policy(fit)
        evaluator = self._evaluator_on(self._even_sample(self._splits.folds != HOLDOUT), policy)
        return 0.0 if evaluator.obstacle else evaluator.share_in_gaps(policy, self._monitor(fit))

    def _even_sample(self, chosen: Array) -> Array:
        rows = np.flatnonzero(chosen)
        steps = int(self._dataset.index["length"].to_numpy()[rows].sum())
        stride = max(min(steps // _SAMPLED_STEPS, len(rows) // _MIN_SAMPLED_EPISODES), 1)
        sample = np.zeros(len(chosen), bool)
        sample[rows[::stride]] = True
        return sample

    def _screen(self, fits: Mapping[int, Fit]) -> Screening:
        if not fits:
            return Screening(None)
        if has_single_choices(self._dataset):
            screening = pooled_screening([self.terms_of(fit, fold) for fold, fit in fits.items()])
            # The weights fail for an action that only a part of the log had on offer, which a model can still judge.
            if not screening.doubts or len(fits) > 1:
                return screening
        ((fold, fit),) = fits.items()
        policy = self._policy(fit)
        return self._evaluator(fold, policy).screen(policy, self._monitor(fit))

    def _terms_of(self, fit: Fit, fold: int) -> DecisionTerms:
        policy = self._policy(fit)
        return self._evaluator(fold, policy).decision_terms(policy, self._monitor(fit))

    def _mean_return(self, fit: Fit) -> Interval:
        assert self._rollouts is not None
        self._on_progress(f"trying {fit.candidate.name}")
        policy = self._policy(fit)
        self._rollouts.submit(Snapshot.take(policy.modules, policy.mapping, policy.updates))
        (evaluation,) = self._rollouts.collect(wait=True)
        return Interval(value=evaluation.mean_return, low=evaluation.low, high=evaluation.high)

    def _policy(self, fit: Fit) -> Policy:
        return load_policy(self._runs.path_of(fit), allow=self._allow)

    def _monitor(self, fit: Fit) -> ProgressMonitor:
        """It has no deadline, so that the winner does not depend on the machine's speed."""
        return ProgressMonitor(lambda stage, share: self._on_progress(f"scoring {fit.candidate.name}: {stage}"))

    def _rows_of(self, fold: int, policy: Policy) -> Array:
        """The fold without the episodes that `init` was trained on, if that leaves a large and fair enough sample."""
        if fold not in self._validation_rows:
            rows = self._splits.folds == fold
            if ancestors := ancestors_of(self._job.model_dump(mode="json", fallback=repr)):
                memory = memory_bytes(self._job.resources.memory)
                unseen = exclude_trained_episodes(HoldoutSet(self._dataset, rows), policy, ancestors, memory)
                if np.count_nonzero(unseen.chosen) >= _MIN_UNSEEN_EPISODES and BIASED_SAMPLE not in unseen.doubts:
                    rows = unseen.chosen
            self._validation_rows[fold] = rows
        return self._validation_rows[fold]

    def _evaluator(self, fold: int, policy: Policy) -> ScreeningEvaluator:
        """Its reader has one policy's fitted pieces, so each policy gets a new one. The fold's models are shared."""
        evaluator = self._evaluator_on(self._rows_of(fold, policy), policy)
        evaluator.models = self._models.setdefault(fold, evaluator.models)
        return evaluator

    def _evaluator_on(self, rows: Array, policy: Policy) -> ScreeningEvaluator:
        job, episodes = self._job, HoldoutSet(self._dataset, rows)
        memory = memory_bytes(job.resources.memory)
        return ScreeningEvaluator(
            policy, episodes, job.evaluation.estimates, job.algorithm.discount, memory, self._device, job.limits
        )


def _is_over(outcome: OutcomeEstimate | None, limit: Limit) -> bool:
    """Whether the log's own level is over the limit."""
    return outcome is not None and outcome.logged is not None and limit != "log" and outcome.logged.value > limit


def _limit_state(outcome: OutcomeEstimate | None, limit: Limit) -> LimitState:
    if outcome is None:
        return "unclear"
    is_sure = outcome.model_copy(update={"tolerance": 0.0}).status_under(limit) == "kept"
    return "surely kept" if is_sure else outcome.status_under(limit)
