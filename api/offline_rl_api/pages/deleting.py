"""The pages that ask before a run or a dataset is deleted, and name what depends on it."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.app_state import service_of
from offline_rl_api.jobs.registered_runs import find_run
from offline_rl_api.pages.form_input import FormValues
from offline_rl_api.pages.rendering import redirect, render_page
from offline_rl_api.rest.datasets import Name, Reference

router = APIRouter()

Keep = Annotated[int, Query(ge=1, lt=2**31)]


@router.get("/runs/{id}/delete")
def confirm_run(request: Request, id: str) -> Response:
    run = find_run(id)
    dependents = hosting.dependents_of_run(run.entry)
    return render_page(request, "delete_run.html", run=run.entry, trials=run.trials, dependents=dependents)


@router.post("/runs/{id}/delete")
def delete_run(request: Request, id: str) -> Response:
    service_of(request).queue.delete_run(id)
    return redirect("/runs")


@router.get("/datasets/{name}/delete")
def confirm_dataset(request: Request, name: Reference) -> Response:
    """`NAME` stands for all of its versions."""
    dataset = orl.open_dataset(name)
    hosting.register_stored_runs()
    versions = [f"{row['name']}@{row['version']}" for row in orl.list_datasets(name=dataset.name)]
    doomed = [dataset.reference] if "@" in name else versions
    dependents = {reference: hosting.dependents_of_version(reference) for reference in doomed}
    return render_page(
        request, "delete_dataset.html", name=name, dataset=dataset, versions=versions, dependents=dependents
    )


@router.post("/datasets/{name}/delete")
@router.post("/datasets/{name}/prune")
def delete_versions(request: Request, name: Reference, values: FormValues) -> Response:
    """Deletes the versions that the page named, and none that has been added since."""
    name = name.partition("@")[0]
    for reference in values.get("versions", "").split():
        if not re.fullmatch(rf"{re.escape(name)}@[0-9]{{1,9}}", reference):
            raise orl.InputError(f"{reference!r} is no version of {name}.")
        service_of(request).queue.delete_dataset(reference, all_versions=False)
    return redirect(f"/datasets/{name}" if request.url.path.endswith("/prune") else "/datasets")


@router.get("/datasets/{name}/prune")
def confirm_pruning(request: Request, name: Name, keep: Keep = 1) -> Response:
    doomed, spared = service_of(request).queue.prune_dataset(name, keep, force=False, dry_run=True)
    return render_page(request, "prune.html", name=name, keep=keep, doomed=doomed, spared=spared)
