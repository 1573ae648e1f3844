"""Training runs and sweeps."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request
from starlette.responses import PlainTextResponse, Response

import offline_rl as orl
from offline_rl_api import report_cache
from offline_rl_api.app_state import service_of
from offline_rl_api.exceptions import Conflict
from offline_rl_api.jobs.run_folders import find_run, folder_of, location_of, run_folder
from offline_rl_api.jobs.store import Status
from offline_rl_api.request_models import Estimation, Rollouts
from offline_rl_api.rest.downloads import REPORT_RESPONSES, ZIP_RESPONSES, ReportFormat, report_response, zip_response
from offline_rl_api.rest.jobs import IdempotencyKey, Offset, accepted, cancel_job, get_job_logs, list_jobs
from offline_rl_api.rest.pagination import PAGE_SIZE, Limit, NumberCursor, Page, offset_page
from offline_rl_api.rest.response_models import JobDetail, JobSummary, job_details

router = APIRouter(prefix="/v1", tags=["runs"])

Trial = Annotated[str | None, Query(description="Which of a sweep's trials.")]
ComparedRuns = Annotated[list[str], Query(min_length=1, max_length=50, description="A run's id. Repeat it for each.")]


@router.post("/runs", response_model=JobDetail, status_code=202)
def submit_run(
    job: Annotated[dict[str, Any], Body()], request: Request, response: Response, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Takes a job file as JSON. Its datasets are registered names, and its `init` is a run's id."""
    return accepted(service_of(request).queue.train(job, key), response)


@router.get("/runs", response_model=Page[JobSummary])
def list_runs(status: Status | None = None, cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """Newest first."""
    return list_jobs("train", status, cursor, limit)


@router.get("/runs/{id}", response_model=JobDetail)
def get_run(id: str) -> dict[str, Any]:
    return job_details(find_run(id))


@router.get("/runs/{id}/metrics", response_model=Page[dict[str, float | None]])
def list_metrics(id: str, trial: Trial = None, cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """The rows of `metrics.jsonl` so far."""
    folder = folder_of(id, trial)
    rows = orl.Run(folder).metrics() if orl.Run.is_at(folder) else []
    return offset_page(lambda start, stop: rows[start:stop], cursor, limit)


@router.get("/runs/{id}/logs", response_class=PlainTextResponse)
def get_run_logs(id: str, offset: Offset = 0) -> Response:
    return get_job_logs(find_run(id).id, offset)


@router.post("/runs/{id}/cancel", response_model=JobDetail, status_code=202)
def cancel_run(id: str, request: Request) -> dict[str, Any]:
    return cancel_job(find_run(id).id, request)


@router.post("/runs/{id}/resume", response_model=JobDetail, status_code=202)
def resume_run(id: str, request: Request, response: Response) -> dict[str, Any]:
    """Goes on with a run that failed or was cancelled, from its newest checkpoint."""
    return accepted(service_of(request).queue.resume(id), response)


@router.post("/runs/{id}/evaluate", response_model=JobDetail, status_code=202)
def evaluate_run(
    id: str, request: Request, response: Response, body: Rollouts | None = None, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Tries the policy in an environment, once training has ended."""
    return accepted(service_of(request).queue.evaluate(id, body or Rollouts(), key), response)


@router.post("/runs/{id}/estimate", response_model=JobDetail, status_code=202)
def estimate_run(
    id: str, request: Request, response: Response, body: Estimation | None = None, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Judges the policy by logged episodes, once training has ended."""
    return accepted(service_of(request).queue.evaluate(id, body or Estimation(), key), response)


@router.get("/runs/{id}/report.{form}", response_class=Response, responses=REPORT_RESPONSES)
def get_run_report(id: str, form: ReportFormat, trial: Trial = None) -> Response:
    """A sweep's report compares its trials."""
    folder = folder_of(id, trial, whole_sweep=True)
    _require_file(id, folder / "report.json", "report")
    return report_response(folder, form)


@router.get("/runs/{id}/policy", response_class=Response, responses=ZIP_RESPONSES)
def download_policy(id: str, trial: Trial = None, best: bool = False) -> Response:
    """The policy's folder, which `load_policy` opens once it is unpacked."""
    folder = folder_of(id, trial) / ("best" if best else "policy")
    _require_file(id, folder / "policy.json", "best weights" if best else "policy")
    return zip_response(folder, ["weights.safetensors", "policy.json"], f"{folder.name}-{id}")


@router.get("/comparison.{form}", response_class=Response, responses=REPORT_RESPONSES)
def compare_runs(run: ComparedRuns, form: ReportFormat) -> Response:
    """One report on several runs. A sweep stands for its trials."""
    return report_response(report_cache.comparison(compared_folders(run)), form)


def compared_folders(ids: list[str]) -> list[Any]:
    """The folders of these runs, or of a sweep's trials, that have a report."""
    folders = []
    for job in map(find_run, dict.fromkeys(ids)):
        candidates = [run_folder(location_of(job, trial)) for trial in job.work["trials"] or [None]]
        folders += [folder for folder in candidates if (folder / "report.json").is_file()]
        _require_file(job.id, run_folder(location_of(job, None, whole_sweep=True)) / "report.json", "report")
    return folders


def _require_file(run_id: str, file: Any, description: str) -> None:
    if not file.is_file():
        raise Conflict(f"The run {run_id} has no {description}. Its status is {find_run(run_id).status}.")
