"""A training run's folder, as it is read."""

from operator import attrgetter
from typing import Any

from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.fs.jsonl import JsonLinesFile
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.fs.versioned_json import versioned_json
from offline_rl.runs.run_record import FORMAT_VERSION, RunRecord
from offline_rl.runs.verdicts import judged, unlike_the_log
from offline_rl.sources.d4rl.catalogue import scores_fit_rollouts

RECORD, _METRICS, _EVALUATIONS = "run.json", "metrics.jsonl", "evaluations.jsonl"
_ASSESSMENTS = "assessments.jsonl"
ANIMATION = "rollout.gif"


class Run:
    """A training run's folder."""

    def __init__(self, path: AnyPath | str) -> None:
        self.path = locate(path).resolve()
        if not self.is_at(self.path):
            raise InputError(f"{path} is not a run's folder: it has no {RECORD}.")
        with versioned_json(self.path / RECORD, FORMAT_VERSION) as document:
            self.record = RunRecord.model_validate(document)
        self._metrics, self._evaluations = JsonLinesFile(self.path / _METRICS), JsonLinesFile(self.path / _EVALUATIONS)
        self._assessments = JsonLinesFile(self.path / _ASSESSMENTS)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.record.status}, updates={self.record.updates})"

    @staticmethod
    def is_at(path: AnyPath | str) -> bool:
        return (locate(path) / RECORD).is_file()

    def metrics(self) -> list[dict[str, Any]]:
        return self._metrics.read()

    def evaluations(self) -> list[Evaluation]:
        """Those made during training, then any made since."""
        return [Evaluation.model_validate(line) for line in self._evaluations.read()]

    @property
    def evaluation(self) -> Evaluation | None:
        """The saved policy's newest, under the job's conditions or, if it had none, those of the first."""
        finals = [own for own in self.evaluations() if own.updates == self.record.updates]
        leading = [own for own in finals if own.asked_by == self.record.judging] + finals
        return next((own for own in reversed(finals) if own.conditions == leading[0].conditions), None)

    def assessments(self) -> list[Assessment]:
        """What logged episodes said of the policy: during training, then since."""
        return [Assessment.model_validate(line) for line in self._assessments.read()]

    @property
    def assessment(self) -> Assessment | None:
        """The saved policy's newest, by the job's holdout or else the first episodes that it was not trained on."""
        finals = [own for own in self.assessments() if own.updates == self.record.updates]
        leading = sorted(finals, key=lambda own: (own.asked_by != self.record.judging, own.trained_on))
        evidence = attrgetter("fingerprint", "held_out", "discount")
        return next((own for own in reversed(finals) if evidence(own) == evidence(leading[0])), None)

    def policy_folder(self, best: bool = False) -> AnyPath:
        if best and self.record.best is None:
            raise InputError(f"{self.path} has no best weights, since no rollouts or estimates ranked its checkpoints.")
        return self.path / ("best" if best else "policy")

    def summary(self) -> dict[str, Any]:
        """What `train --json` prints."""
        evaluation, assessed = self.evaluation, self.assessment
        assessment = None if assessed is None else assessed.model_dump(mode="json")
        return {
            "run": str(self.path),
            **self.verdict_by(evaluation, assessed),
            **self.record.model_dump(
                include={"status", "updates", "updates_per_second", "data_wait_fraction", "warnings", "best"}
            ),
            "evaluation": None if evaluation is None else evaluation.model_dump(mode="json"),
            "normalised_score": evaluation and self._normalised(evaluation),
            "estimates": assessment and assessment["estimates"],
            "assessment": assessment,
            "report": str(self.path / "report.html"),
        }

    def verdict_by(self, evaluation: Evaluation | None, assessment: Assessment | None) -> dict[str, Any]:
        """`verdict` and `verdict_text`, as in the summary, from these results. Rollouts decide if they can."""
        return judged(self.record, evaluation, assessment)

    def _normalised(self, evaluation: Evaluation) -> dict[str, float] | None:
        """0 is the reference's random play, and 100 its expert. They hold for the log's environment and step limit."""
        other_limit = evaluation.max_steps not in (None, self.record.dataset["lengths"]["max"])
        if other_limit or unlike_the_log(self.record, evaluation):
            return None
        if not (scores := self.record.dataset["reference_scores"]) or scores["expert"] <= scores["random"]:
            return None
        if not scores_fit_rollouts(**scores):
            return None
        own = {"value": evaluation.mean_return, "low": evaluation.low, "high": evaluation.high}
        return {key: 100 * (own[key] - scores["random"]) / (scores["expert"] - scores["random"]) for key in own}


def open_run(run: "Run | AnyPath | str") -> Run:
    return run if isinstance(run, Run) else Run(run)
