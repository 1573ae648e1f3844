"""The Ray engine: runs tasks as an order-preserving Ray Data read."""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.exceptions import RayError, RayTaskError

from offline_rl.distributed.ray_session import NODE_LABEL, ensure_ray, keep_ray_running
from offline_rl.distributed.task_types import Placement, Task
from offline_rl.errors import OfflineRLError
from offline_rl.fs.paths import AnyPath

_PROBE_SECONDS = 30


class _TaskDatasource(ray.data.Datasource):
    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # A task may carry recorded episodes, and Ray Data wants its read functions small.
        self._tasks = [ray.put(task) for task in tasks]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ray.data.ReadTask]:
        no_metadata = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(_read_function(task), no_metadata) for task in self._tasks]


def _read_function(task_ref: "ray.ObjectRef[Task]") -> Callable[[], list[pa.Table]]:
    def read() -> list[pa.Table]:
        return [ray.get(task_ref)()]

    return read


def _all_exist(paths: Sequence[Path]) -> bool:
    return all(path.exists() for path in paths)


def placement_for(paths: Sequence[AnyPath]) -> Placement:
    """The nodes that see all of the local paths. If only this one does, it reads them and Ray carries the rows."""
    ensure_ray()
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    local_paths = [path.absolute() for path in paths if isinstance(path, Path)]
    if not local_paths:
        return Placement(cpus=int(sum(cpus.values())))
    this_node = ray.get_runtime_context().get_node_id()
    probe = ray.remote(num_cpus=0)(_all_exist)
    node_by_probe = {
        probe.options(label_selector={NODE_LABEL: node}).remote(local_paths): node for node in cpus if node != this_node
    }
    nodes = [this_node]
    if node_by_probe:
        finished, _ = ray.wait(list(node_by_probe), num_returns=len(node_by_probe), timeout=_PROBE_SECONDS)
        for probe_ref in finished:
            with suppress(RayError):
                if ray.get(probe_ref):
                    nodes.append(node_by_probe[probe_ref])
    usable_cpus = int(sum(cpus.get(node, 0) for node in nodes))
    return Placement(tuple(nodes), usable_cpus, unreserved_tasks=0 if usable_cpus else 2)


def _ray_dataset(tasks: Sequence[Task], placement: Placement) -> ray.data.Dataset:
    options: dict[str, Any] = {}
    if placement.nodes:
        options["label_selector"] = {NODE_LABEL: f"in({','.join(placement.nodes)})"}
    if placement.unreserved_tasks:
        options |= {
            "num_cpus": 0,
            "compute": ray.data.TaskPoolStrategy(size=min(placement.unreserved_tasks, len(tasks))),
        }
    dataset: ray.data.Dataset = ray.data.read_datasource(
        _TaskDatasource(tasks), override_num_blocks=len(tasks), **options
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    return dataset


def persistent_ray_dataset(tasks: Sequence[Task], paths: Sequence[AnyPath]) -> ray.data.Dataset:
    """A lazy dataset for the user's own program, so Ray stays up after the call."""
    keep_ray_running()
    return _ray_dataset(tasks, placement_for(paths))


def run_on_ray(tasks: Sequence[Task], placement: Placement) -> Generator[pa.Table]:
    try:
        yield from _ray_dataset(tasks, placement).iter_batches(batch_size=None, batch_format="pyarrow")
    except RayTaskError as error:
        if isinstance(error.cause, OfflineRLError):
            # Ray adds advice on retrying, which cannot help with bad input.
            error.cause.__notes__ = []
            raise error.cause from None
        raise
