"""Job submission: validates requests, bounds the queue's length and honours idempotency keys."""

import re
import shutil
import threading
import uuid
from collections.abc import Callable
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.exceptions import Busy, Conflict
from offline_rl_api.jobs import store
from offline_rl_api.jobs.dispatcher import Dispatcher
from offline_rl_api.jobs.name_resolution import PinnedJob, open_registered
from offline_rl_api.jobs.registered_runs import find_run, new_location, register_job
from offline_rl_api.jobs.store import Kind, StoredJob
from offline_rl_api.jobs.worker_exchange_files import JobFiles
from offline_rl_api.request_models import (
    REFERENCE,
    ComparisonRequest,
    Estimation,
    Promotion,
    Registration,
    Rollouts,
    check_storable_json,
)
from offline_rl_api.settings import ServiceSettings

Prepare = Callable[[str], tuple[dict[str, Any], list[str]]]
"""Takes the new job's id, and returns its `StoredJob.work` and the datasets that it needs."""
_KINDS: dict[type, Kind] = {
    Rollouts: "evaluate",
    Estimation: "estimate",
    ComparisonRequest: "compare",
    Promotion: "promote",
}


class JobQueue:
    def __init__(self, settings: ServiceSettings) -> None:
        self.dispatcher = Dispatcher(settings)
        self._settings = settings
        # A home folder has one server, so this lock serialises every submission and deletion.
        self._lock = threading.Lock()

    def register(self, body: Registration, idempotency_key: str | None, preview: bool = False) -> StoredJob:
        request = body.model_dump(mode="json", exclude_defaults=True)

        def prepare(_: str) -> tuple[dict[str, Any], list[str]]:
            limit = self._settings.max_expansion
            if body.max_expansion > limit:
                raise orl.NotAllowed(f"On this server {orl.Cure({'max_expansion': ...})} may be at most {limit:,}.")
            if uploads.is_upload(body.source):
                self._check_upload_is_free(body.source)
            else:
                hosting.check_source(body.source)
            return request, [body.name] if body.append else []

        return self._submit("preview" if preview else "import", request, idempotency_key, prepare)

    def train(self, request: dict[str, Any], idempotency_key: str | None) -> StoredJob:
        def prepare(job_id: str) -> tuple[dict[str, Any], list[str]]:
            job = PinnedJob({key: value for key, value in request.items() if key != "name"})
            work = {
                "folder": new_location(job_id),
                "run_name": _run_name(request.get("name"), job, job_id),
                "arguments": job.document,
                "trials": job.trials,
                "after": job.warm_start_runs,
            }
            return work, job.datasets

        return self._submit("train", request, idempotency_key, prepare)

    def use_policy(
        self, run_id: str, body: Rollouts | Estimation | ComparisonRequest | Promotion, idempotency_key: str | None
    ) -> StoredJob:
        """Queues a job that judges or promotes a run's policy."""
        run = find_run(run_id)
        request = body.model_dump(mode="json", exclude_defaults=True)
        own_datasets = [run.entry.dataset] if run.job is None else run.job.datasets

        def prepare(_: str) -> tuple[dict[str, Any], list[str]]:
            arguments = {name: value for name, value in request.items() if name != "trial"}
            work = {"folder": run.policy_location(body.trial), "arguments": arguments}
            if isinstance(body, Rollouts):
                evaluation = body.model_dump(exclude={"trial", "best", "callbacks"}, exclude_none=True)
                # Built only to validate the settings and to check them against the allow-list.
                orl.Job(dataset="any", algorithm="bc", evaluation=evaluation, callbacks=body.callbacks)
                return work, []
            if isinstance(body, ComparisonRequest):
                arguments["against"] = orl.find_policy(body.against).reference
            if "dataset" not in arguments:
                return work, [name for name in own_datasets if name and re.fullmatch(REFERENCE, name)]
            arguments["dataset"] = open_registered(arguments["dataset"]).reference
            return work, [arguments["dataset"]]

        return self._submit(_KINDS[type(body)], request, idempotency_key, prepare, run_id)

    def _submit(
        self, kind: Kind, request: dict[str, Any], idempotency_key: str | None, prepare: Prepare, run: str | None = None
    ) -> StoredJob:
        check_storable_json(request)
        with self._lock:
            earlier = None if idempotency_key is None else store.find_by_idempotency_key(idempotency_key)
            if earlier is not None:
                if (earlier.kind, earlier.request) != (kind, request) or run not in (None, earlier.run):
                    raise Conflict(f"This Idempotency-Key was used for another request, the job {earlier.id}.")
                return earlier
            job_id = uuid.uuid4().hex[:12]
            work, datasets = prepare(job_id)
            self._check_not_full()
            if kind == "train":
                run = job_id
            job = store.add(
                job_id,
                kind=kind,
                run=run,
                request=request,
                work=work,
                datasets=datasets,
                idempotency_key=idempotency_key,
            )
            if kind == "train":
                register_job(job)
        self.dispatcher.wake()
        return job

    def _check_not_full(self) -> None:
        limit = self._settings.max_queued
        if sum(job.status == "queued" for job in store.active()) >= limit:
            raise Busy(f"The queue is full, with {limit} jobs waiting. Try again later.")

    def cancel(self, job_id: str) -> StoredJob:
        store.find(job_id)
        if not store.update_if(job_id, ["queued"], status="cancelled"):
            store.update_if(job_id, ["queued", "running"], cancelling=True)
        self.dispatcher.wake()
        job = store.find(job_id)
        if job.status in ("succeeded", "failed"):
            raise Conflict(f"The job {job_id} has {job.status} already.")
        return job

    def resume(self, run_id: str) -> StoredJob:
        with self._lock:
            outcome = {"progress": find_run(run_id).own_job().outcome.get("progress")}
            self._check_not_full()
            fields = {"status": "queued", "deaths": 0, "finished": None, "outcome": outcome}
            if not store.update_if(run_id, ["failed", "cancelled"], **fields):
                raise Conflict("Only a run that failed or was cancelled can be resumed.")
        self.dispatcher.wake()
        return store.find(run_id)

    def delete_dataset(self, reference: str, all_versions: bool) -> list[str]:
        with self._lock:
            for job in store.active():
                if any(_may_overlap(reference, needed) for needed in job.datasets):
                    raise orl.InUse(f"The job {job.id} is using {reference}. Cancel it, or wait until it ends.")
            deleted = orl.delete_dataset(reference, all_versions=all_versions)
            uploads.remove_orphaned()
            return deleted

    def prune_dataset(self, name: str, keep: int, force: bool, dry_run: bool) -> tuple[list[str], dict[str, str]]:
        """Like the library's, but also spares the versions that a queued job needs."""
        with self._lock:
            unneeded, spared = orl.prune_dataset(name, keep=keep, force=force, dry_run=True)
            spared |= {
                needed: f"the job {job.id}" for job in store.active() for needed in job.datasets if needed in unneeded
            }
            deleted = [reference for reference in unneeded if reference not in spared]
            if not dry_run:
                for reference in deleted:
                    orl.delete_dataset(reference)
                uploads.remove_orphaned()
            return deleted, spared

    def delete_run(self, run_id: str) -> list[str]:
        with self._lock:
            entry = find_run(run_id).entry
            related = {entry.id, entry.sweep, *(trial.id for trial in hosting.run_entries(sweep=entry.id))} - {None}
            for job in store.active():
                if not related.isdisjoint([job.run, *job.work.get("after", ())]):
                    raise orl.InUse(f"The job {job.id} is using {entry.name}. Cancel it, or wait until it ends.")
            deleted = hosting.delete_entry(entry)
            shutil.rmtree(JobFiles(entry.id).folder, ignore_errors=True)
            return deleted

    def delete_upload(self, source: str) -> None:
        with self._lock:
            self._check_upload_is_free(source)
            uploads.remove(source)

    def _check_upload_is_free(self, source: str) -> None:
        uploads.file_of(source)
        for job in store.active():
            if job.work.get("source") == source:
                raise orl.InUse(f"The job {job.id} is importing {source}.")


def _run_name(given: Any, job: PinnedJob, job_id: str) -> str:
    if given is None:
        algorithm = "sweep" if job.trials else job.algorithm.rpartition(":")[2]
        return f"{job.document['dataset'].partition('@')[0][:60]}-{algorithm[:30]}-{job_id[:4]}"
    if not isinstance(given, str):
        raise orl.InputError(f"name: expected text, got {given!r}")
    hosting.check_run_name(given)
    return given


def _may_overlap(first: str, second: str) -> bool:
    """Whether two references can mean the same dataset version. A bare name stands for all of its versions."""
    first_name, _, first_version = first.partition("@")
    second_name, _, second_version = second.partition("@")
    if first_name != second_name:
        return False
    return not first_version or not second_version or int(first_version) == int(second_version)
