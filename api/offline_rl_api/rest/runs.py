"""Training runs and sweeps, whoever started them."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request
from starlette.responses import FileResponse, PlainTextResponse, Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import file_cache
from offline_rl_api.app_state import service_of
from offline_rl_api.jobs.registered_runs import find_run, run_statuses, with_jobs
from offline_rl_api.jobs.store import Status
from offline_rl_api.request_models import REFERENCE, ComparisonRequest, Estimation, Promotion, Rollouts
from offline_rl_api.rest.downloads import REPORT_RESPONSES, ZIP_RESPONSES, ReportFormat, report_response, zip_response
from offline_rl_api.rest.jobs import IdempotencyKey, Offset, accepted, cancel_job, log_response
from offline_rl_api.rest.pagination import PAGE_SIZE, Limit, NumberCursor, Page, Search, offset_page, page_of
from offline_rl_api.rest.response_models import Deleted, JobDetail, RunDetail, RunSummary, run_details, run_summary

router = APIRouter(prefix="/v1", tags=["runs"])
_ONNX_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}

Trial = Annotated[str | None, Query(description="Which of a sweep's trials.")]
ComparedRuns = Annotated[list[str], Query(min_length=1, max_length=50, description="A run's id. Repeat it for each.")]
DatasetFilter = Annotated[
    str | None, Query(pattern=f"^{REFERENCE}$", description="`NAME` for all of its versions, or `NAME@3`.")
]


@router.post("/runs", response_model=JobDetail, status_code=202)
def submit_run(
    job: Annotated[dict[str, Any], Body()], request: Request, response: Response, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Takes a job file as JSON, and a `name`. Its datasets are registered names, and its `init` is a run's id."""
    return accepted(service_of(request).queue.train(job, key), response)


@router.get("/runs", response_model=Page[RunSummary])
def list_runs(
    status: Status | None = None,
    dataset: DatasetFilter = None,
    search: Search = "",
    cursor: NumberCursor = None,
    limit: Limit = PAGE_SIZE,
) -> dict[str, Any]:
    """Newest first. `search` also looks in the id, the dataset and the algorithm."""
    before = None if cursor is None else int(cursor)
    entries = hosting.run_entries(
        statuses=run_statuses(status), dataset=dataset, search=search, before=before, limit=limit + 1
    )
    page = page_of(entries, limit, lambda entry: entry.number)
    return page | {"items": [run_summary(run) for run in with_jobs(page["items"])]}


@router.get("/runs/{id}", response_model=RunDetail)
def get_run(id: str) -> dict[str, Any]:
    return run_details(find_run(id))


@router.delete("/runs/{id}")
def delete_run(id: str, request: Request) -> Deleted:
    """A sweep goes with its trials. While it is training, or a job needs it, 409."""
    return Deleted(deleted=service_of(request).queue.delete_run(id))


@router.get("/runs/{id}/metrics", response_model=Page[dict[str, float | None]])
def list_metrics(id: str, trial: Trial = None, cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """The rows of `metrics.jsonl` so far."""
    folder = find_run(id).folder(trial)
    rows = orl.Run(folder).metrics() if orl.Run.is_at(folder) else []
    return offset_page(lambda start, stop: rows[start:stop], cursor, limit)


@router.get("/runs/{id}/logs", response_class=PlainTextResponse)
def get_run_logs(id: str, offset: Offset = 0) -> Response:
    """Empty for a run that was started elsewhere."""
    return log_response(find_run(id).id, offset)


@router.post("/runs/{id}/cancel", response_model=JobDetail, status_code=202)
def cancel_run(id: str, request: Request) -> dict[str, Any]:
    return cancel_job(find_run(id).own_job().id, request)


@router.post("/runs/{id}/resume", response_model=JobDetail, status_code=202)
def resume_run(id: str, request: Request, response: Response) -> dict[str, Any]:
    """Goes on with a run that failed or was cancelled, from its newest checkpoint."""
    return accepted(service_of(request).queue.resume(id), response)


@router.post("/runs/{id}/evaluate", response_model=JobDetail, status_code=202)
def evaluate_run(
    id: str, request: Request, response: Response, body: Rollouts | None = None, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Tries the policy in an environment, once training has ended."""
    return accepted(service_of(request).queue.use_policy(id, body or Rollouts(), key), response)


@router.post("/runs/{id}/estimate", response_model=JobDetail, status_code=202)
def estimate_run(
    id: str, request: Request, response: Response, body: Estimation | None = None, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Judges the policy by logged episodes, once training has ended."""
    return accepted(service_of(request).queue.use_policy(id, body or Estimation(), key), response)


@router.post("/runs/{id}/compare", response_model=JobDetail, status_code=202)
def compare_with_policy(
    id: str, request: Request, response: Response, body: ComparisonRequest, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Judges the policy against a promoted one, by logged episodes that neither was trained on."""
    return accepted(service_of(request).queue.use_policy(id, body, key), response)


@router.post("/runs/{id}/promote", response_model=JobDetail, status_code=202)
def promote_run(
    id: str, request: Request, response: Response, body: Promotion, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Makes the policy the one that a name means."""
    return accepted(service_of(request).queue.use_policy(id, body, key), response)


@router.get("/runs/{id}/report.{form}", response_class=Response, responses=REPORT_RESPONSES)
def get_run_report(id: str, form: ReportFormat, trial: Trial = None) -> Response:
    """A sweep's report compares its trials."""
    run = find_run(id)
    folder = run.folder(trial, whole_sweep=True)
    run.require(folder / f"report.{form}", "report")
    return report_response(folder, form)


@router.get("/runs/{id}/policy", response_class=Response, responses=ZIP_RESPONSES)
def download_policy(id: str, trial: Trial = None, best: bool = False) -> Response:
    """The policy's folder, which `load_policy` opens once it is unpacked."""
    folder = _policy_folder(id, trial, best)
    return zip_response(folder, hosting.POLICY_FILES, f"{folder.name}-{id}")


@router.get("/runs/{id}/policy.onnx", response_class=Response, responses=_ONNX_RESPONSES)
def download_onnx(
    id: str,
    request: Request,
    trial: Trial = None,
    best: bool = False,
    module: Annotated[str | None, Query(pattern=r"^[\w.-]{1,100}$", description="If the policy has several.")] = None,
) -> Response:
    """The policy with its connectors inside. The first request takes some seconds."""
    model = file_cache.onnx_model(_policy_folder(id, trial, best), module, service_of(request).settings.modules)
    return FileResponse(model, media_type="application/octet-stream", filename=f"policy-{id}.onnx")


def _policy_folder(run_id: str, trial: str | None, best: bool) -> Any:
    run = find_run(run_id)
    folder = run.folder(trial) / ("best" if best else "policy")
    run.require(folder / "policy.json", "best weights" if best else "policy")
    return folder


@router.get("/comparison.{form}", response_class=Response, responses=REPORT_RESPONSES)
def compare_runs(run: ComparedRuns, form: ReportFormat) -> Response:
    """One report on several runs. A sweep stands for its trials."""
    return report_response(file_cache.comparison(compared_folders(run)), form)


def compared_folders(ids: list[str]) -> list[Any]:
    """The folders of these runs, or of a sweep's trials, that have a report."""
    folders = []
    for run in map(find_run, dict.fromkeys(ids)):
        run.require(run.folder(None, whole_sweep=True) / "report.json", "report")
        folders += [run.folder(trial) for trial in run.trials] or [run.folder(None)]
    return [folder for folder in dict.fromkeys(folders) if (folder / "report.json").is_file()]
