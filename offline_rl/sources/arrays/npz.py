"""Loads NumPy archives without their pickles."""

import zipfile
import zlib

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.size_limits import check_expansion
from offline_rl.sources.tables.roles import role_of


def load_npz(file: SourceFile, options: ImportOptions) -> tuple[dict[str, Array], list[str]]:
    """Returns the arrays by name, and warnings."""
    arrays, pickled = {}, []
    try:
        with zipfile.ZipFile(file.path) as archive:
            expanded = sum(member.file_size for member in archive.filelist)
            check_expansion(file.name, file.path.stat().st_size, expanded, options.max_expansion)
            for member in archive.filelist:
                key = member.filename.removesuffix(".npy")
                with archive.open(member) as stream:
                    try:
                        arrays[key] = np.lib.format.read_array(stream, allow_pickle=False)
                    except ValueError as error:
                        if "allow_pickle" not in str(error):
                            raise
                        pickled.append(key)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{file.name} is cut off, damaged or no npz file ({error}). Copy it again.") from None
    filled_roles = {role_of(key, options.columns) for key in arrays} | {None}
    if needed := [key for key in pickled if role_of(key, options.columns) not in filled_roles]:
        raise InputError(
            f"{file.name}: {needed[0]!r} is a pickle, which could run code. Save it as an array of numbers."
        )
    warnings = [f"These arrays are pickles, and were left out unread: {listing(pickled)}."] if pickled else []
    return arrays, warnings
