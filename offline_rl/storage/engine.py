"""Runs reads and writes in order, in this process or through Ray Data."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from offline_rl.errors import InputError, suggestion
from offline_rl.storage.paths import AnyPath
from offline_rl.storage.ray_session import session_for

Engine = Literal["auto", "local", "ray"]
Task = Callable[[], pa.Table]

LOCAL_LIMIT_BYTES = 256_000_000


@dataclass(frozen=True)
class Placement:
    nodes: tuple[str, ...] = ()
    """The ids of the Ray nodes that may run the tasks. Without any, all may."""
    cpus: int = 1
    """How many those nodes have."""
    unreserved: int = 0
    """If set, this many tasks run at a time and reserve no CPU, so that they also run where none is free."""


def choose_engine(engine: str, decoded_bytes: int) -> Literal["local", "ray"]:
    if engine == "auto":
        return "local" if decoded_bytes < LOCAL_LIMIT_BYTES else "ray"
    if engine == "local":
        return "local"
    if engine == "ray":
        return "ray"
    raise InputError(f"Unknown engine {engine!r}. {suggestion(engine, ['auto', 'local', 'ray'])}")


class Runner(ExitStack):
    """Runs several rounds of tasks. Once a round has needed Ray, it stays up until the runner is closed."""

    def __init__(self, engine: str) -> None:
        super().__init__()
        choose_engine(engine, 0)
        self._engine = engine
        self.paths: list[AnyPath] = []
        """What the tasks read and write. On a cluster, they run only on nodes that see all of these."""

    def run(self, tasks: Sequence[Task], decoded_bytes: int) -> list[pa.Table]:
        if not tasks:
            return []
        self.enter_context(session_for(engine := choose_engine(self._engine, decoded_bytes)))
        return list(run_tasks(engine, tasks, placement(engine, self.paths)))


def placement(engine: str, paths: Sequence[AnyPath]) -> Placement:
    """Where tasks that use these paths can run. Only the process that was given the paths can tell."""
    if engine == "local":
        return Placement()
    from offline_rl.storage.ray_engine import placement_for

    return placement_for(paths)


def run_tasks(engine: Literal["local", "ray"], tasks: Sequence[Task], where: Placement) -> Generator[pa.Table]:
    """The rows that the tasks return, in the tasks' order. Where one table ends and the next starts may differ."""
    if engine == "local":
        yield from (task() for task in tasks)
    else:
        from offline_rl.storage.ray_engine import run_on_ray

        yield from run_on_ray(tasks, where)
