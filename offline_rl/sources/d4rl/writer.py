"""A dataset as an HDF5 file in D4RL's layout."""

from pathlib import Path
from urllib.parse import unquote

import h5py
import numpy as np
from gymnasium.spaces import Box

from offline_rl.episodes.block import TERMINATED, EpisodeBlock
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import Array, describe
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.fs.atomic import staged_file
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.reader import read_together

_KEYS = {"obs": "observations", "action": "actions", "reward": "rewards", "action_logp": "infos/action_log_probs"}


def write_d4rl(dataset: Dataset, path: Path) -> list[str]:
    spaces, counts = dataset.spaces[SINGLE_AGENT], dataset.manifest.statistics
    if list(spaces.columns()) != ["obs", "action"]:
        raise InputError(
            f"D4RL's layout is flat, but the spaces are {describe(spaces.observation)} and {describe(spaces.action)}. "
            "Export as minari."
        )
    has_successors, start = counts.steps_without_successor == 0, 0
    filled: dict[str, int] = {}
    with staged_file(path) as staging, h5py.File(staging, "w") as file:
        # Actions of 0.0 and 1.0, or a few of many choices, would otherwise come back as another kind.
        file.attrs["discrete_action"] = not isinstance(spaces.action, Box)
        for units in dataset.units_by_file():
            block = read_together(units)
            for key, values in _arrays(block, has_successors).items():
                if key not in file:
                    file.create_dataset(key, (counts.steps, *values.shape[1:]), values.dtype)
                if (file[key].dtype, file[key].shape[1:]) == (values.dtype, values.shape[1:]):
                    file[key][start : start + len(values)] = values
                    filled[key] = filled.get(key, 0) + len(values)
            start += int(block.lengths.sum())
        for key in (key for key, rows in filled.items() if rows < counts.steps):
            del file[key]
        stored = {name for own in dataset.manifest.files for name in own.columns} - {"env_step"}
        left_out = sorted(name for name in stored if _key(name) not in file)

    warnings = [f"These columns are not numbers at every step, and were left out: {listing(left_out)}."] * bool(
        left_out
    )
    if not has_successors:
        warnings.append("Some episodes' final observations are unknown, so there is no 'next_observations' array.")
    if unfinished := counts.ends["unfinished"]:
        warnings.append(f"{unfinished:,} unfinished episodes end in a timeout flag, as the layout has no other.")
    return warnings


def _key(column: str) -> str:
    kind, _, rest = column.partition(".")
    return _KEYS.get(column) or "/".join(
        ["infos", *map(unquote, rest.split("."))] if kind == "info" else ["infos", rest or kind]
    )


def _arrays(block: EpisodeBlock, has_successors: bool) -> dict[str, Array]:
    steps = np.flatnonzero(block.columns["env_step"].present)
    arrays = {
        _key(name): column.values[steps]
        for name, column in block.columns.items()
        if name != "env_step" and column.values.dtype != object and column.present[steps].all()
    }
    if has_successors:
        # After a terminal step the observation may be unknown. Nothing bootstraps from it.
        arrays["next_observations"] = block.columns["obs"].values[steps + block.observed[steps + 1]]
    last = block.step[steps] == block.lengths[block.trajectory[steps]] - 1
    terminated = (block.ends == TERMINATED)[block.trajectory[steps]]
    return arrays | {"terminals": last & terminated, "timeouts": last & ~terminated}
