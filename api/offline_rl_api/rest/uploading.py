"""Routes that upload files to import, list them and delete them."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from offline_rl_api import uploads
from offline_rl_api.app_state import service_of
from offline_rl_api.rest.pagination import PAGE_SIZE, Limit, NumberCursor, Page, offset_page
from offline_rl_api.rest.response_models import Deleted, Uploaded

router = APIRouter(prefix="/v1/uploads", tags=["datasets"])
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.post("", status_code=201, openapi_extra={"requestBody": {"required": True, "content": _BINARY}})
async def upload(request: Request, filename: str = "upload") -> Uploaded:
    """The body is the file itself. Several files go in a zip."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "Send the file itself as the body, and not as a form.")
    with uploads.Upload(filename, service_of(request).settings.upload_room) as incoming:
        try:
            async for chunk in request.stream():
                await run_in_threadpool(incoming.write, chunk)
        except ClientDisconnect:
            raise HTTPException(400, "The upload was cut off.") from None
        await run_in_threadpool(incoming.finish)
    return Uploaded(source=incoming.source, filename=filename, bytes=incoming.bytes)


@router.get("", response_model=Page[Uploaded])
def list_uploads(cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """The uploads that have not been imported."""
    return offset_page(lambda start, stop: uploads.list_finished()[start:stop], cursor, limit)


@router.delete("/{id}")
def delete_upload(id: str, request: Request) -> Deleted:
    """`id` is what follows `upload://`."""
    service_of(request).queue.delete_upload(uploads.SCHEME + id)
    return Deleted(deleted=[uploads.SCHEME + id])
