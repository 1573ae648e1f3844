"""Where rows of steps are cut into episodes."""

import numpy as np

from offline_rl.episodes.block import TERMINATED, TRUNCATED, UNFINISHED
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate
from offline_rl.sources.options import BoundaryRule
from offline_rl.storage.warning_counts import WarningCounts

DIFFERENT_SUCCESSOR = (
    "Rows with no end flag whose next observation differs from the following row's observation: {}. "
    "An episode ends at each, as unfinished."
)
_RUN_OF_TERMINALS = (
    "Terminals that directly follow another, each of which makes a one-step episode: {}. If a run of terminals marks "
    "one end, pass --boundaries last-terminal; if it ends nothing, --boundaries timeouts."
)


def flagged_ends(
    terminals: Array, timeouts: Array, continues: Array, rule: BoundaryRule, notes: WarningCounts, locate: Locate
) -> Array:
    """Which rows end an episode. `continues` says whether the following row could belong to the same one."""
    run_goes_on = terminals & ~timeouts & continues & np.roll(terminals, -1)
    if rule == "any" and not terminals.all():
        notes.add_rows(_RUN_OF_TERMINALS, np.roll(run_goes_on, 1), locate)
    flagged: Array = timeouts | {"any": terminals, "last-terminal": terminals & ~run_goes_on, "timeouts": False}[rule]
    return flagged


def end_kinds(terminals: Array, timeouts: Array) -> Array:
    """From the flags of each episode's last step."""
    return np.where(terminals, TERMINATED, np.where(timeouts, TRUNCATED, UNFINISHED))
