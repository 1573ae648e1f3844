"""Starts queued jobs, a bounded number at a time, and settles those whose process has gone."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from filelock import Timeout

import offline_rl as orl
from offline_rl_api import uploads
from offline_rl_api.jobs import store, worker
from offline_rl_api.jobs.job_files import JobFiles
from offline_rl_api.jobs.store import StoredJob
from offline_rl_api.service_folders import remove_stale, service_folder
from offline_rl_api.settings import ServiceSettings

_MOST_DEATHS = 3
_SECONDS_BETWEEN_ROUNDS, _SECONDS_BETWEEN_CLEANINGS = 0.5, 600
_log = logging.getLogger("uvicorn.error")


class Dispatcher:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._woken, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_going, name="dispatcher", daemon=True)
        self._cleaned = -float("inf")
        self.problem: str | None = None
        """Why the last round failed."""

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """Running jobs save a checkpoint, and go back to the queue."""
        self._closing.set()
        self.wake()
        self._thread.join()
        for job_id in self._children:
            JobFiles(job_id).stop.touch()
        deadline = time.monotonic() + worker.SECONDS_TO_STOP + 5
        with suppress(orl.OfflineRLError):
            while (self._tend() or self._children) and time.monotonic() < deadline:
                time.sleep(0.1)
        for child in self._children.values():
            child.kill()

    def _keep_going(self) -> None:
        while not self._closing.is_set():
            self._woken.clear()
            try:
                self._fill(self._tend())
                self._clean()
                self.problem = None
            except Exception as error:
                if self.problem != str(error):
                    _log.error("Jobs cannot be started: %s", error, exc_info=not isinstance(error, orl.OfflineRLError))
                self.problem = str(error)
            self._woken.wait(_SECONDS_BETWEEN_ROUNDS)

    def _tend(self) -> list[StoredJob]:
        """Returns the jobs that are really running."""
        for job_id, child in list(self._children.items()):
            if child.poll() is not None:
                self._settle(job_id, child.returncode)
                del self._children[job_id]
        running = [job for job in store.active() if job.status == "running" and self._is_alive(job)]
        for job in running:
            if job.cancelling or self._closing.is_set():
                JobFiles(job.id).stop.touch()
        return running

    def _is_alive(self, job: StoredJob) -> bool:
        """A process that an earlier server started is left to finish."""
        if job.id in self._children:
            return True
        try:
            with JobFiles(job.id).lock(0):
                self._settle(job.id, worker.STOPPED)
        except Timeout:
            return True
        return False

    def _settle(self, job_id: str, exit_status: int) -> None:
        if (job := store.find(job_id)).status != "running":
            return
        deaths, outcome = job.deaths + (exit_status != worker.STOPPED), {"progress": JobFiles(job_id).progress()}
        if job.cancelling:
            store.change(job_id, ["running"], status="cancelled", outcome=outcome)
        elif deaths < _MOST_DEATHS:
            store.change(job_id, ["running"], status="queued", deaths=deaths, outcome=outcome)
        else:
            how = f"exit status {exit_status}" if exit_status >= 0 else f"signal {-exit_status}"
            hint = "It may have run out of memory." if exit_status == -signal.SIGKILL else "See its log."
            error = f"The job's process died {deaths} times, last with {how}. {hint}"
            store.change(job_id, ["running"], status="failed", deaths=deaths, outcome=outcome | {"error": error})

    def _fill(self, running: list[StoredJob]) -> None:
        active = {job.id: job for job in store.active()}
        for job in active.values():
            if len(running) >= self._settings.max_running:
                return
            # Jobs take turns in a run's folder, and an import at a name, in the order in which they came.
            if job.status != "queued" or job.id in self._children or _turf(job) in map(_turf, running):
                continue
            if job.cancelling:
                store.change(job.id, ["queued"], status="cancelled")
            elif active.keys().isdisjoint([*job.work.get("after", ()), *{job.run} - {job.id}]) and self._launch(job):
                running.append(job)

    def _launch(self, job: StoredJob) -> bool:
        desk, attempt = JobFiles(job.id), job.attempts + 1
        desk.folder.mkdir(parents=True, exist_ok=True)
        desk.stop.unlink(missing_ok=True)
        if not store.change(job.id, ["queued"], status="running", attempts=attempt, started=job.started or store.now()):
            return False
        threads = max(1, (os.cpu_count() or 1) // self._settings.max_running)
        with desk.log.open("ab") as log:
            self._children[job.id] = subprocess.Popen(
                [sys.executable, "-Pum", worker.__name__, job.id, str(attempt), *self._settings.modules],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"OMP_NUM_THREADS": str(threads)} | os.environ,
                # Ctrl-C is for the server, which then stops its jobs in good order.
                start_new_session=True,
            )
        return True

    def _clean(self) -> None:
        if time.monotonic() - self._cleaned > _SECONDS_BETWEEN_CLEANINGS:
            self._cleaned = time.monotonic()
            uploads.remove_unused([job.work["source"] for job in store.active() if job.kind == "import"])
            remove_stale(service_folder("reports"))


def _turf(job: StoredJob) -> tuple[str | None, str | None]:
    return job.run, job.work.get("name")
