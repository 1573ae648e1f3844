"""What a server needs from the library besides its top-level names. The REST service imports nothing else."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from offline_rl.allow_lists import restrict
from offline_rl.errors import describe_error
from offline_rl.formatting import number as format_number
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.registry.database import Tables
from offline_rl.registry.home import home_folder, storage_folder
from offline_rl.registry.version_queries import NAME
from offline_rl.sources.allowed_roots import check_source
from offline_rl.sources.options import ImportOptions

if TYPE_CHECKING:
    from offline_rl.policy.serving import ServedPolicy

# These are public. Any other name here is for the service alone.
__all__ = [
    "ImportOptions",
    "Tables",
    "algorithm_names",
    "check_source",
    "dataset_name_pattern",
    "describe_error",
    "format_number",
    "home_folder",
    "locate",
    "restrict",
    "storage_folder",
]


def dataset_name_pattern() -> str:
    """The regular expression that a dataset's name must match."""
    return NAME.pattern


def serve_policy(folder: AnyPath, allow: Collection[str]) -> "ServedPolicy":
    """Loads a promoted policy, to answer rows of JSON."""
    from offline_rl.policy.serving import ServedPolicy

    return ServedPolicy(folder, allow)


def algorithm_names() -> list[str]:
    """The names of the built-in algorithms."""
    # Imported lazily: the algorithms need torch, and most of a server's processes do not.
    from offline_rl.algorithms.catalogue import NAMES

    return list(NAMES)
