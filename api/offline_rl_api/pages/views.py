"""The read-only pages."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.jobs import store
from offline_rl_api.jobs.run_folders import folder_of
from offline_rl_api.jobs.worker_exchange_files import JobFiles
from offline_rl_api.pages.rendering import redirect, render_page
from offline_rl_api.rest import datasets, jobs, runs
from offline_rl_api.rest.pagination import NameCursor, NumberCursor
from offline_rl_api.rest.response_models import job_details

router = APIRouter(include_in_schema=False)
_LOG_TAIL_BYTES = 8000
_VERSIONS_AROUND = 5


@router.get("/")
def front() -> Response:
    return redirect("/datasets")


@router.get("/datasets")
def datasets_page(request: Request, search: datasets.Search = "", cursor: NameCursor = None) -> Response:
    return render_page(request, "datasets.html", search=search, page=datasets.list_datasets(search, cursor))


@router.get("/datasets/{name}")
def dataset_page(request: Request, name: datasets.Reference) -> Response:
    dataset = datasets.get_dataset(name)
    after = (dataset["name"], dataset["version"] - _VERSIONS_AROUND - 1)
    versions = orl.list_datasets(name=dataset["name"], after=after, limit=2 * _VERSIONS_AROUND + 1)
    return render_page(
        request, "dataset.html", dataset=dataset, versions=versions, algorithms=hosting.algorithm_names()
    )


@router.get("/runs")
def runs_page(request: Request, cursor: NumberCursor = None) -> Response:
    return render_page(request, "runs.html", page=runs.list_runs(cursor=cursor))


@router.get("/jobs")
def jobs_page(request: Request, cursor: NumberCursor = None) -> Response:
    return render_page(request, "jobs.html", page=jobs.list_jobs(cursor=cursor))


@router.get("/runs/{id}")
@router.get("/jobs/{id}")
def job_page(request: Request, id: str) -> Response:
    job = store.find(id)
    trials: list[str] = []
    artifacts: list[str] = []
    if job.kind == "train" and not job.is_active:
        folder = folder_of(id, None, whole_sweep=True)
        trials = [trial for trial in job.work["trials"] if (folder / trial / "policy").exists()]
        artifacts = [name for name in ("report.json", "policy", "best") if (folder / name).exists()]
    return render_page(
        request,
        "job.html",
        job=job_details(job),
        log=JobFiles(id).read_log(-_LOG_TAIL_BYTES, _LOG_TAIL_BYTES)[0].decode(errors="replace"),
        trials=trials,
        artifacts=artifacts,
    )


@router.get("/comparison")
def comparison_page(request: Request, run: Annotated[list[str] | None, Query(max_length=50)] = None) -> Response:
    if not run:
        raise orl.InputError("Tick the runs to compare, in the list of runs.")
    # Raises here, and not inside the page's frame, if a run is unknown or has no report.
    runs.compared_folders(run)
    return render_page(request, "comparison.html", runs=run)
