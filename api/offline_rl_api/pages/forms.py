"""The forms that make and stop jobs."""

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
from offline_rl_api.error_responses import as_refusal
from offline_rl_api.jobs import store
from offline_rl_api.pages.rendering import page, see
from offline_rl_api.request_models import Registration, check_plain

router = APIRouter(include_in_schema=False)
_CHUNK_BYTES = 2**20

FormKey = Annotated[str, Form(pattern=r"^[0-9a-f]{32}$")]


def _key(*sent: object) -> str:
    """Of a form's values too, since the back button shows the same form again, which may then be sent with others."""
    return sha256(ascii(sent).encode()).hexdigest()


def _registration_page(request: Request, values: Mapping[str, str], status: int = 200, error: str = "") -> Response:
    options = {
        name: own for name, own in Registration.model_fields.items() if name not in ("name", "source", "columns")
    }
    kept = None
    with suppress(orl.NotFound):
        kept = uploads.file_of(values.get("source", "")).name
    settings = service_of(request).settings
    limits = {"roots": settings.roots, "max_upload": settings.max_upload}
    return page(request, "register.html", status, values=values, error=error, options=options, kept=kept, **limits)


@router.get("/register")
def registration_form(request: Request, again: str | None = None) -> Response:
    """`again` is an import that failed. Its options and its upload are offered again."""
    job = None if again is None else store.find(again)
    earlier, error = ({}, "") if job is None else (job.request, job.outcome.get("error", ""))
    values = {name: ",".join(own) if isinstance(own, list) else str(own) for name, own in earlier.items()}
    values["columns"] = "\n".join(f"{role}={own}" for role, each in earlier.get("columns", {}).items() for own in each)
    return _registration_page(request, values, error=error)


@router.post("/register")
async def register(request: Request) -> Response:
    async with request.form(max_files=1, max_fields=50) as form:
        values = {name: own.strip() for name, own in form.items() if isinstance(own, str) and own.strip()}
        file = own if isinstance(own := form.get("file"), UploadFile) and own.filename else None
        return await run_in_threadpool(_register, request, values, file)


def _register(request: Request, values: dict[str, str], file: UploadFile | None) -> Response:
    check_plain(values)
    service, key = service_of(request), _key(values, file and (file.filename, file.size))
    if values.pop("form_key", None) is None:
        raise orl.InputError("This is not the form's own request. Programs use POST /v1/datasets.")
    if (earlier := store.with_key(key)) is not None:
        return see(f"/jobs/{earlier.id}")
    try:
        if file is not None:
            # First, so that a mistake in another field does not cost the upload.
            with uploads.Upload(file.filename or "", service.settings.upload_room) as incoming:
                while chunk := file.file.read(_CHUNK_BYTES):
                    incoming.write(chunk)
                incoming.finish()
            values["source"] = incoming.source
        if "source" not in values:
            raise orl.InputError("Choose a file, or name a source.")
        options: dict[str, Any] = values | {"columns": _columns(values.get("columns", ""))}
        return see(f"/jobs/{service.queue.register(Registration(**options), key).id}")
    except orl.OfflineRLError as error:
        return _registration_page(request, values, as_refusal(error).status_code, str(error))


def _columns(text: str) -> dict[str, list[str]]:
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
    job |= {"evaluation": {"holdout": holdout}} if holdout else {}
    return see(f"/runs/{service_of(request).queue.train(job, _key(form_key, job)).id}")


@router.post("/jobs/{id}/cancel")
def cancel(request: Request, id: str) -> Response:
    job = service_of(request).queue.cancel(id)
    return see(f"/{'runs' if job.kind == 'train' else 'jobs'}/{id}")


@router.post("/runs/{id}/resume")
def resume(request: Request, id: str) -> Response:
    return see(f"/runs/{service_of(request).queue.resume(id).id}")
