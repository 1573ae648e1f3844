"""The files through which the server and a job's process talk, whichever server started it."""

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
        """If this exists, the process is asked to stop."""
        self._progress = self.folder / "progress.json"

    def lock(self, seconds: float) -> FileLock:
        """The job's process holds it for as long as it lives."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "lock", timeout=seconds)

    def progress(self) -> dict[str, int] | None:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._progress.read_bytes()))
        return None

    def set_progress(self, done: int, total: int) -> None:
        partial = self._progress.with_suffix(".partial")
        partial.write_text(json.dumps({"done": done, "total": total}))
        partial.replace(self._progress)

    def read_log(self, offset: int, most: int) -> tuple[bytes, int]:
        """Also gives where it ends. A negative offset counts from the end."""
        try:
            with self.log.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size + offset) if offset < 0 else min(offset, size))
                return file.read(most), file.tell()
        except FileNotFoundError:
            return b"", 0
