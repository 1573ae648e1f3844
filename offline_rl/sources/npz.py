"""NumPy archives: with D4RL's keys or their usual spellings, stable-baselines', or imitation's."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import SourceFile
from offline_rl.sources.flat import read_flat
from offline_rl.sources.limits import check_expansion
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.spellings import SPELLINGS, with_usual_names
from offline_rl.storage.source import Source


def read_npz(file: SourceFile, options: ImportOptions) -> Source:
    name = file.name
    arrays, pickled = _load(file.path, name, options.max_expansion)
    arrays = with_usual_names(arrays)
    if needed := [key for key in pickled if key in SPELLINGS or any(key in own for own in SPELLINGS.values())]:
        raise InputError(f"{name}: {needed[0]!r} is a pickle, which could run code. Save it as an array of numbers.")
    if "indices" in arrays and {"observations", "actions", "terminals"} <= arrays.keys():
        arrays = _from_split_points(arrays, name)
    source = read_flat(arrays, name, options)
    skipped = [f"These arrays are pickles, and were left out unread: {listing(pickled)}."] if pickled else []
    return replace(source, origin={"format": "npz"}, warnings=source.warnings + skipped)


def _load(path: Path, name: str, max_expansion: int) -> tuple[dict[str, Array], list[str]]:
    arrays, pickled = {}, []
    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(name, path.stat().st_size, sum(own.file_size for own in archive.filelist), max_expansion)
            for member in archive.filelist:
                key = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    try:
                        arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
                    except ValueError as error:
                        if "allow_pickle" not in str(error):
                            raise
                        pickled.append(key)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{name} is cut off, damaged or no npz file ({error}). Copy it again.") from None
    return arrays, pickled


def _from_split_points(arrays: dict[str, Array], name: str) -> dict[str, Array]:
    """imitation keeps T + 1 observations and one terminal flag per episode, and where to split the steps."""
    observations, terminated = arrays.pop("observations"), arrays.pop("terminals").ravel()
    steps = len(arrays["actions"])
    stops = np.append(arrays.pop("indices").ravel(), steps).astype(np.int64)
    lengths = np.diff(stops, prepend=0)
    if len(observations) != steps + len(stops) or len(terminated) != len(stops) or (lengths < 1).any():
        raise InputError(f"{name}: 'indices' does not split {steps:,} actions and {len(observations):,} observations.")
    rows = np.arange(steps) + np.repeat(np.arange(len(stops)), lengths)
    terminals, timeouts = np.zeros((2, steps), bool)
    terminals[stops - 1], timeouts[stops - 1] = terminated, True
    rest = {"observations": observations[rows], "next_observations": observations[rows + 1]}
    return arrays | rest | {"terminals": terminals, "timeouts": timeouts}
