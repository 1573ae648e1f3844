"""Liveness, readiness and Prometheus metrics."""

import time
from collections.abc import Iterator
from itertools import product
from typing import get_args

from fastapi import APIRouter, Request
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import offline_rl as orl
from offline_rl_api.app_state import service_of
from offline_rl_api.jobs import store

router = APIRouter(tags=["monitoring"])
_METHODS = ("GET", "HEAD", "POST", "DELETE")


class _JobCollector(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            counts = {(kind, status): count for kind, status, count in store.count_by_kind_and_status()}
        except orl.OfflineRLError:
            counts = None
        yield GaugeMetricFamily("offline_rl_database_up", "Whether the database answers.", int(counts is not None))
        if counts is not None:
            jobs = GaugeMetricFamily("offline_rl_jobs", "Stored jobs.", labels=["kind", "status"])
            for labels in product(get_args(store.Kind), get_args(store.Status)):
                jobs.add_metric(labels, counts.get(labels, 0))
            yield jobs


_registry = CollectorRegistry()
_registry.register(_JobCollector())
ProcessCollector(registry=_registry)
_requests = Counter("offline_rl_requests", "Answered requests.", ["method", "route", "status"], registry=_registry)
_request_seconds = Histogram("offline_rl_request_seconds", "Time to answer.", ["method", "route"], registry=_registry)


class RequestMetrics:
    """ASGI middleware that counts and times requests."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        status = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        finally:
            # Labels come from fixed sets, so that a client cannot create unbounded time series.
            method = scope["method"] if scope["method"] in _METHODS else "other"
            route = getattr(scope.get("route"), "path", "none")
            _requests.labels(method, route, status).inc()
            _request_seconds.labels(method, route).observe(time.perf_counter() - started)


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def alive() -> dict[str, str]:
    """Whether the process answers. It needs no token."""
    return {"status": "ok"}


@router.get("/readyz")
def ready(request: Request) -> dict[str, str]:
    """Whether the database answers, and jobs can be started. If not, 503."""
    orl.list_datasets(limit=1)
    if problem := service_of(request).queue.dispatcher.problem:
        raise orl.OfflineRLError(f"Jobs cannot be started: {problem}")
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics() -> Response:
    """For Prometheus."""
    return Response(generate_latest(_registry), media_type=CONTENT_TYPE_LATEST)
