"""Finds a robot dataset in a folder or a zip, and hands it to its format's reader."""

import glob
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.allowed_roots import paths_below
from offline_rl.sources.files import VIDEO_SUFFIXES, SourceFile
from offline_rl.sources.imported_files import Record
from offline_rl.sources.lerobot.metadata import INFO
from offline_rl.sources.lerobot.reader import open_lerobot
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.rlds.reader import FEATURES, open_rlds
from offline_rl.sources.robomimic import is_robomimic, open_robomimic
from offline_rl.sources.robots.folder import DatasetFolder, leads_outside
from offline_rl.sources.robots.reader import ROBOT_OPTIONS, read_recording
from offline_rl.sources.size_limits import check_expansion
from offline_rl.sources.tables.reader import Workspace
from offline_rl.sources.zarr_buffers.reader import EPISODE_ENDS, open_zarr
from offline_rl.storage.source_interface import Source

FOLDER_FORMATS = ("lerobot", "rlds", "zarr")
_MARKERS = {"lerobot": INFO, "rlds": FEATURES, "zarr": EPISODE_ENDS}
_SIGNATURES = {"lerobot": rb'"codebase_version"|^version https://git-lfs', "rlds": rb"tensorflow_datasets\."}
"""Other tools have files with the markers' names too."""
_HEAD_BYTES = 2**20
_MAX_DEPTH = 3
_READERS = {"lerobot": open_lerobot, "rlds": open_rlds, "zarr": open_zarr}
_TITLES = {"lerobot": "LeRobot datasets", "rlds": "RLDS datasets", "zarr": "zarr replay buffers"}
_ZIP_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)

Check = Callable[[Iterable[Path]], None]


def find_robot_dataset(
    path: Path, name_of: Callable[[Path], str], check: Check, options: ImportOptions, scratch: Path
) -> tuple[str, DatasetFolder] | None:
    """The format and folder of the one dataset that a path is or holds, unpacked if it is in a zip."""
    if options.format not in (None, *FOLDER_FORMATS):
        return None
    candidates = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]  # noqa: PTH207
    check(candidates)
    found = [dataset for candidate in candidates for dataset in _datasets_at(candidate, check)]
    if options.format is not None:
        found = [dataset for dataset in found if dataset[0] == options.format]
        if not found and candidates:
            raise InputError(f"{name_of(path)} has no {_MARKERS[options.format]}, so it is not {options.format}.")
    if not found:
        return None
    names = [f"{name_of(location)}/{inner}".rstrip("/") for _, location, inner in found]
    if len(found) > 1:
        raise InputError(
            f"{name_of(path)} holds several datasets: {listing(names, 5)}. Import one, and add the others with "
            f"{cure(append=True)}."
        )
    ((format, location, inner),) = found
    folder = DatasetFolder(location.absolute(), names[0], f"{name_of(location.absolute())}/{inner}".rstrip("/"))
    beside = [
        sibling.name
        for entry in (location, *location.parents)
        if entry != path and entry.is_relative_to(path)
        for sibling in sorted(entry.parent.iterdir())
        if sibling != entry
    ]
    if location.is_dir():
        check(paths_below(location))
        return format, replace(folder, beside=beside)
    beside += _unzip(location, inner, scratch / "dataset", name_of(location), options)
    return format, replace(folder, path=scratch / "dataset", archive_bytes=location.stat().st_size, beside=beside)


def read_robot_folder(
    format: str, folder: DatasetFolder, options: ImportOptions, workspace: Workspace, imported: Sequence[Record]
) -> Source | None:
    # A chunk that a zarr array lacks reads as its fill value, which is a placeholder of a kind.
    keeps_fill_values = format == "zarr" and options.placeholders == "keep"
    options.refuse_all_but([*ROBOT_OPTIONS, *(["placeholders"] if keeps_fill_values else [])], _TITLES[format])
    workspace.runner.paths.append(folder.path)
    return read_recording(_READERS[format](folder, options), options, replace(workspace, source=folder.name), imported)


