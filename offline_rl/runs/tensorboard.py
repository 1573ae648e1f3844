"""A run's metrics as TensorBoard events."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from offline_rl.errors import InputError
from offline_rl.extras import require_extra
from offline_rl.fs.paths import AnyPath, remove_tree
from offline_rl.runs.run import Run

TENSORBOARD_FOLDER = "tensorboard"

MetricsRow = Mapping[str, float | None]


def check_tensorboard(folder: AnyPath) -> None:
    require_extra("tensorboard", "tensorboard", "training.tensorboard")
    if not isinstance(folder, Path):
        raise InputError("training.tensorboard needs a run folder on a disk. Leave it out, or choose another place.")


@contextmanager
def tensorboard_events(run: Run) -> Iterator[Callable[[MetricsRow], None]]:
    """Yields a function that logs a row. Events are rebuilt from `metrics.jsonl`, so both agree after a rewind."""
    from torch.utils.tensorboard import SummaryWriter

    folder = run.path / TENSORBOARD_FOLDER
    remove_tree(folder)
    with SummaryWriter(str(folder), flush_secs=10) as writer:

        def write(row: MetricsRow) -> None:
            for name, value in row.items():
                if name != "update" and value is not None:
                    writer.add_scalar(name, value, row["update"])

        for row in run.metrics():
            write(row)
        yield write
