"""The pages that upload a file, preview its import, and start that."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.responses import Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.app_state import service_of
from offline_rl_api.jobs import store
from offline_rl_api.pages import import_form
from offline_rl_api.pages.form_input import FormProblem, FormValues, filled_in, idempotency_key
from offline_rl_api.pages.form_wording import cure_html
from offline_rl_api.pages.rendering import redirect, render_page
from offline_rl_api.rest.datasets import Reference
from offline_rl_api.rest.response_models import job_details

router = APIRouter()
_CHUNK_BYTES = 2**20


def _form_page(
    request: Request,
    values: Mapping[str, str],
    problem: FormProblem | None = None,
    job: store.StoredJob | None = None,
    note: str = "",
) -> Response:
    """`job` is the preview or the import that the values come from."""
    filename = None
    with suppress(orl.NotFound):
        filename = uploads.file_of(values.get("source", "")).name
    inspection = _inspection_of(job)
    cures = [] if problem is None else [cure for cure in problem.cures if cure.is_complete]
    return render_page(
        request,
        "register.html",
        200 if problem is None else problem.status,
        values=values,
        problem=problem,
        marked=set() if problem is None else problem.fields,
        cures={str(cure): cure_html(cure) for cure in cures},
        note=note,
        job=None if job is None else job_details(job),
        inspection=inspection,
        shown_roles={} if inspection is None else import_form.shown_roles(inspection),
        roles=hosting.ROLES,
        options=import_form.option_fields(),
        filename=filename,
        settings=service_of(request).settings,
    )


def _inspection_of(job: store.StoredJob | None) -> dict[str, Any] | None:
    return job.outcome.get("result") if job is not None and job.kind == "preview" else None


@router.get("/register")
def empty_form(request: Request) -> Response:
    return _form_page(request, {})


@router.get("/register/{id}")
def form_of_job(request: Request, id: str) -> Response:
    job = store.find(id)
    if job.kind not in ("preview", "import"):
        raise orl.NotFound(f"The job {id} is no import.")
    error = (_inspection_of(job) or job.outcome).get("error")
    return _form_page(request, import_form.form_values(job.request), FormProblem(error) if error else None, job)


@router.post("/register")
async def submit(request: Request) -> Response:
    async with request.form(max_files=1, max_fields=import_form.MAX_LISTED_COLUMNS + 100) as form:
        file_field = form.get("file")
        file = file_field if isinstance(file_field, UploadFile) and file_field.filename else None
        return await run_in_threadpool(_submit, request, filled_in(dict(form)), file)


def _submit(request: Request, values: dict[str, str], file: UploadFile | None) -> Response:
    service = service_of(request)
    key = idempotency_key(values, None if file is None else (file.filename, file.size))
    if (earlier := store.find_by_idempotency_key(key)) is not None:
        return _go_to(earlier)
    previewed = store.find(values["previewed"]) if "previewed" in values else None
    # Another file has not been previewed, and may have other columns.
    is_preview = values.get("step") != "import" or file is not None
    try:
        if file is not None:
            # Stored before validation, so that a mistake in another field does not lose the upload.
            values["source"] = _store(file, service.settings.upload_room)
            values.setdefault("name", _name_from(file.filename or ""))
        values = import_form.with_changes(values, _inspection_of(previewed))
        if "source" not in values:
            raise orl.InputError("file: choose one, or name a source.")
        return _go_to(service.queue.register(import_form.registration_of(values), key, is_preview))
    except orl.OfflineRLError as error:
        return _form_page(request, values, FormProblem.of(error), previewed)


def _go_to(job: store.StoredJob) -> Response:
    return redirect(f"/register/{job.id}" if job.kind == "preview" else f"/jobs/{job.id}")


def _store(file: UploadFile, room: int) -> str:
    with uploads.Upload(file.filename or "", room) as upload:
        while chunk := file.file.read(_CHUNK_BYTES):
            upload.write(chunk)
        upload.finish()
    return upload.source


def _name_from(filename: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9_]*", filename.partition(".")[0]))[:100] or "log"


@router.post("/datasets/{name}/import-again")
def import_again(request: Request, name: Reference, form: FormValues) -> Response:
    key = idempotency_key(form, name)
    dataset = orl.open_dataset(name)
    origin = dataset.summary()["origin"]
    options = {"name": dataset.name, **origin.get("options", {})}
    if origin.get("parents"):
        note = "This version was made from earlier ones, so choose a file or a zip that holds all of its data."
    else:
        note = "This server does not have this version's source, so choose the file again."
        # Refused if the source is gone, or lies where the server may not read.
        with suppress(orl.NotAllowed, orl.NotFound):
            source = uploads.source_of(origin.get("source", "")) or origin.get("source") or "none"
            registration = import_form.registration_of(import_form.form_values(options | {"source": source}))
            return _go_to(service_of(request).queue.register(registration, key, preview=True))
    return _form_page(request, import_form.form_values(options), note=note)
