"""Evaluates a run's weights during training, by rollouts and on held-out episodes, and keeps the best."""

from collections.abc import Callable, Sequence

from offline_rl.errors import InputError, warn
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.results import Assessment, Estimate, Unavailable
from offline_rl.evaluation.rollouts.evaluator import RolloutEvaluator
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.formatting import number
from offline_rl.policy.saving import Snapshot
from offline_rl.runs.ranking_measures import Measure, is_doubted, score_by
from offline_rl.runs.writer import RunWriter
from offline_rl.training.evaluation_budget import EvaluationBudget

MetricsByUpdate = dict[int, dict[str, float]]
"""Metrics, keyed by the update whose weights were evaluated."""


def choose_measure(
    rank_by: str, rollout_evaluator: RolloutEvaluator | None, off_policy_evaluator: OffPolicyEvaluator | None
) -> Measure | None:
    """Resolves `evaluation.rank_by`, and refuses a measure that this job cannot compute."""
    if rank_by == "auto":
        if rollout_evaluator is not None:
            return "return"
        if off_policy_evaluator is None:
            return None
        if off_policy_evaluator.obstacle:
            return "loss"
        return "gain" if off_policy_evaluator.running or off_policy_evaluator.obstacle_to("fqe") else "fqe"
    if rank_by == "return":
        if rollout_evaluator is None:
            raise InputError(
                "evaluation.rank_by is return, but there are no rollouts. Name an environment or an estimate."
            )
    elif off_policy_evaluator is None:
        raise InputError(f"evaluation.rank_by cannot be {rank_by}. It needs evaluation.holdout.")
    elif rank_by != "loss" and (reason := off_policy_evaluator.obstacle_to(rank_by)):
        raise InputError(f"evaluation.rank_by cannot be {rank_by}. {reason}")
    measure: Measure = rank_by  # type: ignore[assignment]
    return measure


class EvaluationScheduler:
    def __init__(
        self,
        run: RunWriter,
        rollout_evaluator: RolloutEvaluator | None,
        off_policy_evaluator: OffPolicyEvaluator | None,
        budget: EvaluationBudget,
        amend: Callable[[Assessment], Assessment] = lambda assessment: assessment,
    ) -> None:
        """`amend` may add to each assessment before it is stored."""
        self._amend = amend
        self._run = run
        self._rollout_evaluator = rollout_evaluator
        self._off_policy_evaluator = off_policy_evaluator
        self.budget = budget
        self.has_evaluators = rollout_evaluator is not None or off_policy_evaluator is not None
        self._pending_snapshots: dict[int, Snapshot] = {}
        self._rows: MetricsByUpdate = {}
        self.status_text = ""
        """The latest score, for the progress bar."""

    def submit(
        self, snapshot: Snapshot, final: bool, on_progress: Callable[[str, float], None], only_missing: bool = False
    ) -> None:
        """Evaluates these weights. `only_missing` skips the evaluations that the run's folder already has for them."""
        if not self.has_evaluators:
            return
        record = self._run.record
        snapshot = snapshot.on_cpu()

        def is_done(results: Sequence[Evaluation | Assessment]) -> bool:
            return any(
                (result.updates, result.asked_by) == (snapshot.updates, record.evaluation_digest) for result in results
            )

        if self._rollout_evaluator is not None and not (only_missing and is_done(self._run.evaluations())):
            self._pending_snapshots[snapshot.updates] = snapshot
            self._rollout_evaluator.submit(snapshot)
        if self._off_policy_evaluator is not None and not (only_missing and is_done(self._run.assessments())):
            self._assess(self._off_policy_evaluator, snapshot, final, on_progress)

    def _assess(
        self, evaluator: OffPolicyEvaluator, snapshot: Snapshot, final: bool, on_progress: Callable[[str, float], None]
    ) -> None:
        record = self._run.record
        fit_models = final or (record.ranked_by in ("gain", "fqe", "dr") and self.budget.allows(fit_models=True))
        if not (fit_models or self.budget.allows(fit_models=False)):
            return
        with self.budget.charging(fit_models, on_progress) as monitor:
            assessment = self._amend(evaluator.assess(snapshot.restore(), fit_models, monitor))
        self._run.add_assessment(assessment.model_copy(update={"asked_by": record.evaluation_digest}))
        for name, estimate in assessment.estimates.items():
            if final and name == record.ranked_by and isinstance(estimate, Unavailable):
                message = f"The final weights could not be ranked by {name}. {estimate.unavailable}"
                warn(message)
                self._run.update(warnings=[*record.warnings, message])
        self._rows.setdefault(snapshot.updates, {}).update(_holdout_metrics(assessment))
        self._update_best(snapshot, None, assessment, final)

    def collect(self, wait: bool) -> MetricsByUpdate:
        """Stores the rollouts that have finished, and returns all evaluation metrics since the last call."""
        if self._rollout_evaluator is not None:
            for evaluation in self._rollout_evaluator.collect(wait):
                self._run.add_evaluation(evaluation.model_copy(update={"asked_by": self._run.record.evaluation_digest}))
                self._rows.setdefault(evaluation.updates, {}).update(_rollout_metrics(evaluation))
                self._update_best(self._pending_snapshots.pop(evaluation.updates), evaluation, None)
        rows, self._rows = self._rows, {}
        return rows

    def _update_best(
        self, snapshot: Snapshot, evaluation: Evaluation | None, assessment: Assessment | None, final: bool = False
    ) -> None:
        measure = self._run.record.ranked_by
        if measure is None:
            return
        score = score_by(measure, evaluation, assessment)
        if score is None:
            return
        self.status_text = f"{measure} {number(score.value)}"
        sign = -1 if measure == "loss" else 1
        best = self._run.record.best
        has_trusted_best = best is not None and not best.doubted
        if not is_doubted(measure, assessment):
            if best is None or best.doubted or sign * score.value >= sign * best.value:
                self._run.save_best(snapshot, score, doubted=False)
            return
        self.status_text += " (doubted)"
        # Doubted scores are not compared. If no score was trusted, the final weights are kept as the best.
        if not has_trusted_best and final:
            self._run.save_best(snapshot, score, doubted=True)


def _rollout_metrics(evaluation: Evaluation) -> dict[str, float]:
    row = {f"evaluation/{key}": getattr(evaluation, key) for key in ("mean_return", "low", "high", "mean_length")}
    has_several_modules = len(evaluation.modules) > 1
    for name, value in evaluation.discounted_returns.items():
        prefix = f"{name}/" if has_several_modules else ""
        row[f"evaluation/{prefix}discounted_return"] = value
    if has_several_modules:
        row |= {f"{name}/mean_return": module.mean_return for name, module in evaluation.modules.items()}
    return row | {f"callback/{name}": value for name, value in evaluation.metrics.items()}


def _holdout_metrics(assessment: Assessment) -> dict[str, float]:
    row: dict[str, float] = {}
    for name, fit in assessment.modules.items():
        prefix = f"{name}/" if len(assessment.modules) > 1 else ""
        for key, value in fit.model_dump(exclude={"steps", "at_bound"}).items():
            row[f"holdout/{prefix}{key}"] = value
    if assessment.verdict is not None and assessment.verdict.gain is not None:
        row["holdout/gain"] = assessment.verdict.gain.value
    for name, estimate in assessment.estimates.items():
        if isinstance(estimate, Estimate):
            row[f"holdout/{name}"] = estimate.value
    return row
