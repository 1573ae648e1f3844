"""Turns terminal and timeout flags into episode boundaries."""

import numpy as np

from offline_rl.cures import cure
from offline_rl.episodes.block import TERMINATED, TRUNCATED, UNFINISHED
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate
from offline_rl.sources.options import BoundaryRule
from offline_rl.storage.warning_counts import WarningCounts

NEXT_OBS_MISMATCH = (
    "Rows with no end flag whose next observation differs from the following row's observation: {}. "
    "An episode ends at each, as unfinished."
)
_RUN_OF_TERMINALS = (
    "Terminals that directly follow another, each of which makes a one-step episode: {}. If a run of terminals marks "
    f"one end, pass {cure(boundaries='last-terminal')}; if it ends nothing, {cure(boundaries='timeouts')}."
)


def flagged_ends(
    terminals: Array,
    timeouts: Array,
    continues: Array,
    rule: BoundaryRule,
    warning_counts: WarningCounts,
    locate: Locate,
) -> Array:
    """Which rows end an episode. `continues` says whether the following row could belong to the same one."""
    run_goes_on = terminals & ~timeouts & continues & np.roll(terminals, -1)
    if rule == "any" and not terminals.all():
        warning_counts.add_rows(_RUN_OF_TERMINALS, np.roll(run_goes_on, 1), locate)
    flagged = timeouts.copy()
    if rule == "any":
        flagged |= terminals
    elif rule == "last-terminal":
        flagged |= terminals & ~run_goes_on
    return flagged


def end_kinds(terminals: Array, timeouts: Array) -> Array:
    """Returns each episode's end code, from the flags of its last step."""
    return np.where(terminals, TERMINATED, np.where(timeouts, TRUNCATED, UNFINISHED))
