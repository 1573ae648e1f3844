"""Judges a run's weights as they come, by rollouts and by held-out episodes, and keeps the best."""

from collections.abc import Callable, Sequence

from offline_rl.errors import InputError, warn
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.results import Assessment, Estimate, Unavailable
from offline_rl.evaluation.rollouts.evaluator import RolloutEvaluator
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.formatting import number
from offline_rl.policy.saving import Snapshot
from offline_rl.runs.ranking_measures import Measure, is_doubted, measured
from offline_rl.runs.writer import RunWriter
from offline_rl.training.evaluation_budget import EvaluationBudget

MetricsByUpdate = dict[int, dict[str, float]]
"""Metrics, by the update of the weights that they are about."""


def choose_measure(
    asked: str, evaluator: RolloutEvaluator | None, assessor: OffPolicyEvaluator | None
) -> Measure | None:
    if asked == "auto":
        if evaluator is not None or assessor is None:
            return "return" if evaluator else None
        return "loss" if assessor.obstacle else "gain" if assessor.running else "fqe"
    if asked == "return" and evaluator is None:
        raise InputError("evaluation.rank_by is return, but there are no rollouts. Name an environment or an estimate.")
    if asked != "return" and (assessor is None or (asked != "loss" and assessor.obstacle_to(asked))):
        reason = "It needs evaluation.holdout." if assessor is None else assessor.obstacle_to(asked)
        raise InputError(f"evaluation.rank_by cannot be {asked}. {reason}")
    measure: Measure = asked  # type: ignore[assignment]
    return measure


class EvaluationScheduler:
    def __init__(
        self,
        run: RunWriter,
        evaluator: RolloutEvaluator | None,
        assessor: OffPolicyEvaluator | None,
        time: EvaluationBudget,
    ) -> None:
        self._run, self._evaluator, self._assessor, self.time = run, evaluator, assessor, time
        self.has_work = evaluator is not None or assessor is not None
        self._playing: dict[int, Snapshot] = {}
        self._rows: MetricsByUpdate = {}
        self.note = ""

    def submit(self, snapshot: Snapshot, final: bool, tell: Callable[[str, float], None], again: bool = False) -> None:
        """With `again`, only what the run's folder lacks for these weights."""
        record = self._run.record

        def is_done(results: Sequence[Evaluation | Assessment]) -> bool:
            return any((own.updates, own.asked_by) == (snapshot.updates, record.judging) for own in results)

        if self._evaluator is not None and not (again and is_done(self._run.evaluations())):
            self._playing[snapshot.updates] = snapshot
            self._evaluator.submit(snapshot)
        if self._assessor is not None and not (again and is_done(self._run.assessments())):
            self._assess(self._assessor, snapshot, final, tell)

    def _assess(
        self, assessor: OffPolicyEvaluator, snapshot: Snapshot, final: bool, tell: Callable[[str, float], None]
    ) -> None:
        record = self._run.record
        fit_models = final or (record.ranked_by in ("gain", "fqe", "dr") and self.time.allows(fit_models=True))
        if not (fit_models or self.time.allows(fit_models=False)):
            return
        with self.time.watch(fit_models, tell) as watch:
            assessment = assessor.assess(snapshot.restore(), fit_models, watch)
        self._run.add_assessment(assessment.model_copy(update={"asked_by": record.judging}))
        for name, estimate in assessment.estimates.items():
            if final and name == record.ranked_by and isinstance(estimate, Unavailable):
                warn(message := f"The final weights could not be ranked by {name}. {estimate.unavailable}")
                self._run.update(warnings=[*record.warnings, message])
        self._rows.setdefault(snapshot.updates, {}).update(_holdout_metrics(assessment))
        self._rank(snapshot, None, assessment)

    def collect(self, wait: bool) -> MetricsByUpdate:
        for evaluation in [] if self._evaluator is None else self._evaluator.collect(wait):
            self._run.add_evaluation(evaluation.model_copy(update={"asked_by": self._run.record.judging}))
            self._rows.setdefault(evaluation.updates, {}).update(_rollout_metrics(evaluation))
            self._rank(self._playing.pop(evaluation.updates), evaluation, None)
        rows, self._rows = self._rows, {}
        return rows

    def _rank(self, snapshot: Snapshot, evaluation: Evaluation | None, assessment: Assessment | None) -> None:
        measure, best = self._run.record.ranked_by, self._run.record.best
        if measure is None or (score := measured(measure, evaluation, assessment)) is None:
            return
        self.note, sign = f"{measure} {number(score.value)}", -1 if measure == "loss" else 1
        trusted_best = best is not None and not best.doubted
        if not is_doubted(measure, assessment):
            if best is None or best.doubted or sign * score.value >= sign * best.value:
                self._run.save_best(snapshot, score, doubted=False)
            return
        self.note += " (doubted)"
        # Doubted scores rank nothing, so without any others the final weights stand in.
        if not trusted_best and snapshot.updates == self._run.record.job["training"]["updates"]:
            self._run.save_best(snapshot, score, doubted=True)


def _rollout_metrics(evaluation: Evaluation) -> dict[str, float]:
    row = {f"evaluation/{key}": getattr(evaluation, key) for key in ("mean_return", "low", "high", "mean_length")}
    several = len(evaluation.modules) > 1
    for name, value in evaluation.discounted_returns.items():
        row[f"evaluation/{f'{name}/' * several}discounted_return"] = value
    if several:
        row |= {f"{name}/mean_return": own.mean_return for name, own in evaluation.modules.items()}
    return row | {f"callback/{name}": value for name, value in evaluation.metrics.items()}


def _holdout_metrics(assessment: Assessment) -> dict[str, float]:
    several = len(assessment.modules) > 1
    row = {
        f"holdout/{f'{name}/' * several}{key}": value
        for name, fit in assessment.modules.items()
        for key, value in fit.model_dump(exclude={"steps", "at_bound"}).items()
    }
    if assessment.verdict is not None and assessment.verdict.gain is not None:
        row["holdout/gain"] = assessment.verdict.gain.value
    return row | {
        f"holdout/{name}": own.value for name, own in assessment.estimates.items() if isinstance(own, Estimate)
    }