def are_robomimic(files: Sequence[SourceFile], options: ImportOptions) -> bool:
    if options.format not in (None, "robomimic"):
        return False
    others = [file for file in files if not is_robomimic(file)]
    if others and (options.format is not None or len(others) < len(files)):
        raise InputError(
            f"{others[0].name} has no groups data/demo_N, so it cannot be read with robomimic's or Isaac Lab's files. "
            "Choose those with a glob."
        )
    return bool(files) and not others


def read_robomimic(
    files: Sequence[SourceFile], options: ImportOptions, workspace: Workspace, imported: Sequence[Record]
) -> Source | None:
    options.refuse_all_but(ROBOT_OPTIONS, "robomimic's and Isaac Lab's files")
    return read_recording(open_robomimic(files, options), options, workspace, imported)


def _datasets_at(path: Path, check: Check) -> list[tuple[str, Path, str]]:
    """Each dataset's format, its folder or zip, and its folder within that zip."""
    if path.is_file():
        for format, marker in _MARKERS.items():
            if path.absolute().match(marker) and _is_marker(format, path):
                return [(format, path.absolute().parents[marker.count("/")], "")]
        return _datasets_in_zip(path)
    found: list[tuple[str, Path, str]] = []
    level = [path]
    for _ in range(_MAX_DEPTH + 1):
        check(level)
        deeper = []
        for folder in level:
            markers = {format: folder / marker for format, marker in _MARKERS.items() if (folder / marker).exists()}
            check(markers.values())
            if formats := [format for format, marker in markers.items() if _is_marker(format, marker)]:
                found.append((formats[0], folder, ""))
                continue
            children = sorted(child for child in folder.glob("*") if not child.name.startswith((".", "_")))
            archives = [child for child in children if child.suffix == ".zip" and child.is_file()]
            check(archives)
            found += [dataset for archive in archives for dataset in _datasets_in_zip(archive)]
            deeper += [child for child in children if child.is_dir()]
        level = deeper
    return found


def _is_marker(format: str, path: Path) -> bool:
    if format not in _SIGNATURES or not path.is_file():
        return format not in _SIGNATURES and path.is_dir()
    with path.open("rb") as file:
        return re.search(_SIGNATURES[format], file.read(_HEAD_BYTES)) is not None


def _datasets_in_zip(path: Path) -> list[tuple[str, Path, str]]:
    """A zip that cannot be read has none. It is refused later, as any other is."""
    roots = {}
    try:
        with path.open("rb") as file:
            if file.read(4) != b"PK\x03\x04":
                return []
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                for format, marker in _MARKERS.items():
                    root, is_there, rest = f"/{name}".rpartition(f"/{marker}")
                    if not is_there or "__MACOSX" in root:
                        continue
                    if format in _SIGNATURES and not rest:
                        with archive.open(name) as member:
                            if re.search(_SIGNATURES[format], member.read(_HEAD_BYTES)):
                                roots[root.lstrip("/")] = format
                    elif format not in _SIGNATURES and rest.startswith("/"):
                        roots[root.lstrip("/")] = format
    except _ZIP_ERRORS:
        return []
    return [(format, path, root) for root, format in roots.items()]


def _unzip(path: Path, root: str, target: Path, name: str, options: ImportOptions) -> list[str]:
    """Unpacks one folder, and returns the names of the other files.

    Links become plain files. Of members with one name the last wins, which is how zarr updates a zip.
    """
    prefix = f"{root}/" if root else ""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [
                member
                for member in archive.filelist
                if member.filename.startswith(prefix)
                and not member.is_dir()
                and (options.video or PurePosixPath(member.filename).suffix not in VIDEO_SUFFIXES)
            ]
            expanded = sum(member.file_size for member in members)
            check_expansion(name, path.stat().st_size, expanded, options.max_expansion)
            for member in members:
                relative = member.filename.removeprefix(prefix)
                if leads_outside(relative):
                    raise InputError(f"{name} has the member {member.filename!r}, which leads outside it. Remove that.")
                (target / relative).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as stream, (target / relative).open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
            return [other for other in archive.namelist() if not (other.startswith(prefix) or other.endswith("/"))]
    except _ZIP_ERRORS as error:
        raise InputError(f"{name} is cut off, damaged or unreadable ({error}). Copy it again.") from None
