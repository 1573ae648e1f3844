"""Writes a dataset out in another tool's format."""

import shutil
from pathlib import Path
from typing import Literal, get_args

from offline_rl.cures import cure
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.errors import InputError, suggestion, warn
from offline_rl.registry.datasets import Reference, open_dataset
from offline_rl.sources.d4rl.writer import write_d4rl
from offline_rl.sources.lerobot.writer import write_lerobot
from offline_rl.sources.minari.writer import minari_location, write_minari
from offline_rl.storage.dataset import Dataset

ExportFormat = Literal["minari", "d4rl", "lerobot"]

_BYTES_PER_MINARI_EPISODE = 32_000
_SPARE_BYTES = 2**20
_FILE_SUFFIXES = (".csv", ".json", ".jsonl", ".npz", ".parquet", ".zip", ".h5", ".hdf5")


def export_dataset(
    dataset: Reference, out: Path | str, *, format: ExportFormat | None = None, fps: int | None = None
) -> Path:
    """Writes a dataset in the format of D4RL, Minari or LeRobot.

    `out` is an HDF5 file for `d4rl`, a folder or `minari://ID` for `minari`, and a folder for `lerobot`. It must not
    exist yet. `fps` is the frame rate that LeRobot needs: by default the source's own, or 30.

    The format is inferred from `out` when not given. What the format cannot hold is named in a warning.
    """
    opened = open_dataset(dataset)
    suffix = Path(out).suffix.lower()
    out_format = format or ("d4rl" if suffix in (".h5", ".hdf5") else "minari")
    if out_format not in get_args(ExportFormat):
        raise InputError(f"Cannot export as {out_format!r}. {suggestion(out_format, get_args(ExportFormat))}")
    if fps is not None and (out_format != "lerobot" or fps <= 0):
        raise InputError(f"{cure(fps=...)} is a number above 0, and only for {cure(format='lerobot')}.")
    is_uri = "://" in (str(out).removeprefix("minari://") if out_format == "minari" else str(out))
    if is_uri or (suffix in _FILE_SUFFIXES and out_format != "d4rl"):
        raise InputError(
            f"Cannot export to {out}. Name a local FILE.hdf5 for d4rl, a local folder or minari://ID for minari, and a "
            "local folder for lerobot."
        )
    if list(opened.spaces) != [SINGLE_AGENT]:
        raise InputError(
            f"{opened.reference} has several agents, and the {out_format} format holds one. Use to_pandas()."
        )
    if out_format == "minari":
        path, minari_id = minari_location(str(out), opened)
    else:
        path, minari_id = Path(out).expanduser().absolute(), ""
    if path.exists() and (path.is_file() or out_format == "d4rl" or any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another place.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if out_format != "lerobot":
            _require_disk_space(opened, path, out_format)
        if out_format == "lerobot":
            warnings = write_lerobot(opened, path, fps)
        else:
            warnings = write_minari(opened, path, minari_id) if out_format == "minari" else write_d4rl(opened, path)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    naming = opened.spaces[SINGLE_AGENT].naming
    as_words = naming.observed_vocabularies() if out_format == "lerobot" else {}
    if vocabularies := [name for name in naming.vocabularies if name not in (*as_words, *naming.numeric)]:
        warnings.append(
            f"{', '.join(vocabularies)} are written as indices; the dataset's summary has their vocabularies."
        )
    for warning in warnings:
        warn(warning)
    return path.resolve()


def _require_disk_space(dataset: Dataset, path: Path, format: str) -> None:
    """Checked in advance, because HDF5 crashes the process when its disk fills up."""
    # D4RL's layout holds each observation twice.
    overhead = dataset.decoded_bytes if format == "d4rl" else _BYTES_PER_MINARI_EPISODE * len(dataset.index)
    needed = dataset.decoded_bytes + overhead + _SPARE_BYTES
    free = shutil.disk_usage(path.parent).free
    if needed > free:
        raise InputError(
            f"{path} needs up to {needed / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB left. "
            "Free some room, or choose another place."
        )
