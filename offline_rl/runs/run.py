"""Reads a training run's folder."""

from operator import attrgetter
from typing import Any

from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.verdict import unclear
from offline_rl.formatting import duration
from offline_rl.fs.jsonl import JsonLinesFile
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.fs.versioned_json import versioned_json
from offline_rl.notebook_display import card, interval_text
from offline_rl.runs.run_record import FORMAT_VERSION, RunRecord
from offline_rl.runs.verdicts import as_fields, mismatch_with_log, verdict_fields
from offline_rl.sources.d4rl.catalogue import scores_fit_rollouts

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
_EVALUATIONS_FILE = "evaluations.jsonl"
_ASSESSMENTS_FILE = "assessments.jsonl"
ANIMATION_FILE = "rollout.gif"
JOB_FILE = "job.yaml"
RUN_FILES = (METRICS_FILE, _EVALUATIONS_FILE, _ASSESSMENTS_FILE, ANIMATION_FILE, JOB_FILE, "report.html", "report.json")
POLICY_FILES = ("weights.safetensors", "policy.json")
CHECKPOINTS_FOLDER = "checkpoints"
CANDIDATES_FOLDER = "candidates"
_SUMMARY_FIELDS = {"status", "updates", "updates_per_second", "data_wait_fraction", "warnings", "best", "selection"}


class Run:
    """A training run's folder."""

    def __init__(self, path: AnyPath | str) -> None:
        self.path = locate(path).resolve()
        if not self.is_at(self.path):
            raise InputError(f"{path} is not a run's folder: it has no {RECORD_FILE}.")
        with versioned_json(self.path / RECORD_FILE, FORMAT_VERSION) as document:
            self.record = RunRecord.model_validate(document)
        self._metrics = JsonLinesFile(self.path / METRICS_FILE)
        self._evaluations = JsonLinesFile(self.path / _EVALUATIONS_FILE)
        self._assessments = JsonLinesFile(self.path / _ASSESSMENTS_FILE)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.record.status}, updates={self.record.updates})"

    def _repr_html_(self) -> str:
        record, summary, evaluation = self.record, self.summary(), self.evaluation
        returns = evaluation and {"value": evaluation.mean_return, "low": evaluation.low, "high": evaluation.high}
        rows = [
            ("Status", f"{record.status}, after {record.updates:,} updates"),
            ("Dataset", record.job["dataset"]),
            ("Algorithm", record.job["algorithm"]["name"]),
            ("Chosen", record.selection.winner if record.selection else None),
            ("Gain over the log", interval_text((summary["verdict"] or {}).get("gain"))),
            ("Mean return", interval_text(returns or None)),
            ("Duration", duration(record.seconds)),
            ("Report", summary["report"]),
        ]
        return card(f"Run {self.name}", summary["verdict_text"] or record.error, rows, record.warnings)

    @property
    def name(self) -> str:
        return self.record.name or self.path.name

    @staticmethod
    def is_at(path: AnyPath | str) -> bool:
        return (locate(path) / RECORD_FILE).is_file()

    def metrics(self) -> list[dict[str, Any]]:
        return self._metrics.read()

    def evaluations(self) -> list[Evaluation]:
        """Every evaluation by rollouts: those from training, then any made since."""
        return [Evaluation.model_validate(line) for line in self._evaluations.read()]

    @property
    def evaluation(self) -> Evaluation | None:
        """The saved policy's newest evaluation under the job's conditions, or else under those of the earliest."""
        results = [result for result in self.evaluations() if result.updates == self.record.updates]
        preferred = [result for result in results if result.asked_by == self.record.evaluation_digest] + results
        return next((result for result in reversed(results) if result.conditions == preferred[0].conditions), None)

    def assessments(self) -> list[Assessment]:
        """Every off-policy assessment: those from training, then any made since."""
        return [Assessment.model_validate(line) for line in self._assessments.read()]

    @property
    def assessment(self) -> Assessment | None:
        """The saved policy's newest assessment on the job's holdout, or else on the first data not trained on."""
        results = [result for result in self.assessments() if result.updates == self.record.updates]
        preferred = sorted(
            results, key=lambda result: (result.asked_by != self.record.evaluation_digest, result.trained_on)
        )
        # A later assessment of the holdout alone knows less than the cross-fitted one.
        if preferred and preferred[0].asked_by and self.record.selection and self.record.selection.verdict_episodes:
            return preferred[0]
        data_key = attrgetter("fingerprint", "held_out", "discount")
        return next((result for result in reversed(results) if data_key(result) == data_key(preferred[0])), None)

    def policy_folder(self, best: bool = False) -> AnyPath:
        if best and self.record.best is None:
            raise InputError(f"{self.path} has no best weights, since no rollouts or estimates ranked its checkpoints.")
        return self.path / ("best" if best else "policy")

    def summary(self) -> dict[str, Any]:
        """What `train --json` prints."""
        evaluation, assessment = self.evaluation, self.assessment
        assessment_json = None if assessment is None else assessment.model_dump(mode="json")
        return {
            "run": str(self.path),
            "name": self.name,
            **self.verdict_by(evaluation, assessment),
            **self.record.model_dump(include=_SUMMARY_FIELDS),
            "evaluation": None if evaluation is None else evaluation.model_dump(mode="json"),
            "normalised_score": None if evaluation is None else self._normalised_score(evaluation),
            "estimates": None if assessment_json is None else assessment_json["estimates"],
            "assessment": assessment_json,
            "report": str(self.path / "report.html"),
        }

    def verdict_by(self, evaluation: Evaluation | None, assessment: Assessment | None) -> dict[str, Any]:
        """`verdict` and `verdict_text`, as in the summary, from these results. Rollouts decide if they can."""
        fields = verdict_fields(self.record, evaluation, assessment)
        selection = self.record.selection
        if selection is None or not selection.fell_back or self.record.dataset["mean_return"] is None:
            return fields
        if fields["verdict"] is None:
            return as_fields(unclear(self.record.terms.measure, selection.reason), self.record.terms)
        if fields["verdict"]["decision"] == "unclear":
            fields["verdict"]["reasons"].insert(0, selection.reason)
        return fields | {"verdict_text": f"{selection.reason} {fields['verdict_text']}"}

    def verdict_after(self, evaluation: Evaluation | None, assessment: Assessment | None, best: bool) -> dict[str, Any]:
        """Like `verdict_by`. Rollouts do not measure outcomes, so they leave limits to the run's own estimates."""
        stored = None if best or assessment is not None else self.assessment
        if stored is not None and any(outcome.limit is not None for outcome in stored.outcomes.values()):
            assessment = stored
        return self.verdict_by(evaluation, assessment)

    def _normalised_score(self, evaluation: Evaluation) -> dict[str, float] | None:
        """The D4RL scale: random play is 0 and the expert 100. Valid only in the log's environment and step limit."""
        other_limit = evaluation.max_steps not in (None, self.record.dataset["lengths"]["max"])
        if other_limit or mismatch_with_log(self.record, evaluation):
            return None
        scores = self.record.dataset["reference_scores"]
        if not scores or scores["expert"] <= scores["random"]:
            return None
        if not scores_fit_rollouts(**scores):
            return None
        returns = {"value": evaluation.mean_return, "low": evaluation.low, "high": evaluation.high}
        score_range = scores["expert"] - scores["random"]
        return {key: 100 * (raw_return - scores["random"]) / score_range for key, raw_return in returns.items()}
