"""Chooses between the plain clone, which takes the mean action, and a flow, which draws one."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.statistics import Interval, around, margin_of_mean
from offline_rl.formatting import number
from offline_rl.runs.selection_record import CandidateScore
from offline_rl.storage.dataset import Dataset
from offline_rl.training.auto.candidate_runs import CandidateRuns, Fit
from offline_rl.training.auto.field import CLONE, FLOW_CLONE, Candidate
from offline_rl.training.auto.plan import Plan
from offline_rl.training.auto.scoring import Scorer
from offline_rl.training.auto.splits import HOLDOUT, has_several_agents

_MIN_EPISODES = 5
_MIN_IMPROVEMENT = 0.01
"""A share of the energy score. Noise that is only nearly Gaussian is no reason to take a flow."""


@dataclass(frozen=True)
class CloneChoice:
    winner: Candidate
    reason: str
    measure: Literal["return", "energy score"] | None = None
    episodes: int = 0
    scores: list[CandidateScore] = field(default_factory=list)


def choose_clone(plan: Plan, dataset: Dataset, runs: CandidateRuns, scorer: Scorer, by_rollouts: bool) -> CloneChoice:
    """Both get all updates, since a flow needs many."""
    choice = _by_rollouts(plan, runs, scorer) if by_rollouts else None
    return choice or _by_log(plan, dataset, runs, scorer)


def _train_both(plan: Plan, runs: CandidateRuns, without: set[int]) -> list[Fit]:
    fits = [Fit(candidate, plan.job.training.updates, frozenset(without)) for candidate in (CLONE, FLOW_CLONE)]
    runs.train(fits)
    return fits


def _by_rollouts(plan: Plan, runs: CandidateRuns, scorer: Scorer) -> CloneChoice | None:
    """None if the returns tell nothing, as in an environment that pays no rewards."""
    scores = [scorer.score({None: fit}) for fit in _train_both(plan, runs, {HOLDOUT})]
    clone, flow = (score.score for score in scores)
    if clone is None or flow is None or clone.low == clone.high == flow.low == flow.high:
        return None
    if flow.low > clone.value:
        winner = FLOW_CLONE
        reason = f"It is a flow, whose mean return is {number(flow.value)} to the plain clone's {number(clone.value)}."
    else:
        winner, reason = CLONE, "A flow did not do clearly better in the environment."
    return CloneChoice(winner, reason, "return", plan.job.evaluation.episodes, scores)


def _by_log(plan: Plan, dataset: Dataset, runs: CandidateRuns, scorer: Scorer) -> CloneChoice:
    """The plain clone is scored with Gaussian noise. Its mean alone would lose to any flow that copies noise."""
    if has_several_agents(dataset):
        return CloneChoice(CLONE, "For several agents, only rollouts can show whether flow_bc would do better.")
    (fold,) = plan.splits.picking
    episodes = int(np.count_nonzero(plan.splits.folds == fold))
    if not _MIN_EPISODES <= episodes <= np.count_nonzero(plan.splits.folds != HOLDOUT) / 2:
        return CloneChoice(CLONE, "About 30 episodes are needed to tell whether flow_bc would do better.")
    fits = _train_both(plan, runs, {HOLDOUT, fold})
    if any(runs.run_of(fit).record.status == "diverged" for fit in fits):
        return CloneChoice(CLONE, "It could not be compared with a flow, since the training of one of them diverged.")
    clone, flow = scorer.energy_scores(fits[0], fits[1], fold)
    scores = [
        CandidateScore(name=fit.candidate.name, updates=fit.updates, score=_mean(values))
        for fit, values in zip(fits, (clone, flow), strict=True)
    ]
    winner, reason = choose_by_improvement(_mean((clone - flow) / (clone.mean() or 1)))
    return CloneChoice(winner, reason, "energy score", len(clone), scores)


def choose_by_improvement(improvement: Interval) -> tuple[Candidate, str]:
    """`improvement` is how far the flow's energy score lies below the plain clone's, as a share of that.

    Doubt favours a flow that is ahead. A needless one copies the log's noise, but a mean of several ways may fail.
    """
    if improvement.low > _MIN_IMPROVEMENT:
        return FLOW_CLONE, (
            f"It is a flow, which explains the held-out actions {improvement.value:.1%} better than one action with "
            "noise does."
        )
    if improvement.value > 0 and improvement.high > _MIN_IMPROVEMENT:
        return FLOW_CLONE, (
            "It is a flow, which explains the held-out actions a little better than one action with noise does. That "
            "may be chance, but a flow is the safer copy."
        )
    return CLONE, "One action with noise explains the held-out actions as well as a flow does."


def _mean(values: Array) -> Interval:
    return around(float(values.mean()), margin_of_mean(float(values.std(ddof=1)), len(values)))
