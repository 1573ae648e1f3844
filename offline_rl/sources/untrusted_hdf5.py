"""Opens untrusted HDF5 files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from offline_rl.errors import InputError
from offline_rl.sources.size_limits import check_expansion


@contextmanager
def open_hdf5(path: Path, name: object = None) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except InputError:
        raise
    # h5py raises any of these for damaged metadata, such as a name, a link or a type.
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, SystemError) as error:
        raise InputError(
            f"{name or path} is cut off, damaged or unreadable ({error}). Copy or download it again."
        ) from None


def text_names(names: Iterable[str | bytes]) -> Iterator[str]:
    """h5py gives a name that is not UTF-8 as bytes. That is refused, through `open_hdf5`."""
    for name in names:
        if isinstance(name, bytes):
            raise ValueError(f"the name {name!r} is not UTF-8")
        yield name


def checked_arrays(file: h5py.File, name: object, max_expansion: int) -> dict[str, h5py.Dataset]:
    return dict(each_checked_array(file, name, max_expansion))


def each_checked_array(file: h5py.File, name: object, max_expansion: int) -> Iterator[tuple[str, h5py.Dataset]]:
    """Yields every array by path. Refuses arrays kept in other files: a source must not choose what else is read."""
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    for key, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise InputError(f"{name}: {key!r} is a link to another file. Copy the data into this one.")
    file_bytes, declared_bytes = file.id.get_filesize(), 0
    for key in text_names(links):
        if not isinstance(array := file.get(key), h5py.Dataset):
            continue
        if array.is_virtual or array.external:
            raise InputError(f"{name}: {key!r} is stored in another file. Copy the data into this one.")
        declared_bytes += (array.size or 0) * array.dtype.itemsize
        check_expansion(name, file_bytes, declared_bytes, max_expansion)
        yield key, array
