"""Job submission: validates requests, bounds the queue's length and honours idempotency keys."""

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
from offline_rl_api.jobs.run_folders import find_run, new_location, policy_location
from offline_rl_api.jobs.store import Kind, StoredJob
from offline_rl_api.request_models import Estimation, Registration, Rollouts, check_storable_json
from offline_rl_api.settings import ServiceSettings

Prepare = Callable[[str], tuple[dict[str, Any], list[str]]]
"""Takes the new job's id, and returns its `StoredJob.work` and the datasets that it needs."""


class JobQueue:
    def __init__(self, settings: ServiceSettings) -> None:
        self.dispatcher = Dispatcher(settings)
        self._settings = settings
        # A home folder has one server, so this lock serialises every submission and deletion.
        self._lock = threading.Lock()

    def register(self, body: Registration, idempotency_key: str | None) -> StoredJob:
        request = body.model_dump(mode="json", exclude_defaults=True)

        def prepare(_: str) -> tuple[dict[str, Any], list[str]]:
            limit = self._settings.max_expansion
            if body.max_expansion > limit:
                raise orl.NotAllowed(f"max_expansion may be at most {limit:,} here (serve --max-expansion).")
            if uploads.is_upload(body.source):
                self._check_upload_is_free(body.source)
            else:
                hosting.check_source(body.source)
            return request, [body.name] if body.append else []

        return self._submit("import", request, idempotency_key, prepare)

    def train(self, request: dict[str, Any], idempotency_key: str | None) -> StoredJob:
        def prepare(job_id: str) -> tuple[dict[str, Any], list[str]]:
            job = PinnedJob(request)
            work = {
                "folder": new_location(job_id),
                "arguments": job.document,
                "trials": job.trials,
                "after": job.warm_start_runs,
            }
            return work, job.datasets

        return self._submit("train", request, idempotency_key, prepare)

    def evaluate(self, run_id: str, body: Rollouts | Estimation, idempotency_key: str | None) -> StoredJob:
        """Queues rollouts or off-policy estimates of a run's policy."""
        run = find_run(run_id)
        request = body.model_dump(mode="json", exclude_defaults=True)

        def prepare(_: str) -> tuple[dict[str, Any], list[str]]:
            arguments = {name: value for name, value in request.items() if name != "trial"}
            work = {"folder": policy_location(run, body.trial), "arguments": arguments}
            if isinstance(body, Rollouts):
                evaluation = body.model_dump(exclude={"trial", "best", "callbacks"}, exclude_none=True)
                # Built only to validate the settings and to check them against the allow-list.
                orl.Job(dataset=run.datasets[0], algorithm="bc", evaluation=evaluation, callbacks=body.callbacks)
                return work, []
            if body.dataset is None:
                return work, run.datasets
            arguments["dataset"] = open_registered(body.dataset).reference
            return work, [arguments["dataset"]]

        kind: Kind = "evaluate" if isinstance(body, Rollouts) else "estimate"
        return self._submit(kind, request, idempotency_key, prepare, run_id)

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
        self.dispatcher.wake()
        return job

    def _check_not_full(self) -> None:
        limit = self._settings.max_queued
        if sum(job.status == "queued" for job in store.active()) >= limit:
            raise Busy(f"The queue is full, with {limit} jobs waiting (serve --max-queued). Try again later.")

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
            outcome = {"progress": find_run(run_id).outcome.get("progress")}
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
            return orl.delete_dataset(reference, all_versions=all_versions)

    def delete_upload(self, source: str) -> None:
        with self._lock:
            self._check_upload_is_free(source)
            uploads.remove(source)

    def _check_upload_is_free(self, source: str) -> None:
        uploads.file_of(source)
        for job in store.active():
            if job.work.get("source") == source:
                raise orl.InUse(f"The job {job.id} is importing {source}.")


def _may_overlap(first: str, second: str) -> bool:
    """Whether two references can mean the same dataset version. A bare name stands for all of its versions."""
    first_name, _, first_version = first.partition("@")
    second_name, _, second_version = second.partition("@")
    if first_name != second_name:
        return False
    return not first_version or not second_version or int(first_version) == int(second_version)
