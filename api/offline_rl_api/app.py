"""Puts the routes, the guards and the errors together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import offline_rl as orl
from offline_rl_api import monitoring
from offline_rl_api.app_state import Service
from offline_rl_api.error_responses import ErrorBody, as_refusal, error_body
from offline_rl_api.jobs.queue import Queue
from offline_rl_api.pages import forms, sign_in, views
from offline_rl_api.pages.rendering import error_page
from offline_rl_api.request_guards import Guards
from offline_rl_api.rest import datasets, jobs, runs, uploading
from offline_rl_api.sessions import Sessions
from offline_rl_api.settings import ServiceSettings

_AN_ERROR = {
    "description": "An error",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorBody"}}},
}


def create_app(settings: ServiceSettings) -> FastAPI:
    service = Service(settings, Queue(settings), None if settings.token is None else Sessions(settings.token))

    @asynccontextmanager
    async def dispatching(_: FastAPI) -> AsyncIterator[None]:
        service.queue.dispatcher.start()
        yield
        await run_in_threadpool(service.queue.dispatcher.close)

    app = FastAPI(
        title="offline-rl",
        version=version("offline-rl"),
        lifespan=dispatching,
        openapi_url="/v1/openapi.json",
        # Both load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": _AN_ERROR, "5XX": _AN_ERROR},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for part in (datasets, uploading, jobs, runs, monitoring, views, forms, sign_in):
        app.include_router(part.router)
    for kind in (HTTPException, RequestValidationError, orl.OfflineRLError, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guards, settings=settings, sessions=service.sessions, refuse=_refuse)
    app.add_middleware(monitoring.Timing)
    _complete(app.openapi(), has_token=settings.token is not None)
    return app


def _refuse(request: Request, error: Exception) -> Response:
    refusal = as_refusal(error)
    body = error_body(refusal)
    if "text/html" in request.headers.get("accept", "") and not request.scope["path"].startswith("/v1/"):
        return error_page(request, refusal.status_code, body.error.message)
    return JSONResponse(body.model_dump(), refusal.status_code, refusal.headers)


def _complete(document: dict[str, Any], has_token: bool) -> None:
    """A training job is taken as plain JSON, to be stored as it was sent. Its schema is still the job file's."""
    for name, model in (("JobFile", orl.Job), ("ErrorBody", ErrorBody)):
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= schema.pop("$defs") | {name: schema}
    content = document["paths"]["/v1/runs"]["post"]["requestBody"]["content"]
    content["application/json"]["schema"] = {"$ref": "#/components/schemas/JobFile"}
    if has_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        document["paths"]["/healthz"]["get"]["security"] = []
