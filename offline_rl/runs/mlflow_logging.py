"""Logs a run to an MLflow tracking server."""

import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offline_rl.errors import OfflineRLError
from offline_rl.extras import require_extra
from offline_rl.fs.paths import AnyPath
from offline_rl.runs.catalogue import open_run
from offline_rl.runs.run import Run

_ARTIFACTS = ("job.yaml", "report.html", "report.json", "policy/policy.json", "policy/weights.safetensors")
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "running": "RUNNING"}
_MAX_KEY_LENGTH, _MAX_VALUE_LENGTH = 250, 6000


def check_mlflow() -> None:
    require_extra("mlflow", "mlflow", "Logging to MLflow")


def log_to_mlflow(run: Run | AnyPath | str, *, experiment: str | None = None, tracking_uri: str | None = None) -> str:
    """Logs a run's settings, curves, verdict, report and policy as a new MLflow run, and returns that one's id.

    The experiment is by default named after the dataset, and the server is MLflow's own default, as set by
    `MLFLOW_TRACKING_URI`.
    """
    check_mlflow()
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    run = Run(open_run(run).path)
    try:
        return _log(MlflowClient(tracking_uri), run, experiment or run.record.dataset["name"] or "offline-rl")
    except MlflowException as error:
        raise OfflineRLError(f"MLflow did not take the run {run.name}: {error}") from None


def _log(client: Any, run: Run, experiment: str) -> str:
    from mlflow.entities import Metric, Param

    summary, record = run.summary(), run.record
    existing = client.get_experiment_by_name(experiment)
    experiment_id = client.create_experiment(experiment) if existing is None else existing.experiment_id
    tags = {"offline_rl.dataset": record.job["dataset"], "offline_rl.fingerprint": record.job["fingerprint"]}
    if verdict := summary["verdict"]:
        tags |= {"offline_rl.verdict": verdict["decision"], "mlflow.note.content": summary["verdict_text"]}
    run_id: str = client.create_run(experiment_id, tags=tags, run_name=run.name).info.run_id

    rows = run.metrics()
    if verdict and verdict["gain"]:
        gain = {"gain" if key == "value" else f"gain_{key}": value for key, value in verdict["gain"].items()}
        rows.append({"update": record.updates, **gain})
    now = int(time.time() * 1000)
    metrics = [
        Metric(_as_key(name), value, now, row["update"])
        for row in rows
        for name, value in row.items()
        if name != "update" and value is not None
    ]
    parameters = [Param(_as_key(key), str(value)[:_MAX_VALUE_LENGTH]) for key, value in _flattened(record.job)]
    client.log_batch(run_id, metrics, parameters)
    with tempfile.TemporaryDirectory() as folder:
        for name in _ARTIFACTS:
            if (run.path / name).is_file():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes((run.path / name).read_bytes())
        client.log_artifacts(run_id, folder)
    client.set_terminated(run_id, _STATUSES.get(record.status, "FAILED"))
    return run_id


def _flattened(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_key(name: str) -> str:
    """MLflow allows few signs in a key, and a callback or a column may be called anything."""
    return re.sub(r"[^\w./ -]", "_", name)[:_MAX_KEY_LENGTH]
