"""The process that does one job: `python -m offline_rl_api.jobs.worker ID ATTEMPT [MODULE]...`.

It records its own outcome, so it loses nothing when the server dies.
"""

import os
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.jobs import store
from offline_rl_api.jobs.job_files import JobFiles
from offline_rl_api.jobs.tasks import perform

STOPPED = 75
"""The exit status after a request to stop."""
SECONDS_TO_STOP = 60
_SECONDS_BETWEEN_LOOKS = 0.25
_NICENESS = 5


def main(job_id: str, attempt: str, *modules: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.nice(_NICENESS)
    sys.path.append(str(Path.cwd()))
    desk = JobFiles(job_id)
    with desk.lock(SECONDS_TO_STOP):
        job = store.find(job_id)
        # A server that started since may have given this job to another process.
        if (job.status, job.attempts) != ("running", int(attempt)):
            return STOPPED
        threading.Thread(target=_stop_when_asked, args=[desk], daemon=True).start()
        try:
            outcome = _outcome(job, modules, desk)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            return STOPPED
        status = "failed" if "error" in outcome else "succeeded"
        store.change(job_id, ["running"], status=status, outcome=outcome | {"progress": desk.progress()})
        if status == "succeeded" and job.kind == "import" and uploads.is_upload(job.work["source"]):
            uploads.remove(job.work["source"])
    return 0


def _outcome(job: store.StoredJob, modules: tuple[str, ...], desk: JobFiles) -> dict[str, Any]:
    noted: list[str] = []
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, orl.OfflineRLWarning):
            return usual(message, category, *where, **more)
        noted.append(str(message))
        return print(f"Warning: {message}", file=sys.stderr)

    def on_progress(done: int, total: int) -> None:
        with suppress(OSError):
            desk.set_progress(done, total)

    warnings.showwarning = show
    try:
        return {"result": perform(job, modules, on_progress), "warnings": noted}
    except (Exception, SystemExit) as error:
        if (message := hosting.describe_error(error)) is None:
            traceback.print_exc()
            message = "".join(traceback.format_exception_only(error)).strip()
        with suppress(OSError):
            print(f"Error: {message}", file=sys.stderr)
        return {"error": message.encode(errors="replace").decode(), "warnings": noted}


def _stop_when_asked(desk: JobFiles) -> None:
    while not desk.stop.exists():
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
