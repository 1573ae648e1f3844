"""Runs the tournament of a job of `auto` to its winner, and where rewards are rare, one more for each other fold."""

from dataclasses import dataclass

import numpy as np

from offline_rl.errors import TrainingDiverged
from offline_rl.evaluation.off_policy.results import Gain
from offline_rl.evaluation.off_policy.screening import pooled_gain
from offline_rl.formatting import number
from offline_rl.runs.run import Run
from offline_rl.runs.selection_record import CandidateScore, Selection
from offline_rl.storage.dataset import Dataset
from offline_rl.training.auto.candidate_runs import CandidateRuns, Fit
from offline_rl.training.auto.clone_choice import choose_clone
from offline_rl.training.auto.field import CLONE, FLOW_CLONE, SAMPLING_CLONE, may_fall_back_on_flow
from offline_rl.training.auto.plan import Plan
from offline_rl.training.auto.scoring import Scorer
from offline_rl.training.auto.splits import HOLDOUT, has_discrete_actions
from offline_rl.training.auto.tournament import Tournament

_DETERMINISTIC_AGREEMENT = 0.95
_MAX_SHARE_IN_GAPS = 0.02
"""It is low, since one fork in an episode is enough to make a mean action fail."""


@dataclass(frozen=True)
class SearchResult:
    run: Run
    """The winner's."""
    selection: Selection
    cross_fitted_gain: Gain | None = None


