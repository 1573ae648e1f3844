"""Successive halving: candidates train briefly, and only the most promising train for longer."""

import math
from collections.abc import Sequence

from offline_rl.runs.selection_record import LIMIT_STATES, CandidateScore
from offline_rl.training.auto.candidate_runs import Fit
from offline_rl.training.auto.field import CLONE, Candidate
from offline_rl.training.auto.scoring import Scorer

_ROUNDS = ((0.1, 3), (0.3, 1), (1.0, 0))
"""Each round's share of `training.updates`, and how many candidates go on after it."""
_CROSS_FITTED_ROUNDS = ((0.05, 2), (0.2, 0))
"""Each candidate is trained six times over, and single decisions need no time for values to propagate."""
_MIN_UPDATES = 100


def rounds_for(updates: int, cross_fitted: bool) -> list[tuple[int, int]]:
    """Each round's updates and survivors. A short job has fewer rounds."""
    rounds = [(int(share * updates), count) for share, count in (_CROSS_FITTED_ROUNDS if cross_fitted else _ROUNDS)]
    return [(length, count) for length, count in rounds if length >= _MIN_UPDATES] or [(min(updates, _MIN_UPDATES), 0)]


def _is_trusted(score: CandidateScore) -> bool:
    return score.score is not None and not score.doubts


def _keeps_limits(score: CandidateScore) -> bool:
    return score.limits in ("surely kept", "kept")


def _promise(score: CandidateScore) -> tuple[bool, bool, float]:
    return _is_trusted(score), _keeps_limits(score), -math.inf if score.score is None else score.score.low


class Tournament:
    """Picks one candidate, with no use of the episodes of the `unseen` fold."""

    def __init__(
        self, field: Sequence[Candidate], updates: int, unseen: int, picking_folds: Sequence[int], by_rollouts: bool
    ) -> None:
        self.unseen, self._picking_folds, self._by_rollouts = unseen, picking_folds, by_rollouts
        self._candidates = {candidate.name: candidate for candidate in (CLONE, *field)}
        self._lengths, self._survivor_counts = zip(*rounds_for(updates, len(picking_folds) > 1), strict=True)
        self._round = 0
        self._log_breaks_a_limit = False
        self._running = list(self._candidates.values())
        self.scores: list[CandidateScore] = []

    def fits_of(self, candidate: Candidate, updates: int) -> dict[int | None, Fit]:
        """The fits by which a candidate is scored, by the fold that scores each."""
        if not self._picking_folds:
            return {None: Fit(candidate, updates, frozenset({self.unseen}))}
        return {fold: Fit(candidate, updates, frozenset({self.unseen, fold})) for fold in self._picking_folds}

    def pending_fits(self) -> list[Fit]:
        """What the next round needs trained. Empty once the tournament is over."""
        return [
            fit for candidate in self._running for fit in self.fits_of(candidate, self._lengths[self._round]).values()
        ]

    def most_updates(self) -> int:
        """How many updates it takes if no round is skipped."""
        counts = [len(self._candidates), *(count + self._by_rollouts for count in self._survivor_counts[:-1])]
        updates: int = sum(count * length for count, length in zip(counts, self._lengths, strict=True))
        return max(len(self._picking_folds), 1) * updates

    def finish_round(self, scorer: Scorer) -> None:
        if not self._running:
            return
        earlier = {score.name: score for score in self.scores}
        scores = [scorer.score(self.fits_of(candidate, self._lengths[self._round])) for candidate in self._running]
        self.scores += scores
        self._log_breaks_a_limit = scorer.log_breaks_a_limit
        self._running = self._survivors(scores, earlier) if self._survivor_counts[self._round] else []
        self._round += 1

    def _survivors(self, scores: list[CandidateScore], earlier: dict[str, CandidateScore]) -> list[Candidate]:
        """The best of each of the best families. One that longer training has not helped stops."""
        best_of_family: dict[str, CandidateScore] = {}
        for score in sorted(scores, key=_promise, reverse=True):
            if score.score is not None and not (self._by_rollouts and score.name == CLONE.name):
                best_of_family.setdefault(self._candidates[score.name].family, score)
        leaders = list(best_of_family.values())[: self._survivor_counts[self._round]]
        survivors = [
            self._candidates[score.name]
            for score in leaders
            if score.name not in earlier or _promise(score) > _promise(earlier[score.name])
        ]
        # With rollouts the clone is the bar, so it gets as much training as any.
        return [CLONE, *survivors] if self._by_rollouts else survivors

    def best_clone(self) -> CandidateScore:
        return max((score for score in self.scores if score.name == CLONE.name), key=_promise)

    def winner(self) -> CandidateScore | None:
        """The highest lower bound among those that are trusted, keep the limits, and are clearly above the bar."""
        clone = self.best_clone().score
        bar = clone.value if self._by_rollouts and clone is not None else 0.0
        if self._log_breaks_a_limit:
            # So would its clone, and a policy that earns less within the limits is what was asked for.
            bar = -math.inf
        eligible = [
            score
            for score in self.scores
            if _is_trusted(score) and _keeps_limits(score) and score.score is not None and score.score.low > bar
        ]
        return max(eligible, key=lambda score: (-LIMIT_STATES.index(score.limits), _promise(score)), default=None)

    def final_fit(self, score: CandidateScore) -> Fit:
        """The fit that was scored, or after cross-fitting one on all the folds that its several fits had."""
        candidate = self._candidates[score.name]
        fits = list(self.fits_of(candidate, score.updates).values())
        return fits[0] if len(fits) == 1 else Fit(candidate, score.updates, frozenset({self.unseen}))
