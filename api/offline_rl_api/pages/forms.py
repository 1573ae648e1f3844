"""The HTML forms that submit, cancel and resume jobs."""

from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.responses import Response

import offline_rl as orl
from offline_rl_api import uploads
from offline_rl_api.app_state import service_of
from offline_rl_api.error_responses import as_http_error
from offline_rl_api.jobs import store
from offline_rl_api.pages.rendering import redirect, render_page
from offline_rl_api.request_models import Registration, check_storable_json

router = APIRouter(include_in_schema=False)
_CHUNK_BYTES = 2**20

FormKey = Annotated[str, Form(pattern=r"^[0-9a-f]{32}$")]


def _idempotency_key(*form_values: object) -> str:
    """Hashes the form's values along with its key, since the back button lets one form be sent with new values."""
    return sha256(ascii(form_values).encode()).hexdigest()


def _registration_page(request: Request, values: Mapping[str, str], status: int = 200, error: str = "") -> Response:
    options = {
        name: field for name, field in Registration.model_fields.items() if name not in ("name", "source", "columns")
    }
    uploaded_filename = None
    with suppress(orl.NotFound):
        uploaded_filename = uploads.file_of(values.get("source", "")).name
    settings = service_of(request).settings
    return render_page(
        request,
        "register.html",
        status,
        values=values,
        error=error,
        options=options,
        uploaded_filename=uploaded_filename,
        roots=settings.roots,
        max_upload=settings.max_upload,
    )


@router.get("/register")
def registration_form(request: Request, again: str | None = None) -> Response:
    """`again` is the id of a failed import, whose options and upload prefill the form."""
    earlier: dict[str, Any] = {}
    error = ""
    if again is not None:
        job = store.find(again)
        earlier = job.request
        error = job.outcome.get("error", "")
    values = {name: ",".join(value) if isinstance(value, list) else str(value) for name, value in earlier.items()}
    values["columns"] = "\n".join(
        f"{role}={pattern}" for role, patterns in earlier.get("columns", {}).items() for pattern in patterns
    )
    return _registration_page(request, values, error=error)


@router.post("/register")
async def register(request: Request) -> Response:
    async with request.form(max_files=1, max_fields=50) as form:
        values = {name: value.strip() for name, value in form.items() if isinstance(value, str) and value.strip()}
        file_field = form.get("file")
        file = file_field if isinstance(file_field, UploadFile) and file_field.filename else None
        return await run_in_threadpool(_register, request, values, file)


def _register(request: Request, values: dict[str, str], file: UploadFile | None) -> Response:
    check_storable_json(values)
    service = service_of(request)
    key = _idempotency_key(values, None if file is None else (file.filename, file.size))
    if values.pop("form_key", None) is None:
        raise orl.InputError("This is not the form's own request. Programs use POST /v1/datasets.")
    if (earlier := store.find_by_idempotency_key(key)) is not None:
        return redirect(f"/jobs/{earlier.id}")
    try:
        if file is not None:
            # Stored before validation, so that a mistake in another field does not lose the upload.
            with uploads.Upload(file.filename or "", service.settings.upload_room) as upload:
                while chunk := file.file.read(_CHUNK_BYTES):
                    upload.write(chunk)
                upload.finish()
            values["source"] = upload.source
        if "source" not in values:
            raise orl.InputError("Choose a file, or name a source.")
        options: dict[str, Any] = values | {"columns": _parse_columns(values.get("columns", ""))}
        job = service.queue.register(Registration(**options), key)
        return redirect(f"/jobs/{job.id}")
    except orl.OfflineRLError as error:
        return _registration_page(request, values, as_http_error(error).status_code, str(error))


def _parse_columns(text: str) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for line in filter(str.strip, text.splitlines()):
        role, equals, patterns = line.partition("=")
        if not equals:
            raise orl.InputError(f"Write each line of the columns as ROLE=COLUMNS, unlike {line!r}.")
        columns.setdefault(role.strip(), []).append(patterns.strip())
    return columns


@router.post("/runs")
def train(
    request: Request,
    form_key: FormKey,
    dataset: Annotated[str, Form()],
    algorithm: Annotated[str, Form()],
    updates: Annotated[int, Form()],
    holdout: Annotated[float, Form()] = 0,
) -> Response:
    job: dict[str, Any] = {"dataset": dataset, "algorithm": algorithm, "training": {"updates": updates}}
    if holdout:
        job["evaluation"] = {"holdout": holdout}
    run = service_of(request).queue.train(job, _idempotency_key(form_key, job))
    return redirect(f"/runs/{run.id}")


@router.post("/jobs/{id}/cancel")
def cancel(request: Request, id: str) -> Response:
    job = service_of(request).queue.cancel(id)
    return redirect(f"/{'runs' if job.kind == 'train' else 'jobs'}/{id}")


@router.post("/runs/{id}/resume")
def resume(request: Request, id: str) -> Response:
    run = service_of(request).queue.resume(id)
    return redirect(f"/runs/{run.id}")
