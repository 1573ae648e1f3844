"""What each kind of job does. Every kind can be restarted after an interruption."""

from collections.abc import Callable, Sequence
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.jobs.run_folders import run_folder
from offline_rl_api.jobs.store import StoredJob


def run_job(job: StoredJob, modules: Sequence[str], on_progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Runs the job, and returns what the matching command would print with --json."""
    allow = [module.partition(":")[0] for module in modules]
    if job.kind == "import":
        return _import(job.work, modules)
    folder = run_folder(job.work["folder"])
    arguments = job.work["arguments"]
    if job.kind == "evaluate":
        evaluation = orl.evaluate(folder, allow=allow, **arguments)
        run = orl.Run(folder)
        # Rollouts do not measure outcomes, so the limits are judged by the run's own estimates.
        stored = None if arguments.get("best") else run.assessment
        has_limits = stored is not None and any(outcome.limit is not None for outcome in stored.outcomes.values())
        verdict = run.verdict_by(evaluation, stored if has_limits else None)
        return {"evaluation": evaluation.model_dump(mode="json"), **verdict}
    if job.kind == "estimate":
        assessment = orl.estimate(folder, allow=allow, **arguments)
        document = assessment.model_dump(mode="json")
        verdict = orl.Run(folder).verdict_by(None, assessment)
        return {"estimates": document["estimates"], "assessment": document, **verdict}
    training_job = orl.Job(**arguments)
    if training_job.sweep is None:
        return orl.train(training_job, out=folder, resume=True, allow=allow, on_progress=on_progress).summary()
    sweep = orl.sweep(training_job, out=folder, allow=allow, on_progress=on_progress)
    if sweep.failed:
        raise orl.OfflineRLError("\n".join(f"The trial {name} {reason}" for name, reason in sweep.failed.items()))
    return sweep.summary()


def _import(arguments: dict[str, Any], modules: Sequence[str]) -> dict[str, Any]:
    if not uploads.is_upload(arguments["source"]):
        return orl.import_dataset(**arguments).summary()
    file = uploads.file_of(arguments["source"])
    hosting.restrict(roots=[str(file.parent)], modules=modules)
    options = {key: value for key, value in arguments.items() if key != "source"}
    try:
        return orl.import_dataset(file, **options).summary()
    except orl.InputError as error:
        raise orl.InputError(str(error).replace(f"{file.parent}/", "")) from None
