"""Writes a dataset out in another tool's format."""

import shutil
from pathlib import Path
from typing import Literal

from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.errors import InputError, suggestion, warn
from offline_rl.registry.datasets import Reference, open_dataset
from offline_rl.sources.d4rl.writer import write_d4rl
from offline_rl.sources.minari.writer import minari_location, write_minari
from offline_rl.storage.dataset import Dataset

_BYTES_PER_MINARI_EPISODE, _SPARE_BYTES = 32_000, 2**20


def export_dataset(dataset: Reference, out: Path | str, *, format: Literal["minari", "d4rl"] | None = None) -> Path:
    """Writes a dataset in D4RL's format or Minari's.

    `out` is an HDF5 file for `d4rl`, and a folder or `minari://ID` for `minari`. It must not exist yet.

    The format is told from `out` when not given. What the format cannot hold is named in a warning.
    """
    opened = open_dataset(dataset)
    chosen = format or ("d4rl" if Path(out).suffix.lower() in (".h5", ".hdf5") else "minari")
    if chosen not in ("minari", "d4rl"):
        raise InputError(f"Cannot export as {chosen!r}. {suggestion(chosen, ['minari', 'd4rl'])}")
    has_file_ending = Path(out).suffix.lower() in (
        ".csv",
        ".json",
        ".jsonl",
        ".npz",
        ".parquet",
        ".zip",
        ".h5",
        ".hdf5",
    )
    is_uri = "://" in (str(out).removeprefix("minari://") if chosen == "minari" else str(out))
    if is_uri or (has_file_ending and chosen == "minari"):
        raise InputError(
            f"Cannot export to {out}. Name a local FILE.hdf5 for d4rl, and a local folder or minari://ID for minari."
        )
    if list(opened.spaces) != [SINGLE_AGENT]:
        raise InputError(f"{opened.reference} has several agents, and the {chosen} format holds one. Use to_pandas().")
    path, minari_id = minari_location(str(out), opened) if chosen == "minari" else (Path(out).expanduser(), "")
    if path.exists() and (path.is_file() or chosen == "d4rl" or any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another place.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _require_room(opened, path, chosen)
        warnings = write_minari(opened, path, minari_id) if chosen == "minari" else write_d4rl(opened, path)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    if words := opened.spaces[SINGLE_AGENT].naming.vocabularies:
        warnings.append(f"{', '.join(words)} are written as numbers; `datasets show --json` has their vocabularies.")
    for warning in warnings:
        warn(warning)
    return path.resolve()


def _require_room(dataset: Dataset, path: Path, format: str) -> None:
    """HDF5 crashes the process when its disk fills up. D4RL's layout holds each observation twice."""
    beside = dataset.decoded_bytes if format == "d4rl" else _BYTES_PER_MINARI_EPISODE * len(dataset.index)
    if (needed := dataset.decoded_bytes + beside + _SPARE_BYTES) > (free := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"{path} needs up to {needed / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB left. "
            "Free some room, or choose another place."
        )
