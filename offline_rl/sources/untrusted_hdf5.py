"""Opens untrusted HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from offline_rl.errors import InputError
from offline_rl.sources.size_limits import check_expansion


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, RuntimeError, KeyError) as error:
        raise InputError(f"{path} is cut off, damaged or unreadable ({error}). Copy or download it again.") from None


def checked_arrays(file: h5py.File, name: object, max_expansion: int) -> dict[str, h5py.Dataset]:
    """Returns every array by path. Refuses arrays kept in other files: a source must not choose what else is read."""
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    for key, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise InputError(f"{name}: {key!r} is a link to another file. Copy the data into this one.")
    nodes = {key: file.get(key) for key in links}
    arrays = {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}
    for key, array in arrays.items():
        if array.is_virtual or array.external:
            raise InputError(f"{name}: {key!r} is stored in another file. Copy the data into this one.")
    declared_bytes = sum((array.size or 0) * array.dtype.itemsize for array in arrays.values())
    check_expansion(name, file.id.get_filesize(), declared_bytes, max_expansion)
    return arrays
