"""What a server needs from the library besides its top-level names. The REST service imports nothing else."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from offline_rl.allow_lists import Restrictions, restrict
from offline_rl.config.job_yaml import dump_job as dump_job
from offline_rl.config.job_yaml import parse_yaml as parse_yaml
from offline_rl.cures import cures_in as cures_in
from offline_rl.cures import split_at_cures as split_at_cures
from offline_rl.distributed.cpu_limit import limit_torch_threads
from offline_rl.distributed.cpu_limit import usable_cpus as usable_cpus
from offline_rl.errors import describe_error
from offline_rl.formatting import duration as duration
from offline_rl.formatting import number as format_number
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.progress import ProgressState as ProgressState
from offline_rl.progress import progress_saved_to as progress_saved_to
from offline_rl.registry.database import Tables
from offline_rl.registry.dependents import dependents_of_run as dependents_of_run
from offline_rl.registry.dependents import dependents_of_version as dependents_of_version
from offline_rl.registry.home import folder_at as folder_at
from offline_rl.registry.home import home_folder, storage_folder
from offline_rl.registry.home import location_of as location_of
from offline_rl.registry.run_queries import RunEntry as RunEntry
from offline_rl.registry.run_queries import RunOrder as RunOrder
from offline_rl.registry.run_queries import check_run_name as check_run_name
from offline_rl.registry.run_queries import datasets_of_runs as datasets_of_runs
from offline_rl.registry.run_queries import ids_ever_used as ids_ever_used
from offline_rl.registry.run_queries import run_at as run_at
from offline_rl.registry.run_queries import run_with_id as run_with_id
from offline_rl.registry.run_queries import save_runs as save_runs
from offline_rl.registry.run_queries import set_run_status as set_run_status
from offline_rl.registry.version_queries import NAME
from offline_rl.reports import fragments as fragments
from offline_rl.runs.catalogue import run_entries as run_entries
from offline_rl.runs.deletion import delete_entry as delete_entry
from offline_rl.runs.live import live_metrics as live_metrics
from offline_rl.runs.live import progress_file as progress_file
from offline_rl.runs.registration import refreshed as refreshed
from offline_rl.runs.registration import register_stored_runs as register_stored_runs
from offline_rl.runs.run import POLICY_FILES as POLICY_FILES
from offline_rl.secret_redaction import hide_in_document as hide_in_document
from offline_rl.settings_base import explain as explain
from offline_rl.settings_base import problem_text as problem_text
from offline_rl.sources.allowed_roots import check_source
from offline_rl.sources.options import ROLES as ROLES
from offline_rl.sources.options import ImportOptions

if TYPE_CHECKING:
    from offline_rl.policy.serving import ServedPolicy
    from offline_rl.storage.dataset import Dataset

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


def allowed_roots() -> list[str]:
    """The folders and URI prefixes that `restrict` lets sources come from. Empty if it has not been called."""
    restrictions = Restrictions.in_force()
    return [] if restrictions is None else restrictions.roots


def suitable_algorithms(dataset: "Dataset") -> dict[str, str]:
    """What each algorithm that fits the dataset is for, by its name."""
    from offline_rl.training import algorithm_choice

    return algorithm_choice.suitable_algorithms(dataset)


def serve_policy(folder: AnyPath, allow: Collection[str]) -> "ServedPolicy":
    """Loads a promoted policy, to answer rows of JSON."""
    from offline_rl.policy.serving import ServedPolicy

    limit_torch_threads()
    return ServedPolicy(folder, allow)


def algorithm_names() -> list[str]:
    """The names of the built-in algorithms."""
    # Imported lazily: the algorithms need torch, and most of a server's processes do not.
    from offline_rl.algorithms.catalogue import NAMES

    return list(NAMES)
