"""The files through which the server and a job's worker communicate, even across a restart of the server."""

import os

from filelock import FileLock

from offline_rl import hosting
from offline_rl_api.service_folders import service_folder


def counts_of(state: hosting.ProgressState | None) -> dict[str, int] | None:
    if state is None or state.done is None or state.total is None:
        return None
    return {"done": state.done, "total": state.total}


class JobFiles:
    def __init__(self, job_id: str) -> None:
        self.folder = service_folder("jobs", job_id)
        self.log = self.folder / "log.txt"
        self.stop = self.folder / "stop"
        """Creating this file asks the worker to stop."""
        self.progress_file = self.folder / "progress.json"

    def lock(self, timeout: float) -> FileLock:
        """The lock that the job's worker holds for as long as it lives."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "lock", timeout=timeout)

    def progress(self) -> dict[str, int] | None:
        return counts_of(hosting.ProgressState.load(self.progress_file))

    def read_log(self, offset: int, max_bytes: int) -> tuple[bytes, int]:
        """Returns the bytes read and the offset after them. A negative offset counts from the end."""
        try:
            with self.log.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size + offset) if offset < 0 else min(offset, size))
                return file.read(max_bytes), file.tell()
        except FileNotFoundError:
            return b"", 0
