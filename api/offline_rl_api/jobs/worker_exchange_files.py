"""The files through which the server and a job's worker communicate, even across a restart of the server."""

import json
import os
from contextlib import suppress

from filelock import FileLock

from offline_rl_api.service_folders import service_folder


class JobFiles:
    def __init__(self, job_id: str) -> None:
        self.folder = service_folder("jobs", job_id)
        self.log = self.folder / "log.txt"
        self.stop = self.folder / "stop"
        """Creating this file asks the worker to stop."""
        self._progress = self.folder / "progress.json"

    def lock(self, timeout: float) -> FileLock:
        """The lock that the job's worker holds for as long as it lives."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "lock", timeout=timeout)

    def progress(self) -> dict[str, int] | None:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._progress.read_bytes()))
        return None

    def set_progress(self, done: int, total: int) -> None:
        partial = self._progress.with_suffix(".partial")
        partial.write_text(json.dumps({"done": done, "total": total}))
        partial.replace(self._progress)

    def read_log(self, offset: int, max_bytes: int) -> tuple[bytes, int]:
        """Returns the bytes read and the offset after them. A negative offset counts from the end."""
        try:
            with self.log.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size + offset) if offset < 0 else min(offset, size))
                return file.read(max_bytes), file.tell()
        except FileNotFoundError:
            return b"", 0
