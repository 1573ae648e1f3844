"""Builds the FastAPI application from its routers, middleware and error handlers."""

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
from offline_rl_api.authentication import Sessions
from offline_rl_api.error_responses import ErrorBody, as_http_error, error_body
from offline_rl_api.jobs.queue import JobQueue
from offline_rl_api.pages.rendering import error_page
from offline_rl_api.pages.routes import add_pages
from offline_rl_api.policy_batcher import PolicyBatcher
from offline_rl_api.request_guards import RequestGuards
from offline_rl_api.rest import datasets, jobs, policies, runs, uploading
from offline_rl_api.settings import ServiceSettings

_ERROR_RESPONSE = {
    "description": "An error",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorBody"}}},
}


def create_app(settings: ServiceSettings) -> FastAPI:
    sessions = None if settings.token is None else Sessions(settings.token)
    service = Service(settings, JobQueue(settings), sessions, PolicyBatcher(settings.modules))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.queue.dispatcher.start()
        yield
        await run_in_threadpool(service.queue.dispatcher.close)

    app = FastAPI(
        title="offline-rl",
        version=version("offline-rl"),
        lifespan=lifespan,
        openapi_url="/v1/openapi.json",
        # Swagger UI and ReDoc load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": _ERROR_RESPONSE, "5XX": _ERROR_RESPONSE},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    for module in (datasets, uploading, jobs, runs, policies, monitoring):
        app.include_router(module.router)
    add_pages(app)
    for error_type in (HTTPException, RequestValidationError, orl.OfflineRLError, Exception):
        app.add_exception_handler(error_type, _error_response)
    app.add_middleware(RequestGuards, settings=settings, sessions=service.sessions, error_response=_error_response)
    app.add_middleware(monitoring.RequestMetrics)
    _complete_openapi(app.openapi(), has_token=settings.token is not None)
    return app


def _error_response(request: Request, error: Exception) -> Response:
    http_error = as_http_error(error)
    body = error_body(http_error)
    if "text/html" in request.headers.get("accept", "") and not request.scope["path"].startswith("/v1/"):
        return error_page(request, http_error.status_code, body.error.message)
    return JSONResponse(body.model_dump(exclude_none=True), http_error.status_code, http_error.headers)


def _complete_openapi(document: dict[str, Any], has_token: bool) -> None:
    """Adds the schemas that FastAPI cannot infer: the job file's, the error body's and the bearer token's.

    `POST /v1/runs` takes a plain dict, so that the job is stored as it was sent.
    """
    for name, model in (("JobFile", orl.Job), ("ErrorBody", ErrorBody)):
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= schema.pop("$defs") | {name: schema}
    content = document["paths"]["/v1/runs"]["post"]["requestBody"]["content"]
    job_file = document["components"]["schemas"]["JobFile"]
    run_name = {"name": {"type": "string", "description": "The run's name in the registry."}}
    content["application/json"]["schema"] = job_file | {"properties": job_file["properties"] | run_name}
    if has_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        document["paths"]["/healthz"]["get"]["security"] = []
