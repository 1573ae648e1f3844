"""Chooses between the plain clone, which takes the mean action, and a flow, which draws one."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from offline_rl.formatting import number
from offline_rl.runs.selection_record import CandidateScore
from offline_rl.storage.dataset import Dataset
from offline_rl.training.auto.candidate_runs import CandidateRuns, Fit
from offline_rl.training.auto.field import CLONE, FLOW_CLONE, Candidate
from offline_rl.training.auto.plan import Plan
from offline_rl.training.auto.scoring import Scorer
from offline_rl.training.auto.splits import HOLDOUT, has_several_agents

_MIN_EPISODES = 5


@dataclass(frozen=True)
class CloneChoice:
    winner: Candidate
    reason: str
    measure: Literal["return", "agreement"] | None = None
    episodes: int = 0
    scores: list[CandidateScore] = field(default_factory=list)


def choose_clone(plan: Plan, dataset: Dataset, runs: CandidateRuns, scorer: Scorer, by_rollouts: bool) -> CloneChoice:
    """The plain clone stays unless the flow is clearly better. Both get all updates, since a flow needs many."""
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
    if has_several_agents(dataset):
        return CloneChoice(CLONE, "For several agents, only rollouts can show whether flow_bc would do better.")
    (fold,) = plan.splits.picking
    episodes = int(np.count_nonzero(plan.splits.folds == fold))
    if not _MIN_EPISODES <= episodes <= np.count_nonzero(plan.splits.folds != HOLDOUT) / 2:
        return CloneChoice(CLONE, "About 30 episodes are needed to tell whether flow_bc would do better.")
    fits = _train_both(plan, runs, {HOLDOUT, fold})
    if any(runs.run_of(fit).record.status == "diverged" for fit in fits):
        return CloneChoice(CLONE, "It could not be compared with a flow, since the training of one of them diverged.")
    branching = scorer.branching(fits[0], fits[1], fold)
    scores = [
        CandidateScore(name=fit.candidate.name, updates=fit.updates, score=score)
        for fit, score in zip(fits, (branching.clone, branching.flow) if branching else (None, None), strict=True)
    ]
    if branching is not None and branching.gain.low > 0:
        winner = FLOW_CLONE
        reason = (
            f"It is a flow, since at {branching.share:.1%} of the held-out steps the log has several ways to act, "
            "and the plain clone's action lies between them."
        )
    else:
        winner, reason = CLONE, "A flow found no clear sign of several ways to act in one state."
    return CloneChoice(winner, reason, "agreement", episodes, scores)
