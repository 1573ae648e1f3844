"""Trains a run of `algorithm: auto`: searches among the candidates, takes over the winner, and judges it."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from offline_rl.config.job import Job
from offline_rl.errors import InputError
from offline_rl.evaluation.limits import with_limits
from offline_rl.evaluation.off_policy.gain_verdict import Gains, verdict_from
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.fs.paths import AnyPath, remove_tree
from offline_rl.learning.hardware import Hardware
from offline_rl.policy.saving import Snapshot, load_policy
from offline_rl.progress import ProgressBar
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.resuming import check_resumable
from offline_rl.runs.run import CANDIDATES_FOLDER, Run
from offline_rl.runs.writer import RunWriter
from offline_rl.training.auto.candidate_runs import CandidateRuns
from offline_rl.training.auto.plan import make_plan
from offline_rl.training.auto.scoring import Scorer
from offline_rl.training.auto.search import Search, SearchResult
from offline_rl.training.evaluation_budget import EvaluationBudget
from offline_rl.training.evaluation_scheduler import EvaluationScheduler, choose_measure
from offline_rl.training.run_evaluators import open_off_policy_evaluator, open_rollout_evaluator, save_animation
from offline_rl.training.run_folder import RunFolder, initial_record, record_failure

_PICKING_SEED_OFFSET = 500_000
"""Rollouts that pick the winner start from other seeds than those that judge it."""
_SECONDS_BETWEEN_PROGRESS = 0.2


class _Progress:
    """One bar for all candidates. Its total is a guess, so it stops short of that until the run is done."""

    def __init__(self, bar: ProgressBar, total: int) -> None:
        self._bar, self._total = bar, total
        self._done, self._last_shown = 0, 0.0

    def add(self, updates: int, note: str) -> None:
        self._done += updates
        if time.monotonic() - self._last_shown > _SECONDS_BETWEEN_PROGRESS:
            self._bar.advance(min(self._done, self._total - 1), note, phase=note)
            self._last_shown = time.monotonic()


def train_auto_run(
    job: Job,
    out: AnyPath | str | None,
    resume: bool,
    allow: Collection[str],
    progress: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
    name: str | None = None,
) -> Run:
    with RunFolder(job, out, resume, name).opened() as folder, ExitStack() as picking:
        job, dataset = folder.job, folder.dataset
        hardware = Hardware.find(job.resources)
        picking_seed = job.evaluation.seed + _PICKING_SEED_OFFSET
        picking_job = job.model_copy(update={"evaluation": job.evaluation.model_copy(update={"seed": picking_seed})})
        rollouts, warnings = open_rollout_evaluator(picking_job, dataset, allow, picking)
        plan = make_plan(job, dataset, has_rollouts=rollouts is not None)
        record = initial_record(plan.job.model_dump(mode="json", fallback=repr), hardware, dataset, rollouts, warnings)
        if (existing := folder.existing) is not None:
            check_resumable(existing.record, record, existing.record.updates)
            if existing.record.status == "finished":
                _refuse_another_search(existing.record.job, record.job)
                remove_tree(existing.path / CANDIDATES_FOLDER)
                return Run(existing.path)
        run = folder.create_run(record)

        search = Search(plan, dataset, by_rollouts=rollouts is not None)
        total = search.most_updates()
        started = time.monotonic()
        try:
            with ProgressBar("auto", progress, total, "updates", on_progress=on_progress) as bar:
                searched = _Progress(bar, total)
                runs = CandidateRuns(plan.job, dataset, plan.splits, run.path / CANDIDATES_FOLDER, allow, searched.add)
                show = partial(searched.add, 0)
                scorer = Scorer(plan.job, dataset, plan.splits, runs, rollouts, hardware.local_device, allow, show)
                result = search.run(runs, scorer)
                picking.close()
                folder.check_lock()
                run.take_over(result.run)
                run.update(selection=result.selection)
                final_job = plan.job if rollouts is not None else _without_rollouts(plan.job)
                _judge(final_job, folder, run, result, hardware, allow, time.monotonic() - started, bar)
                bar.advance(total, result.selection.winner)
        except BaseException as error:
            folder.check_lock()
            record_failure(run, error)
            refresh_report(run)
            raise
        run.update(status="finished")
        remove_tree(runs.folder)
        refresh_report(run)
    return Run(run.path)


def _refuse_another_search(finished: Mapping[str, Any], resumed: Mapping[str, Any]) -> None:
    """A finished run has only its winner left, and a new search would replace that and all its results."""
    if (
        finished["training"]["updates"] != resumed["training"]["updates"]
        or finished["evaluation"] != resumed["evaluation"]
    ):
        raise InputError(
            "This run of auto has finished, so its training.updates and evaluation cannot change. "
            "Use `evaluate` to judge it again, or start a new run, with init to begin from its policy."
        )


def _without_rollouts(job: Job) -> Job:
    return job.model_copy(update={"evaluation": job.evaluation.model_copy(update={"episodes": 0})})


def _judge(
    job: Job,
    folder: RunFolder,
    run: RunWriter,
    result: SearchResult,
    hardware: Hardware,
    allow: Collection[str],
    seconds: float,
    bar: ProgressBar,
) -> None:
    """Evaluates the winner as any run's final weights are. `seconds` is how long it took to find."""
    bar.stage("judging")
    policy = load_policy(run.path, allow=allow)
    snapshot = Snapshot.take(policy.modules, policy.mapping, policy.updates)
    rollouts, _ = open_rollout_evaluator(job, folder.dataset, allow, folder.stack)
    holdout = split_holdout(folder.dataset, job.evaluation.holdout)[1]
    estimators = open_off_policy_evaluator(job, holdout, snapshot, run.record, hardware, folder.stack)
    run.update(ranked_by=choose_measure(job.evaluation.rank_by, rollouts, estimators))
    budget = EvaluationBudget(job.evaluation.estimates.max_seconds, policy.updates)
    budget.record_progress(policy.updates, seconds)
    scheduler = EvaluationScheduler(run, rollouts, estimators, budget, partial(_with_cross_fitted_gain, job, result))
    scheduler.submit(snapshot, True, lambda stage, share: bar.stage(f"judging: {stage}", share))
    for updates, metrics in scheduler.collect(wait=True).items():
        run.add_metrics({"update": updates, **metrics})
    save_animation(job, run, snapshot, rollouts)


def _with_cross_fitted_gain(job: Job, result: SearchResult, assessment: Assessment) -> Assessment:
    """The doubly robust gain over all folds takes the place of the holdout's own."""
    episodes = result.selection.verdict_episodes
    if result.cross_fitted_gain is None or episodes is None or assessment.trained_on:
        return assessment
    gains: Gains = {**assessment.gains, "dr": result.cross_fitted_gain}
    verdict = with_limits(verdict_from(gains, "return", episodes, one_step=True), job.limits, assessment.outcomes)
    return assessment.model_copy(update={"gains": gains, "verdict": verdict})
