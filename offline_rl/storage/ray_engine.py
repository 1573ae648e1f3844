"""Tasks as an ordered Ray Data read."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.exceptions import RayTaskError

from offline_rl.errors import InputError
from offline_rl.storage.engine import Task
from offline_rl.storage.ray_session import keep_ray_running, ray_session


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


def _ray_dataset(tasks: Sequence[Task]) -> ray.data.Dataset:
    rows: ray.data.Dataset = ray.data.read_datasource(_Tasks(tasks), override_num_blocks=len(tasks))
    rows.context.execution_options.preserve_order = True
    rows.context.enable_progress_bars = False
    rows.context.print_on_execution_start = False
    return rows


def lasting_ray_dataset(tasks: Sequence[Task]) -> ray.data.Dataset:
    keep_ray_running()
    return _ray_dataset(tasks)


def run_on_ray(tasks: Sequence[Task]) -> Generator[pa.Table]:
    with ray_session():
        try:
            yield from _ray_dataset(tasks).iter_batches(batch_size=None, batch_format="pyarrow")
        except RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise error.cause from None
            raise
