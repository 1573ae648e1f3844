"""Whether a source lies under the roots to which this process is restricted."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from offline_rl.errors import InputError, NotAllowed
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.restrictions import Restrictions

_CATALOGUES = ("d4rl", "minari")


def check_source(source: AnyPath | str) -> None:
    """Refuses a source that `restrict` rules out, without saying whether it exists. Its files are checked later."""
    if (limits := Restrictions.in_force()) is None:
        return
    text = str(source)
    scheme, is_uri, _ = text.partition("://")
    if is_uri and scheme != "file":
        allowed = any(_has_prefix(text, root) for root in limits.roots if "://" in root)
    else:
        allowed = _stays_inside(source, limits)
    if not allowed:
        raise NotAllowed(f"This server may not read {text}. Upload the data, or have it started with --allow-root.")


def check_files(source: object, files: Iterable[Path]) -> None:
    """Any file of an allowed folder may be a link to somewhere else."""
    if (limits := Restrictions.in_force()) is not None and not all(_is_inside(own, limits) for own in files):
        raise NotAllowed(f"{source} holds a link to a place that this server may not read. Remove the link.")


def _stays_inside(source: AnyPath | str, limits: Restrictions) -> bool:
    """On the way too: whether a path that leaves and comes back can be read would show what exists outside."""
    try:
        path = Path(str(locate(source)))
    except InputError:
        return False
    turns = [Path(*path.parts[:at]) for at, part in enumerate(path.parts) if part == ".."]
    # After a wildcard, there is no telling where `..` leads.
    return all(glob.escape(str(own)) == str(own) for own in turns) and all(
        _is_inside(own, limits) for own in [*turns, path]
    )


def _is_inside(path: Path, limits: Restrictions) -> bool:
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(root) for root in limits.roots if "://" not in root)


def _has_prefix(uri: str, root: str) -> bool:
    """By whole segments. The query can name another server, so it must be the root's own."""
    (address, _, query), (prefix, _, allowed_query) = uri.partition("?"), root.partition("?")
    if query != allowed_query or not {".", ".."}.isdisjoint(address.replace("\\", "/").split("/")):
        return False
    if prefix in (f"{scheme}://" for scheme in _CATALOGUES):
        return address.startswith(prefix)
    return f"{address}/".startswith(f"{prefix.rstrip('/')}/") and not prefix.endswith("://")
