"""The pages that only show."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.jobs import store
from offline_rl_api.jobs.job_files import JobFiles
from offline_rl_api.jobs.run_folders import folder_of
from offline_rl_api.pages.rendering import page, see
from offline_rl_api.rest import datasets, jobs, runs
from offline_rl_api.rest.pagination import NameCursor, NumberCursor
from offline_rl_api.rest.response_models import described

router = APIRouter(include_in_schema=False)
_LOG_BYTES, _VERSIONS_AROUND = 8000, 5


@router.get("/")
def front() -> Response:
    return see("/datasets")


@router.get("/datasets")
def datasets_page(request: Request, search: datasets.Search = "", cursor: NameCursor = None) -> Response:
    return page(request, "datasets.html", search=search, found=datasets.list_datasets(search, cursor))


@router.get("/datasets/{name}")
def dataset_page(request: Request, name: datasets.Reference) -> Response:
    dataset = datasets.get_dataset(name)
    after = (dataset["name"], dataset["version"] - _VERSIONS_AROUND - 1)
    versions = orl.list_datasets(name=dataset["name"], after=after, limit=2 * _VERSIONS_AROUND + 1)
    return page(request, "dataset.html", dataset=dataset, versions=versions, algorithms=hosting.algorithm_names())


@router.get("/runs")
def runs_page(request: Request, cursor: NumberCursor = None) -> Response:
    return page(request, "runs.html", found=runs.list_runs(cursor=cursor))


@router.get("/jobs")
def jobs_page(request: Request, cursor: NumberCursor = None) -> Response:
    return page(request, "jobs.html", found=jobs.list_jobs(cursor=cursor))


@router.get("/runs/{id}")
@router.get("/jobs/{id}")
def job_page(request: Request, id: str) -> Response:
    job = store.find(id)
    folder = folder_of(id, None, whole_sweep=True) if job.kind == "train" and not job.is_active else None
    return page(
        request,
        "job.html",
        job=described(job),
        log=JobFiles(id).read_log(-_LOG_BYTES, _LOG_BYTES)[0].decode(errors="replace"),
        trials=[own for own in job.work["trials"] if (folder / own / "policy").exists()] if folder else [],
        holds=[own for own in ("report.json", "policy", "best") if folder is not None and (folder / own).exists()],
    )


@router.get("/comparison")
def comparison_page(request: Request, run: Annotated[list[str] | None, Query(max_length=50)] = None) -> Response:
    if not run:
        raise orl.InputError("Tick the runs to compare, in the list of runs.")
    runs.compared_folders(run)
    return page(request, "comparison.html", runs=run)
