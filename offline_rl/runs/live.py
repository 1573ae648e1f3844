"""What a run that is still training can show: its progress, and the metrics so far."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.home import home_folder, location_of
from offline_rl.runs.run import CANDIDATES_FOLDER, METRICS_FILE, Run


def progress_file(folder: AnyPath) -> Path:
    """It is rewritten several times a second, so it is local even if the run is not."""
    return home_folder() / "progress" / hashlib.sha256(location_of(folder.resolve()).encode()).hexdigest()[:32]


def live_metrics(folder: AnyPath) -> tuple[str | None, list[dict[str, Any]]]:
    """The rows so far. While `auto` searches they are those of the latest candidate, whose name comes first."""
    # Candidates are removed once the search has ended.
    with suppress(InputError, OSError):
        if rows := Run(folder).metrics():
            return None, rows
        files = (folder / CANDIDATES_FOLDER).glob(f"*/{METRICS_FILE}") if isinstance(folder, Path) else ()
        for file in sorted(files, key=lambda file: -file.stat().st_mtime):
            candidate = Run(file.parent)
            if len(rows := candidate.metrics()) > 1:
                return candidate.record.job["algorithm"]["name"], rows
    return None, []