class Search:
    def __init__(self, plan: Plan, dataset: Dataset, by_rollouts: bool) -> None:
        self._plan, self._dataset, self._by_rollouts = plan, dataset, by_rollouts
        self._updates = plan.job.training.updates
        folds = [HOLDOUT, *plan.splits.picking]
        unseen_folds = folds if plan.cross_fits_verdict else [HOLDOUT]
        self._tournaments = [
            Tournament(plan.field, self._updates, unseen, self._picking_folds(unseen), by_rollouts)
            for unseen in ([] if plan.obstacle else unseen_folds)
        ]

    def _picking_folds(self, unseen: int) -> list[int]:
        picking = self._plan.splits.picking
        return list(picking) if unseen == HOLDOUT else [fold for fold in (HOLDOUT, *picking) if fold != unseen]

    def most_updates(self) -> int:
        """For a progress bar. Two tournaments share each fit of a first round."""
        in_rounds = sum(tournament.most_updates() for tournament in self._tournaments)
        in_clones = 2 * self._updates if self._plan.tries_flow and not self._by_rollouts else 0
        if self._plan.tries_flow and self._plan.obstacle and self._by_rollouts:
            in_clones = self._updates
        return self._updates + in_clones + (in_rounds // 2 if len(self._tournaments) > 1 else in_rounds)

    def run(self, runs: CandidateRuns, scorer: Scorer) -> SearchResult:
        if self._plan.obstacle and self._plan.tries_flow:
            return self._better_clone(runs, scorer, self._plan.obstacle)
        if self._plan.obstacle:
            # Without rewards the log is taken for demonstrations, whose likeliest action is the one to copy.
            samples = has_discrete_actions(self._dataset) and self._dataset.manifest.statistics.returns is not None
            return self._fallback(runs, scorer, self._full_clone(samples), self._plan.obstacle)
        while fits := [fit for tournament in self._tournaments for fit in tournament.pending_fits()]:
            runs.train(fits)
            for tournament in self._tournaments:
                tournament.finish_round(scorer)
        main = self._tournaments[0]
        winner = main.winner()
        # With rollouts, the flow has already lost to the clone.
        if winner is None and self._plan.tries_flow and not self._by_rollouts:
            return self._better_clone(runs, scorer, self._why_the_clone())
        if winner is None:
            return self._fallback(runs, scorer, self._clone(main, scorer), self._why_the_clone())
        result = self._result(runs, main.final_fit(winner), self._why(winner), fell_back=False)
        if len(self._tournaments) == 1:
            return result
        result.selection.verdict_episodes = len(self._dataset.index)
        return SearchResult(result.run, result.selection, self._cross_fitted_gain(runs, scorer))

    def _cross_fitted_gain(self, runs: CandidateRuns, scorer: Scorer) -> Gain:
        """Each fold judges the policy that was trained and picked without it. For the holdout that is the run's own."""
        fits = {}
        for tournament in self._tournaments:
            winner = tournament.winner()
            clone = Fit(SAMPLING_CLONE, tournament.best_clone().updates, frozenset({tournament.unseen}))
            fits[tournament.unseen] = clone if winner is None else tournament.final_fit(winner)
        runs.train(fits.values())
        return pooled_gain([scorer.terms_of(fit, fold) for fold, fit in fits.items()])

    def _clone(self, tournament: Tournament, scorer: Scorer) -> Fit:
        """Always taking a random log's likeliest choice is another policy than the log's, and may be a worse one."""
        best = tournament.best_clone()
        if self._by_rollouts:
            return tournament.final_fit(best)
        fold, fit = next(iter(tournament.fits_of(CLONE, best.updates).items()))
        assert fold is not None
        return self._full_clone(
            has_discrete_actions(self._dataset) and scorer.agreement(fit, fold) < _DETERMINISTIC_AGREEMENT
        )

    def _fallback(self, runs: CandidateRuns, scorer: Scorer, clone: Fit, why_a_clone: str) -> SearchResult:
        """That clone, or a flow if the clone's mean action is one that the log never took."""
        result = self._result(runs, clone, why_a_clone, fell_back=True)
        if self._by_rollouts or not may_fall_back_on_flow(self._plan.job, self._dataset):
            return result
        if (share := scorer.share_in_gaps(clone)) <= _MAX_SHARE_IN_GAPS:
            return result
        reason = (
            f"{why_a_clone} It is a flow, since a plain clone averages two ways of acting at {share:.0%} of the steps."
        )
        return self._result(runs, Fit(FLOW_CLONE, self._updates, frozenset({HOLDOUT})), reason, fell_back=True)

    def _better_clone(self, runs: CandidateRuns, scorer: Scorer, why_a_clone: str) -> SearchResult:
        choice = choose_clone(self._plan, self._dataset, runs, scorer, self._by_rollouts)
        fell_back = choice.winner is CLONE or self._dataset.manifest.statistics.returns is not None
        fit = Fit(choice.winner, self._updates, frozenset({HOLDOUT}))
        result = self._result(runs, fit, f"{why_a_clone} {choice.reason}", fell_back)
        if not self._tournaments:
            selection = result.selection
            selection.field, selection.measure, selection.episodes = choice.scores, choice.measure, choice.episodes
        return result

    def _full_clone(self, samples: bool) -> Fit:
        return Fit(SAMPLING_CLONE if samples else CLONE, self._updates, frozenset({HOLDOUT}))

    def _why(self, winner: CandidateScore) -> str:
        assert winner.score is not None
        measure = "mean return" if self._by_rollouts else "gain over the log"
        others = " among those that keep the limits" if self._plan.job.limits else ""
        return (
            f"After {winner.updates:,} updates, {winner.name} had the highest trusted lower bound on its "
            f"{measure}{others}: {number(winner.score.low)}, for an estimate of {number(winner.score.value)}."
        )

    def _why_the_clone(self) -> str:
        limits = " within the limits" if self._plan.job.limits else ""
        return f"The policy is a clone of the log, since no candidate was clearly better{limits}."

    def _result(self, runs: CandidateRuns, fit: Fit, reason: str, fell_back: bool) -> SearchResult:
        runs.train([fit])
        run = runs.run_of(fit)
        if run.record.status == "diverged":
            raise TrainingDiverged(
                f"The training of {fit.candidate.name} diverged. Check the data, or name an algorithm."
            )
        selection = Selection(
            winner=fit.candidate.name, algorithm=run.record.job["algorithm"], fell_back=fell_back, reason=reason
        )
        if self._tournaments:
            splits = self._plan.splits
            selection.field = self._tournaments[0].scores
            selection.measure = "return" if self._by_rollouts else "gain"
            picked_by = np.count_nonzero(np.isin(splits.folds, splits.picking))
            selection.episodes = self._plan.job.evaluation.episodes if self._by_rollouts else int(picked_by)
        return SearchResult(run, selection)
