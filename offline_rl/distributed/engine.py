"""Runs reads and writes in order, in this process or through Ray Data."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import Literal, get_args

import pyarrow as pa

from offline_rl.distributed.ray_session import ray_session
from offline_rl.distributed.task_types import Placement, Task
from offline_rl.errors import InputError, suggestion
from offline_rl.fs.paths import AnyPath

Engine = Literal["auto", "local", "ray"]

LOCAL_LIMIT_BYTES = 256_000_000


def _check_engine(engine: str) -> None:
    if engine not in get_args(Engine):
        raise InputError(f"Unknown engine {engine!r}. {suggestion(engine, get_args(Engine))}")


def choose_engine(engine: str, decoded_bytes: int) -> Literal["local", "ray"]:
    _check_engine(engine)
    if engine == "auto":
        return "local" if decoded_bytes < LOCAL_LIMIT_BYTES else "ray"
    return "local" if engine == "local" else "ray"


class TaskRunner(ExitStack):
    """Runs rounds of tasks, each on the engine that suits its size. It is the Ray session of a verb on datasets.

    The session opens with the first round on Ray, so that a long-lived writer keeps no other verb's Ray up.
    """

    def __init__(self, engine: str) -> None:
        super().__init__()
        _check_engine(engine)
        self._has_session = False
        self._engine = engine
        self.paths: list[AnyPath] = []
        """What the tasks read and write. On a cluster, they run only on nodes that see all of these."""

    def run(self, tasks: Sequence[Task], decoded_bytes: int) -> list[pa.Table]:
        if not tasks:
            return []
        engine = choose_engine(self._engine, decoded_bytes)
        if engine == "ray" and not self._has_session:
            self.enter_context(ray_session())
            self._has_session = True
        return list(run_tasks(engine, tasks, find_placement(engine, self.paths)))


def find_placement(engine: str, paths: Sequence[AnyPath]) -> Placement:
    """The nodes that can run tasks on these paths. Call it in the process that was given the paths."""
    if engine == "local":
        return Placement()
    from offline_rl.distributed.ray_engine import placement_for

    return placement_for(paths)


def run_tasks(engine: Literal["local", "ray"], tasks: Sequence[Task], placement: Placement) -> Generator[pa.Table]:
    """Yields the rows that the tasks return, in task order. The engines may split them into tables differently."""
    if engine == "local":
        yield from (task() for task in tasks)
    else:
        from offline_rl.distributed.ray_engine import run_on_ray

        yield from run_on_ray(tasks, placement)
