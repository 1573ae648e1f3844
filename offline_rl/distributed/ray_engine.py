"""Tasks as an ordered Ray Data read."""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.exceptions import RayError, RayTaskError

from offline_rl.distributed.ray_session import NODE_LABEL, ensure_ray, keep_ray_running
from offline_rl.distributed.tasks import Placement, Task
from offline_rl.errors import OfflineRLError
from offline_rl.fs.paths import AnyPath

_PROBE_SECONDS = 30


class _Tasks(ray.data.Datasource):
    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # A task may carry recorded episodes, and Ray Data wants its read functions small.
        self._tasks = [ray.put(task) for task in tasks]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(_reader(task), unknown) for task in self._tasks]


def _reader(stored: "ray.ObjectRef[Task]") -> Callable[[], list[pa.Table]]:
    def read() -> list[pa.Table]:
        return [ray.get(stored)()]

    return read


def _all_exist(paths: Sequence[Path]) -> bool:
    return all(path.exists() for path in paths)


def placement_for(paths: Sequence[AnyPath]) -> Placement:
    """Files on this machine's own disk are read by its own node, and their rows travel through Ray."""
    ensure_ray()
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    if not (local := [path.absolute() for path in paths if isinstance(path, Path)]):
        return Placement(cpus=int(sum(cpus.values())))
    here, probe = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0)(_all_exist)
    asked = {probe.options(label_selector={NODE_LABEL: node}).remote(local): node for node in cpus if node != here}
    seeing = [here]
    for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_PROBE_SECONDS)[0] if asked else ():
        with suppress(RayError):
            seeing += [asked[answer]] * ray.get(answer)
    usable = int(sum(cpus.get(node, 0) for node in seeing))
    return Placement(tuple(seeing), usable, unreserved=0 if usable else 2)


def _ray_dataset(tasks: Sequence[Task], where: Placement) -> ray.data.Dataset:
    options: dict[str, Any] = {}
    if where.nodes:
        options["label_selector"] = {NODE_LABEL: f"in({','.join(where.nodes)})"}
    if where.unreserved:
        options |= {"num_cpus": 0, "compute": ray.data.TaskPoolStrategy(size=min(where.unreserved, len(tasks)))}
    rows: ray.data.Dataset = ray.data.read_datasource(_Tasks(tasks), override_num_blocks=len(tasks), **options)
    rows.context.execution_options.preserve_order = True
    rows.context.enable_progress_bars = False
    rows.context.print_on_execution_start = False
    return rows


def lasting_ray_dataset(tasks: Sequence[Task], paths: Sequence[AnyPath]) -> ray.data.Dataset:
    keep_ray_running()
    return _ray_dataset(tasks, placement_for(paths))


def run_on_ray(tasks: Sequence[Task], where: Placement) -> Generator[pa.Table]:
    try:
        yield from _ray_dataset(tasks, where).iter_batches(batch_size=None, batch_format="pyarrow")
    except RayTaskError as error:
        if isinstance(error.cause, OfflineRLError):
            # Ray adds advice on retrying, which cannot help with bad input.
            error.cause.__notes__ = []
            raise error.cause from None
        raise
