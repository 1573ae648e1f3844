"""The worker process that runs one job: `python -m offline_rl_api.jobs.worker ID ATTEMPT [MODULE]...`.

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
from offline_rl_api.jobs.tasks import run_job
from offline_rl_api.jobs.worker_exchange_files import JobFiles

STOPPED = 75
"""The exit status after a request to stop."""
SECONDS_TO_STOP = 60
_POLL_SECONDS = 0.25
_NICENESS = 5


def main(job_id: str, attempt: str, *modules: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The server should answer promptly meanwhile. Not every system has priorities, or lets them be changed.
    with suppress(AttributeError, OSError):
        os.nice(_NICENESS)
    sys.path.append(str(Path.cwd()))
    files = JobFiles(job_id)
    with files.lock(SECONDS_TO_STOP):
        job = store.find(job_id)
        # A server that started since may have given this job to another process.
        if (job.status, job.attempts) != ("running", int(attempt)):
            return STOPPED
        threading.Thread(target=_stop_when_asked, args=[files], daemon=True).start()
        try:
            outcome = _run_for_outcome(job, modules, files)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            return STOPPED
        status = "failed" if "error" in outcome else "succeeded"
        store.update_if(job_id, ["running"], status=status, outcome=outcome | {"progress": files.progress()})
        if status == "succeeded" and job.kind == "import" and uploads.is_upload(job.work["source"]):
            uploads.set_aside(job.work["source"], f"{outcome['result']['name']}@{outcome['result']['version']}")
    return 0


def _run_for_outcome(job: store.StoredJob, modules: tuple[str, ...], files: JobFiles) -> dict[str, Any]:
    warning_messages: list[str] = []
    default_showwarning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, orl.OfflineRLWarning):
            return default_showwarning(message, category, *args, **kwargs)
        warning_messages.append(str(message))
        return print(f"Warning: {message}", file=sys.stderr)

    warnings.showwarning = show_warning
    try:
        with hosting.progress_saved_to(files.progress_file):
            return {"result": run_job(job, modules), "warnings": warning_messages}
    except (Exception, SystemExit) as error:
        if (message := hosting.describe_error(error)) is None:
            traceback.print_exc()
            message = "".join(traceback.format_exception_only(error)).strip()
        with suppress(OSError):
            print(f"Error: {message}", file=sys.stderr)
        return {"error": message.encode(errors="replace").decode(), "warnings": warning_messages}


def _stop_when_asked(files: JobFiles) -> None:
    while not files.stop.exists():
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os._exit(STOPPED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
