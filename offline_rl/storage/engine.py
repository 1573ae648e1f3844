"""Runs reads and writes in order, in this process or through Ray Data."""

from collections.abc import Callable, Generator, Sequence
from typing import Literal

import pyarrow as pa

from offline_rl.errors import InputError, suggestion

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


def run_tasks(engine: Literal["local", "ray"], tasks: Sequence[Task]) -> Generator[pa.Table]:
    """The rows that the tasks return, in the tasks' order. Where one table ends and the next starts may differ."""
    if engine == "local":
        yield from (task() for task in tasks)
    else:
        from offline_rl.storage.ray_engine import run_on_ray

        yield from run_on_ray(tasks)
