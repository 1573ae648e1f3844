"""Whether a source lies under the roots to which this process is restricted."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from offline_rl.errors import NotAllowed
from offline_rl.restrictions import Restrictions
from offline_rl.storage.paths import AnyPath, locate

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
        path = locate(source)
        # After a wildcard, there is no telling where `..` leads.
        allowed = _is_inside(Path(str(path)), limits) and not (glob.escape(text) != text and ".." in text.split("/"))
    if not allowed:
        raise NotAllowed(f"This server may not read {text}. Upload the data, or have it started with --allow-root.")


def check_files(source: object, files: Iterable[Path]) -> None:
    """Any file of an allowed folder may be a link to somewhere else."""
    if (limits := Restrictions.in_force()) is not None and not all(_is_inside(own, limits) for own in files):
        raise NotAllowed(f"{source} holds a link to a place that this server may not read. Remove the link.")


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
