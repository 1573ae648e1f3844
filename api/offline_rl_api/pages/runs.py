"""The list of runs, a run's page, and the comparison of several."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from markupsafe import Markup
from starlette.responses import Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.jobs import store
from offline_rl_api.jobs.registered_runs import RegisteredRun, find_run, run_statuses, with_jobs
from offline_rl_api.pages.form_input import FormProblem
from offline_rl_api.pages.form_wording import cure_html, message_html
from offline_rl_api.pages.jobs import log_tail
from offline_rl_api.pages.rendering import render_page
from offline_rl_api.rest.pagination import PAGE_SIZE, NumberCursor, Search, offset_page
from offline_rl_api.rest.response_models import job_details, run_details, run_summary
from offline_rl_api.rest.runs import compared_folders

router = APIRouter()
_SHOWN_JOBS = 10
_SUGGESTED_DATASETS = 200


@router.get("/runs")
def runs_page(
    request: Request,
    search: Search = "",
    dataset: Annotated[str, Query(max_length=120, pattern=r"^[^\x00]*$")] = "",
    status: store.Status | Literal[""] = "",
    sort: hosting.RunOrder = "created",
    ascending: bool = False,
    cursor: NumberCursor = None,
) -> Response:
    def fetch(start: int, stop: int) -> list[hosting.RunEntry]:
        return hosting.run_entries(
            search=search,
            dataset=dataset or None,
            statuses=run_statuses(status or None),
            order=sort,
            descending=not ascending,
            offset=start,
            limit=stop - start,
        )

    page = offset_page(fetch, cursor, PAGE_SIZE)
    names = hosting.datasets_of_runs(newest=_SUGGESTED_DATASETS)
    return render_page(
        request,
        "runs.html",
        runs=[run_summary(run) for run in with_jobs(page["items"])],
        next_cursor=page["next"],
        filters={"search": search, "dataset": dataset, "status": status},
        sorting={"sort": sort, "ascending": ascending},
        dataset_names=sorted(names | ({dataset} if dataset else set())),
    )


@router.get("/runs/{id}")
def run_page(request: Request, id: str, again: str | None = None) -> Response:
    """`again` is the id of a job on this run that failed, and whose form is filled in once more."""
    if again is None:
        return render_run(request, find_run(id))
    job = store.find(again)
    problem = FormProblem(job.outcome["error"]) if "error" in job.outcome else None
    return render_run(request, find_run(id), job.kind, job.request, problem)


def render_run(
    request: Request,
    run: RegisteredRun,
    action: str | None = None,
    values: Mapping[str, Any] | None = None,
    problem: FormProblem | None = None,
) -> Response:
    """`values` and `problem` are those of the form for that `action`."""
    entry = run.entry
    trials = with_jobs(hosting.run_entries(sweep=run.id, descending=False)) if entry.is_sweep else []
    stored = orl.Run(entry.path) if entry.is_readable else None
    has_policy = stored is not None and not run.is_active and (entry.path / "policy" / "policy.json").is_file()
    curves_of, rows = hosting.live_metrics(entry.path) if stored is not None and run.is_active else (None, [])
    reported = [trial.entry for trial in trials if trial.status == "succeeded"] if stored is None else [entry]
    jobs = [job for job in store.newest(_SHOWN_JOBS, run=run.id) if job.id != run.id]
    return render_page(
        request,
        "run.html",
        200 if problem is None else problem.status,
        run=run_details(run),
        has_job=run.job is not None,
        can_resume=run.job is not None and run.job.status in ("failed", "cancelled"),
        sweep=None if entry.sweep is None else hosting.run_with_id(entry.sweep),
        trials=[run_summary(trial) for trial in trials],
        stored=stored,
        has_policy=has_policy,
        has_report=not run.is_active and (entry.path / "report.html").is_file(),
        report=_report(reported) if reported and not run.is_active else None,
        curves=hosting.fragments.curves_fragment(rows) if len(rows) > 1 else None,
        curves_of=curves_of,
        dependents=hosting.dependents_of_run(entry),
        jobs=[job_details(job) for job in jobs],
        policies=orl.list_policies() if has_policy else [],
        dataset_names=_dataset_names() if has_policy else [],
        log=log_tail(run.id),
        action=action,
        values=values or {},
        problem=problem,
    )


def _dataset_names() -> list[str]:
    return [version["name"] for version in orl.list_datasets(newest=True, limit=_SUGGESTED_DATASETS)]


def _report(entries: Sequence[hosting.RunEntry]) -> Markup:
    by_path = {str(entry.path.resolve()): entry for entry in entries}
    try:
        return hosting.fragments.runs_fragment(
            [orl.Run(entry.path) for entry in entries],
            link=lambda run: f"/runs/{by_path[str(run.path)].id}",
            name=lambda run: by_path[str(run.path)].name,
            word=cure_html,
        )
    except orl.InputError as error:
        # A damaged run still needs its page, to be deleted from.
        return Markup('<div class="problem">{}</div>').format(message_html(str(error)))


@router.get("/comparison")
def comparison_page(request: Request, run: Annotated[list[str] | None, Query(max_length=50)] = None) -> Response:
    if not run:
        raise orl.InputError("Tick the runs to compare, in the list of runs.")
    entries = [entry for folder in compared_folders(run) if (entry := hosting.run_at(folder)) is not None]
    if not entries:
        raise orl.InputError("None of these runs has results to compare.")
    return render_page(request, "comparison.html", ids=run, report=_report(entries))
