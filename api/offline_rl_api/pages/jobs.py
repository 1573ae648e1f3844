"""The list of jobs, and the page of one that is not a run."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from offline_rl import hosting
from offline_rl_api.app_state import service_of
from offline_rl_api.jobs import store
from offline_rl_api.jobs.worker_exchange_files import JobFiles
from offline_rl_api.pages.rendering import redirect, render_page
from offline_rl_api.rest import jobs
from offline_rl_api.rest.pagination import NumberCursor
from offline_rl_api.rest.response_models import job_details

router = APIRouter()
_LOG_TAIL_BYTES = 8000


def log_tail(job_id: str) -> str:
    """Its last whole lines."""
    content, end = JobFiles(job_id).read_log(-_LOG_TAIL_BYTES, _LOG_TAIL_BYTES)
    return (content if end == len(content) else content.partition(b"\n")[2]).decode(errors="replace")


@router.get("/jobs")
def jobs_page(request: Request, cursor: NumberCursor = None) -> Response:
    return render_page(request, "jobs.html", page=jobs.list_jobs(cursor=cursor))


@router.get("/jobs/{id}")
def job_page(request: Request, id: str) -> Response:
    job = store.find(id)
    run = None if job.run is None else hosting.run_with_id(job.run)
    if job.kind == "train" and run is not None:
        return redirect(f"/runs/{id}")
    if job.kind == "preview":
        return redirect(f"/register/{id}")
    return render_page(request, "job.html", job=job_details(job), run=run, log=log_tail(id))


@router.post("/jobs/{id}/cancel")
def cancel(request: Request, id: str) -> Response:
    job = service_of(request).queue.cancel(id)
    return redirect(f"/jobs/{id}" if job.run is None else f"/runs/{job.run}")
