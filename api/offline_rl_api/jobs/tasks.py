"""What each kind of job does. Every kind can be restarted after an interruption."""

from collections.abc import Sequence
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.jobs.store import StoredJob
from offline_rl_api.row_previews import as_cells


def run_job(job: StoredJob, modules: Sequence[str]) -> dict[str, Any]:
    """Runs the job, and returns what the matching command would print as JSON."""
    if job.kind in ("import", "preview"):
        return _read_source(job, modules)
    allow = [module.partition(":")[0] for module in modules]
    folder = hosting.folder_at(job.work["folder"])
    arguments = job.work["arguments"]
    if job.kind == "evaluate":
        evaluation = orl.evaluate(folder, allow=allow, **arguments)
        verdict = orl.Run(folder).verdict_after(evaluation, None, arguments.get("best", False))
        return {"evaluation": evaluation.model_dump(mode="json"), **verdict}
    if job.kind == "estimate":
        assessment = orl.estimate(folder, allow=allow, **arguments)
        document = assessment.model_dump(mode="json")
        verdict = orl.Run(folder).verdict_by(None, assessment)
        return {"estimates": document["estimates"], "assessment": document, **verdict}
    if job.kind == "compare":
        old = orl.find_policy(arguments["against"]).path
        return orl.compare(folder, old, arguments["dataset"], allow=allow).model_dump(mode="json")
    if job.kind == "promote":
        return orl.promote(folder, **arguments).summary()
    training_job, name = orl.Job(**arguments), job.work.get("run_name")
    if training_job.sweep is None:
        return orl.train(training_job, name=name, out=folder, resume=True, allow=allow).summary()
    sweep = orl.sweep(training_job, name=name, out=folder, allow=allow)
    if sweep.failed:
        raise orl.OfflineRLError("\n".join(f"The trial {trial} {reason}" for trial, reason in sweep.failed.items()))
    return sweep.summary()


def _read_source(job: StoredJob, modules: Sequence[str]) -> dict[str, Any]:
    options = dict(job.work)
    source = options.pop("source")
    if uploads.is_upload(source):
        source = uploads.file_of(source)
        hosting.restrict(roots=[str(source.parent)], modules=modules)
    if job.kind == "import":
        return orl.import_dataset(source, **options).summary()
    inspection = orl.inspect_source(source, **options)
    if (preview := inspection["preview"]) is not None:
        preview["rows"] = as_cells(preview["rows"])
    return inspection
