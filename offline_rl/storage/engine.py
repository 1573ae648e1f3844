"""Runs reads and writes in order, in this process or through Ray Data."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Literal

import pyarrow as pa

from offline_rl.errors import InputError, suggestion
from offline_rl.storage.ray_session import session_for

Engine = Literal["auto", "local", "ray"]
Task = Callable[[], pa.Table]

LOCAL_LIMIT_BYTES = 256_000_000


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

    def run(self, tasks: Sequence[Task], decoded_bytes: int) -> list[pa.Table]:
        if not tasks:
            return []
        self.enter_context(session_for(engine := choose_engine(self._engine, decoded_bytes)))
        return list(run_tasks(engine, tasks))


def run_tasks(engine: Literal["local", "ray"], tasks: Sequence[Task]) -> Generator[pa.Table]:
    """The rows that the tasks return, in the tasks' order. Where one table ends and the next starts may differ."""
    if engine == "local":
        yield from (task() for task in tasks)
    else:
        from offline_rl.storage.ray_engine import run_on_ray

        yield from run_on_ray(tasks)
