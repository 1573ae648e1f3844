"""Routes for jobs of every kind."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request
from starlette.responses import PlainTextResponse, Response

from offline_rl_api.app_state import service_of
from offline_rl_api.jobs import store
from offline_rl_api.jobs.worker_exchange_files import JobFiles
from offline_rl_api.rest.pagination import PAGE_SIZE, Limit, NumberCursor, Page, page_of
from offline_rl_api.rest.response_models import JobDetail, JobSummary, job_details, job_summary

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_MAX_LOG_BYTES = 2**20

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,200}$",
        description="The same request with the same key gives the job that the first one made.",
    ),
]
Offset = Annotated[int, Query(gt=-(2**53), lt=2**53, description="In bytes. A negative one counts from the end.")]


def accepted(job: store.StoredJob, response: Response) -> dict[str, Any]:
    """The body and the `Location` header of a 202 response."""
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job_details(job)


@router.get("", response_model=Page[JobSummary])
def list_jobs(
    kind: store.Kind | None = None,
    status: store.Status | None = None,
    cursor: NumberCursor = None,
    limit: Limit = PAGE_SIZE,
) -> dict[str, Any]:
    """Newest first."""
    jobs = store.newest(limit + 1, None if cursor is None else int(cursor), kind=kind, status=status)
    return page_of([job_summary(job) for job in jobs], limit, lambda job: job["number"])


@router.get("/{id}", response_model=JobDetail)
def get_job(id: str) -> dict[str, Any]:
    return job_details(store.find(id))


@router.get("/{id}/logs", response_class=PlainTextResponse)
def get_job_logs(id: str, offset: Offset = 0) -> Response:
    """Up to 1 MB of what the job printed. To follow it, give the answer's `Next-Offset` header as `offset`."""
    return log_response(store.find(id).id, offset)


def log_response(job_id: str, offset: int) -> Response:
    content, end = JobFiles(job_id).read_log(offset, _MAX_LOG_BYTES)
    return PlainTextResponse(content, headers={"Next-Offset": str(end)})


@router.post("/{id}/cancel", response_model=JobDetail, status_code=202)
def cancel_job(id: str, request: Request) -> dict[str, Any]:
    """Training saves a checkpoint first."""
    return job_details(service_of(request).queue.cancel(id))
