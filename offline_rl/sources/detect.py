"""Tells a source's format from its content."""

from pathlib import Path

import h5py

from offline_rl.errors import InputError
from offline_rl.sources.flat_hdf5 import read_flat_hdf5
from offline_rl.sources.options import ImportOptions
from offline_rl.storage.source import Source


def open_source(path: Path, options: ImportOptions) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_file() or not h5py.is_hdf5(path):
        raise InputError(f"{path} is not an HDF5 file. The formats that can be imported are D4RL's and d3rlpy 1.x's.")
    return read_flat_hdf5(path, options)
