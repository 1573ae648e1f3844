"""Datasets and their versions."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from starlette.responses import Response

import offline_rl as orl
from offline_rl_api import file_cache
from offline_rl_api.app_state import service_of
from offline_rl_api.client_wording import messages_for_clients
from offline_rl_api.request_models import NAME, REFERENCE, Pruning, Registration
from offline_rl_api.rest.downloads import REPORT_RESPONSES, ZIP_RESPONSES, ReportFormat, report_response, zip_response
from offline_rl_api.rest.jobs import IdempotencyKey, accepted
from offline_rl_api.rest.pagination import (
    PAGE_SIZE,
    Limit,
    NameCursor,
    NumberCursor,
    Page,
    Search,
    offset_page,
    page_of,
)
from offline_rl_api.rest.response_models import Ancestor, Deleted, JobDetail, Pruned, Trajectory, Version, VersionDetail

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])
_MAX_VERSION = 2**31 - 1

Reference = Annotated[str, Path(pattern=f"^{REFERENCE}$", description="`NAME` for its newest version, or `NAME@3`.")]
Name = Annotated[str, Path(pattern=f"^{NAME}$")]


@router.post("", response_model=JobDetail, status_code=202)
def register_dataset(
    body: Registration, request: Request, response: Response, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Imports a source as the next version of a name."""
    return accepted(service_of(request).queue.register(body, key), response)


@router.post("/preview", response_model=JobDetail, status_code=202)
def preview_dataset(
    body: Registration, request: Request, response: Response, key: IdempotencyKey = None
) -> dict[str, Any]:
    """Reads a source and stores nothing. The result has its `columns`, their `roles`, and a `preview` or an `error`."""
    return accepted(service_of(request).queue.register(body, key, preview=True), response)


@router.get("", response_model=Page[Version])
def list_datasets(search: Search = "", cursor: NameCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """The newest version of each, by name."""
    after = None if cursor is None else (cursor, _MAX_VERSION)
    versions = orl.list_datasets(search=search, newest=True, after=after, limit=limit + 1)
    return page_of(versions, limit, lambda version: version["name"])


@router.get("/{name}", response_model=VersionDetail)
def get_dataset(name: Reference) -> dict[str, Any]:
    """Counts, statistics, spaces, origin and warnings."""
    return dict(messages_for_clients(orl.open_dataset(name).summary()))


@router.delete("/{name}")
def delete_dataset(name: Reference, request: Request, all: bool = False) -> Deleted:
    """A name with several versions needs `all`. While a job needs it, 409."""
    return Deleted(deleted=service_of(request).queue.delete_dataset(name, all))


@router.post("/{name}/prune")
def prune_dataset(name: Name, request: Request, body: Pruning | None = None) -> Pruned:
    """Deletes old versions, except those that a run, a promoted policy or a job needs."""
    deleted, spared = service_of(request).queue.prune_dataset(name, **dict(body or Pruning()))
    return Pruned(deleted=deleted, spared=spared)


@router.get("/{name}/versions", response_model=Page[Version])
def list_versions(name: Name, cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """Oldest first."""
    versions = orl.list_datasets(name=name, after=(name, int(cursor or 0)), limit=limit + 1)
    return page_of(versions, limit, lambda version: version["version"])


@router.get("/{name}/lineage", response_model=Page[Ancestor])
def get_lineage(name: Reference, cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """This version, and all that it was appended to, filtered, split or merged from. The nearest come first."""
    dataset = orl.open_dataset(name)
    return offset_page(lambda start, stop: _ancestors(dataset, stop)[start:], cursor, limit)


def _ancestors(dataset: orl.Dataset, limit: int) -> list[Ancestor]:
    """The dataset and its ancestors, breadth first."""
    pending = {dataset.reference: dataset.fingerprint}
    ancestors: dict[str, Ancestor] = {}
    while pending and len(ancestors) < limit:
        reference = next(iter(pending))
        fingerprint = pending.pop(reference)
        origin = _registered_origin(reference, fingerprint)
        if origin is None:
            ancestors[reference] = Ancestor(dataset=reference, fingerprint=fingerprint, exists=False)
            continue
        parents = {parent["dataset"]: parent["fingerprint"] for parent in origin.get("parents", ())}
        ancestors[reference] = Ancestor(
            dataset=reference,
            fingerprint=fingerprint,
            exists=True,
            format=origin.get("format"),
            source=origin.get("source"),
            parents=list(parents),
        )
        pending |= {parent: parents[parent] for parent in parents if parent not in ancestors}
    return list(ancestors.values())


def _registered_origin(reference: str, fingerprint: str) -> dict[str, Any] | None:
    """The version's `origin`, or None if the reference is a path, or no longer names data with this fingerprint."""
    if "/" in reference:
        return None
    with suppress(orl.NotFound):
        dataset = orl.open_dataset(reference)
        if dataset.fingerprint == fingerprint:
            return dict(dataset.summary()["origin"])
    return None


def open_with_cached_index(name: str) -> orl.Dataset:
    dataset = orl.open_dataset(name)
    return _cached_dataset(dataset.path, dataset.name, dataset.version)


@lru_cache(maxsize=4)
def _cached_dataset(path: Any, name: str, version: int) -> orl.Dataset:
    """A version never changes, so its index is read once for all of its pages."""
    return orl.Dataset(path, name=name, version=version)


@router.get("/{name}/episodes", response_model=Page[Trajectory])
def list_episodes(name: Reference, cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """In their stored order. An episode of several agents has an item for each."""
    index = open_with_cached_index(name).index

    def fetch(start: int, stop: int) -> Sequence[dict[str, Any]]:
        rows = index[start:stop].to_pylist() if start < len(index) else []
        return [row | {"number": number, "total_reward": row["return"]} for number, row in enumerate(rows, start)]

    return offset_page(fetch, cursor, limit)


@router.get("/{name}/episodes/{number}/steps", response_model=Page[dict[str, Any]])
def list_steps(name: Reference, number: int, cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """The stored rows, with the closing one that holds the final observation. An image is its bytes, in base64."""
    dataset = open_with_cached_index(name)

    def fetch(start: int, stop: int) -> Sequence[dict[str, Any]]:
        return [
            {key: base64.b64encode(value).decode() if isinstance(value, bytes) else value for key, value in row.items()}
            for row in dataset.rows(number, start, stop)
        ]

    return offset_page(fetch, cursor, limit)


@router.get("/{name}/report.{form}", response_class=Response, responses=REPORT_RESPONSES)
def get_dataset_report(name: Reference, form: ReportFormat) -> Response:
    """The first request for a version takes some seconds."""
    return report_response(file_cache.dataset_report(orl.open_dataset(name)), form)


@router.get("/{name}/download", response_class=Response, responses=ZIP_RESPONSES)
def download_dataset(name: Reference) -> Response:
    """The version's folder, which `open_dataset` opens once it is unpacked."""
    dataset = orl.open_dataset(name)
    files = dataset.files()
    return zip_response(dataset.path, files, f"{dataset.name}-v{dataset.version}")
