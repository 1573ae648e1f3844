"""Checks that a source lies under the roots to which this process is restricted."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from offline_rl.allow_lists import Restrictions
from offline_rl.errors import InputError, NotAllowed
from offline_rl.fs.paths import AnyPath, locate

_CATALOGUES = ("d4rl", "minari", "hf")


def check_source(source: AnyPath | str) -> None:
    """Refuses a source that `restrict` rules out, without saying whether it exists. Its files are checked later."""
    if (restrictions := Restrictions.in_force()) is None:
        return
    text = str(source)
    scheme, is_uri, _ = text.partition("://")
    if is_uri and scheme != "file":
        allowed = any(_has_prefix(text, root) for root in restrictions.roots if "://" in root)
    else:
        allowed = _stays_inside(source, restrictions)
    if not allowed:
        raise NotAllowed(
            f"This server may not read {text}. Upload the data, or ask whoever runs the server to allow that place."
        )


def check_files(source: object, files: Iterable[Path]) -> None:
    """Refuses files that resolve outside the roots: any file in an allowed folder may be a symbolic link."""
    restrictions = Restrictions.in_force()
    if restrictions is not None and not all(_is_inside(file, restrictions) for file in files):
        raise NotAllowed(f"{source} holds a link to a place that this server may not read. Remove the link.")


def paths_below(folder: Path) -> Iterator[Path]:
    """The folder and everything in it, through symbolic links. Each path is yielded before it is entered."""
    yield folder
    visited = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        yield from (Path(parent, name) for name in children + files)


def _stays_inside(source: AnyPath | str, restrictions: Restrictions) -> bool:
    """Whether the path is inside a root, also at each `..`. One that leaves and returns could probe what is outside."""
    try:
        path = Path(str(locate(source)))
    except InputError:
        return False
    before_dots = [Path(*path.parts[:index]) for index, part in enumerate(path.parts) if part == ".."]
    # After a wildcard, there is no telling where `..` leads.
    if any(glob.escape(str(prefix)) != str(prefix) for prefix in before_dots):
        return False
    return all(_is_inside(prefix, restrictions) for prefix in [*before_dots, path])


def _is_inside(path: Path, restrictions: Restrictions) -> bool:
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(root) for root in restrictions.roots if "://" not in root)


def _has_prefix(uri: str, root: str) -> bool:
    """Compares whole path segments. A query string can name another server, so it must equal the root's."""
    address, _, query = uri.partition("?")
    prefix, _, allowed_query = root.partition("?")
    if query != allowed_query or not {".", ".."}.isdisjoint(address.replace("\\", "/").split("/")):
        return False
    if prefix in (f"{scheme}://" for scheme in _CATALOGUES):
        return address.startswith(prefix)
    return f"{address}/".startswith(f"{prefix.rstrip('/')}/") and not prefix.endswith("://")
