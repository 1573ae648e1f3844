"""What both engines run: tasks that each return an Arrow table, and the nodes that may run them."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

Task = Callable[[], pa.Table]


@dataclass(frozen=True)
class Placement:
    nodes: tuple[str, ...] = ()
    """The ids of the Ray nodes that may run the tasks. Without any, all may."""
    cpus: int = 1
    """The total on those nodes."""
    unreserved_tasks: int = 0
    """If set, this many tasks run at a time and reserve no CPU, so that they also run where none is free."""
