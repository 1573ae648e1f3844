"""Starts queued jobs, a bounded number at a time, and requeues or fails those whose worker has died."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from filelock import Timeout

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.jobs import store, worker
from offline_rl_api.jobs.store import StoredJob
from offline_rl_api.jobs.worker_exchange_files import JobFiles
from offline_rl_api.service_folders import remove_stale, service_folder
from offline_rl_api.settings import ServiceSettings

_MAX_DEATHS = 3
_KILLED = -9
"""The exit status of a process that the kernel killed."""
_POLL_SECONDS = 0.5
_CLEANUP_INTERVAL_SECONDS = 600
_log = logging.getLogger("uvicorn.error")


class Dispatcher:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._workers: dict[str, subprocess.Popen[bytes]] = {}
        self._wake_up = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._dispatch_loop, name="dispatcher", daemon=True)
        self._last_cleanup = -float("inf")
        self.problem: str | None = None
        """The error of the last dispatch round, if it failed."""

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake_up.set()

    def close(self) -> None:
        """Stops the workers. Their jobs save a checkpoint, and go back to the queue."""
        self._closing.set()
        self.wake()
        self._thread.join()
        for job_id in self._workers:
            JobFiles(job_id).stop.touch()
        deadline = time.monotonic() + worker.SECONDS_TO_STOP + 5
        with suppress(orl.OfflineRLError):
            while time.monotonic() < deadline:
                running_jobs = self._poll_workers()
                if not (running_jobs or self._workers):
                    break
                time.sleep(0.1)
        for process in self._workers.values():
            process.kill()

    def _dispatch_loop(self) -> None:
        while not self._closing.is_set():
            self._wake_up.clear()
            try:
                self._start_queued(self._poll_workers())
                self._clean_up()
                self.problem = None
            except Exception as error:
                if self.problem != str(error):
                    _log.error("Jobs cannot be started: %s", error, exc_info=not isinstance(error, orl.OfflineRLError))
                self.problem = str(error)
            self._wake_up.wait(_POLL_SECONDS)

    def _poll_workers(self) -> list[StoredJob]:
        """Records the exits of dead workers, passes on requests to stop, and returns the jobs that still run."""
        for job_id, process in list(self._workers.items()):
            if process.poll() is not None:
                self._record_exit(job_id, process.returncode)
                del self._workers[job_id]
        running = [job for job in store.active() if job.status == "running" and self._is_alive(job)]
        for job in running:
            if job.cancelling or self._closing.is_set():
                JobFiles(job.id).stop.touch()
        return running

    def _is_alive(self, job: StoredJob) -> bool:
        """Whether the job's worker lives; if not, records its exit. An earlier server's worker is left to finish."""
        if job.id in self._workers:
            return True
        try:
            with JobFiles(job.id).lock(0):
                self._record_exit(job.id, worker.STOPPED)
        except Timeout:
            return True
        return False

    def _record_exit(self, job_id: str, exit_status: int) -> None:
        """Cancels, requeues or fails a job whose worker exited without storing an outcome."""
        job = store.find(job_id)
        if job.status != "running":
            return
        deaths = job.deaths if exit_status == worker.STOPPED else job.deaths + 1
        outcome = {"progress": JobFiles(job_id).progress()}
        if job.cancelling:
            store.update_if(job_id, ["running"], status="cancelled", outcome=outcome)
        elif deaths < _MAX_DEATHS:
            store.update_if(job_id, ["running"], status="queued", deaths=deaths, outcome=outcome)
        else:
            cause = f"exit status {exit_status}" if exit_status >= 0 else f"signal {-exit_status}"
            hint = "It may have run out of memory." if exit_status == _KILLED else "See its log."
            error = f"The job's process died {deaths} times, last with {cause}. {hint}"
            store.update_if(job_id, ["running"], status="failed", deaths=deaths, outcome=outcome | {"error": error})

    def _start_queued(self, running: list[StoredJob]) -> None:
        active = {job.id: job for job in store.active()}
        for job in active.values():
            if job.status != "queued" or job.id in self._workers or not self._has_room(job, running):
                continue
            # Jobs that write to the same run folder or dataset name run one at a time, in order of submission.
            if _exclusive_resource(job) in map(_exclusive_resource, running):
                continue
            if job.cancelling:
                store.update_if(job.id, ["queued"], status="cancelled")
            elif active.keys().isdisjoint(_prerequisites(job)) and self._launch(job):
                running.append(job)

    def _has_room(self, job: StoredJob, running: list[StoredJob]) -> bool:
        """Somebody is waiting for a preview, so one may run beside however many other jobs."""
        previews = sum(other.kind == "preview" for other in running)
        return previews == 0 if job.kind == "preview" else len(running) - previews < self._settings.max_running

    def _launch(self, job: StoredJob) -> bool:
        files = JobFiles(job.id)
        attempt = job.attempts + 1
        files.folder.mkdir(parents=True, exist_ok=True)
        files.stop.unlink(missing_ok=True)
        if not store.update_if(
            job.id, ["queued"], status="running", attempts=attempt, started=job.started or store.now()
        ):
            return False
        threads = max(1, hosting.usable_cpus() // self._settings.max_running)
        with files.log.open("ab") as log:
            self._workers[job.id] = subprocess.Popen(
                [sys.executable, "-Pum", worker.__name__, job.id, str(attempt), *self._settings.modules],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"OMP_NUM_THREADS": str(threads)} | os.environ,
                # Ctrl-C must reach only the server, which then stops its workers gracefully.
                start_new_session=True,
            )
        return True

    def _clean_up(self) -> None:
        if time.monotonic() - self._last_cleanup > _CLEANUP_INTERVAL_SECONDS:
            self._last_cleanup = time.monotonic()
            uploads.remove_unused([job.work["source"] for job in store.active() if "source" in job.work])
            remove_stale(service_folder("reports"))


def _exclusive_resource(job: StoredJob) -> tuple[str | None, str | None]:
    """The run that the job writes to, or the dataset name that it imports to."""
    return job.run, job.work.get("name")


def _prerequisites(job: StoredJob) -> list[str]:
    """The ids of the jobs that must end first: the runs that it warm-starts from, or the run that it evaluates."""
    job_ids = list(job.work.get("after", ()))
    if job.run is not None and job.run != job.id:
        job_ids.append(job.run)
    return job_ids
