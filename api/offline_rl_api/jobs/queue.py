"""Takes in jobs: checks them, keeps the queue to its length, and makes none twice."""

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
from offline_rl_api.jobs.name_resolution import PinnedJob, registered
from offline_rl_api.jobs.run_folders import find_run, new_location, policy_location
from offline_rl_api.jobs.store import Kind, StoredJob
from offline_rl_api.request_models import Estimation, Registration, Rollouts, check_plain
from offline_rl_api.settings import ServiceSettings

Prepare = Callable[[str], tuple[dict[str, Any], list[str]]]
"""From the new job's id, its work and the datasets that it needs."""


class Queue:
    def __init__(self, settings: ServiceSettings) -> None:
        self.dispatcher, self._settings = Dispatcher(settings), settings
        # A home folder has one server, so this orders every submission and deletion.
        self._lock = threading.Lock()

    def register(self, wanted: Registration, key: str | None) -> StoredJob:
        request = wanted.model_dump(mode="json", exclude_defaults=True)

        def prepare(_: str) -> tuple[dict[str, Any], list[str]]:
            if wanted.max_expansion > (most := self._settings.max_expansion):
                raise orl.NotAllowed(f"max_expansion may be at most {most:,} here (serve --max-expansion).")
            if uploads.is_upload(wanted.source):
                self._check_upload_is_free(wanted.source)
            else:
                hosting.check_source(wanted.source)
            return request, [wanted.name] * wanted.append

        return self._submit("import", request, key, prepare)

    def train(self, request: dict[str, Any], key: str | None) -> StoredJob:
        def prepare(job_id: str) -> tuple[dict[str, Any], list[str]]:
            job = PinnedJob(request)
            work = {"folder": new_location(job_id), "arguments": job.document, "trials": job.trials, "after": job.after}
            return work, job.datasets

        return self._submit("train", request, key, prepare)

    def judge(self, run_id: str, wanted: Rollouts | Estimation, key: str | None) -> StoredJob:
        run, request = find_run(run_id), wanted.model_dump(mode="json", exclude_defaults=True)

        def prepare(_: str) -> tuple[dict[str, Any], list[str]]:
            arguments = {name: own for name, own in request.items() if name != "trial"}
            work = {"folder": policy_location(run, wanted.trial), "arguments": arguments}
            if isinstance(wanted, Rollouts):
                evaluation = wanted.model_dump(exclude={"trial", "best", "callbacks"}, exclude_none=True)
                orl.Job(dataset=run.datasets[0], algorithm="bc", evaluation=evaluation, callbacks=wanted.callbacks)
                return work, []
            if wanted.dataset is None:
                return work, run.datasets
            arguments["dataset"] = registered(wanted.dataset).reference
            return work, [arguments["dataset"]]

        return self._submit("evaluate" if isinstance(wanted, Rollouts) else "estimate", request, key, prepare, run_id)

    def _submit(
        self, kind: Kind, request: dict[str, Any], key: str | None, prepare: Prepare, run: str | None = None
    ) -> StoredJob:
        check_plain(request)
        with self._lock:
            if key is not None and (earlier := store.with_key(key)) is not None:
                if (earlier.kind, earlier.request) != (kind, request) or run not in (None, earlier.run):
                    raise Conflict(f"This Idempotency-Key was used for another request, the job {earlier.id}.")
                return earlier
            job_id = uuid.uuid4().hex[:12]
            work, datasets = prepare(job_id)
            self._check_length()
            run = job_id if kind == "train" else run
            job = store.add(
                job_id, kind=kind, run=run, request=request, work=work, datasets=datasets, idempotency_key=key
            )
        self.dispatcher.wake()
        return job

    def _check_length(self) -> None:
        if sum(job.status == "queued" for job in store.active()) >= (longest := self._settings.max_queued):
            raise Busy(f"The queue is full, with {longest} jobs waiting (serve --max-queued). Try again later.")

    def cancel(self, job_id: str) -> StoredJob:
        store.find(job_id)
        if not store.change(job_id, ["queued"], status="cancelled"):
            store.change(job_id, ["queued", "running"], cancelling=True)
        self.dispatcher.wake()
        if (job := store.find(job_id)).status in ("succeeded", "failed"):
            raise Conflict(f"The job {job_id} has {job.status} already.")
        return job

    def resume(self, run_id: str) -> StoredJob:
        with self._lock:
            outcome = {"progress": find_run(run_id).outcome.get("progress")}
            self._check_length()
            fields = {"status": "queued", "deaths": 0, "finished": None, "outcome": outcome}
            if not store.change(run_id, ["failed", "cancelled"], **fields):
                raise Conflict("Only a run that failed or was cancelled can be resumed.")
        self.dispatcher.wake()
        return store.find(run_id)

    def delete_dataset(self, reference: str, all_versions: bool) -> list[str]:
        name, _, version = reference.partition("@")
        with self._lock:
            for job in store.active():
                for needed_name, _, needed_version in (own.partition("@") for own in job.datasets):
                    if needed_name == name and (
                        not version or not needed_version or int(version) == int(needed_version)
                    ):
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
