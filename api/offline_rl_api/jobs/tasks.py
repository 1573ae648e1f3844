"""What each kind of job does. Any of them can be started again after it was cut off."""

from collections.abc import Callable, Sequence
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.jobs.run_folders import run_folder
from offline_rl_api.jobs.store import StoredJob


def perform(job: StoredJob, modules: Sequence[str], on_progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Returns what the command would print with --json."""
    allow = [own.partition(":")[0] for own in modules]
    if job.kind == "import":
        return _import(job.work, modules)
    folder, arguments = run_folder(job.work["folder"]), job.work["arguments"]
    if job.kind == "evaluate":
        evaluation = orl.evaluate(folder, allow=allow, **arguments)
        return {"evaluation": evaluation.model_dump(mode="json"), **orl.Run(folder).verdict_by(evaluation, None)}
    if job.kind == "estimate":
        assessment = orl.estimate(folder, allow=allow, **arguments)
        document = assessment.model_dump(mode="json")
        verdict = orl.Run(folder).verdict_by(None, assessment)
        return {"estimates": document["estimates"], "assessment": document, **verdict}
    if (wanted := orl.Job(**arguments)).sweep is None:
        return orl.train(wanted, out=folder, resume=True, allow=allow, on_progress=on_progress).summary()
    swept = orl.sweep(wanted, out=folder, allow=allow, on_progress=on_progress)
    if swept.failed:
        raise orl.OfflineRLError("\n".join(f"The trial {name} {why}" for name, why in swept.failed.items()))
    return swept.summary()


def _import(work: dict[str, Any], modules: Sequence[str]) -> dict[str, Any]:
    if not uploads.is_upload(work["source"]):
        return orl.import_dataset(**work).summary()
    file = uploads.file_of(work["source"])
    hosting.restrict(roots=[str(file.parent)], modules=modules)
    try:
        return orl.import_dataset(file, **{key: own for key, own in work.items() if key != "source"}).summary()
    except orl.InputError as error:
        raise orl.InputError(str(error).replace(f"{file.parent}/", "")) from None
