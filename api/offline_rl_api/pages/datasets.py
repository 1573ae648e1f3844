"""The list of datasets, and a dataset's page."""

import json

from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse, Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import file_cache
from offline_rl_api.jobs.registered_runs import with_jobs
from offline_rl_api.pages.form_wording import cure_html, value_text
from offline_rl_api.pages.rendering import redirect, render_page
from offline_rl_api.pages.training import training_form
from offline_rl_api.rest import datasets
from offline_rl_api.rest.pagination import NameCursor, Search
from offline_rl_api.rest.response_models import run_summary
from offline_rl_api.row_previews import as_cells

router = APIRouter()
_VERSIONS_AROUND = 5
_SHOWN_ROWS = 5
_SHOWN_RUNS = 10


@router.get("/")
def front() -> Response:
    return redirect("/datasets")


@router.get("/datasets")
def datasets_page(request: Request, search: Search = "", cursor: NameCursor = None) -> Response:
    return render_page(request, "datasets.html", search=search, page=datasets.list_datasets(search, cursor))


@router.get("/datasets/{name}")
def dataset_page(request: Request, name: datasets.Reference) -> Response:
    dataset = datasets.open_with_cached_index(name)
    summary = dataset.summary()
    origin = summary["origin"]
    after = (summary["name"], summary["version"] - _VERSIONS_AROUND - 1)
    roles = origin.get("roles") or origin.get("resolved", {}).get("columns", {})
    options = {option: value for option, value in origin.get("options", {}).items() if option != "columns"}
    runs = with_jobs(hosting.run_entries(dataset=summary["name"], limit=_SHOWN_RUNS + 1))
    return render_page(
        request,
        "dataset.html",
        dataset=summary,
        versions=orl.list_datasets(name=summary["name"], after=after, limit=2 * _VERSIONS_AROUND + 1),
        mapping={role: columns for role, columns in roles.items() if columns},
        options={option: value_text(value) for option, value in options.items()},
        rows=as_cells(dataset.rows(0, 0, _SHOWN_ROWS)),
        runs=[run_summary(run) for run in runs[:_SHOWN_RUNS]],
        has_more_runs=len(runs) > _SHOWN_RUNS,
        form=training_form(dataset),
    )


@router.get("/datasets/{name}/report")
def dataset_report(name: datasets.Reference) -> Response:
    """The page asks for it afterwards, since it first has to read all the data."""
    content = json.loads((file_cache.dataset_report(orl.open_dataset(name)) / "report.json").read_bytes())
    return HTMLResponse(hosting.fragments.dataset_fragment(content, word=cure_html))
