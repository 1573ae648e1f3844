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
    spaces, statistics = dataset.spaces[SINGLE_AGENT], dataset.manifest.statistics
    if list(spaces.columns()) != ["obs", "action"]:
        raise InputError(
            f"D4RL's layout is flat, but the spaces are {describe(spaces.observation)} and {describe(spaces.action)}. "
            "Export as minari."
        )
    has_next_obs = statistics.steps_without_successor == 0
    start = 0
    rows_written: dict[str, int] = {}
    with staged_file(path) as staging, h5py.File(staging, "w") as file:
        # Actions of 0.0 and 1.0, or a few of many choices, would otherwise come back as another kind.
        # Numeric choices, such as prices, are neither kind: they are no indices.
        if not spaces.naming.numeric:
            file.attrs["discrete_action"] = not isinstance(spaces.action, Box)
        for units in dataset.units_by_file():
            block = read_together(units)
            for key, values in _arrays(block, has_next_obs).items():
                if key not in file:
                    file.create_dataset(key, (statistics.steps, *values.shape[1:]), values.dtype)
                if (file[key].dtype, file[key].shape[1:]) == (values.dtype, values.shape[1:]):
                    file[key][start : start + len(values)] = values
                    rows_written[key] = rows_written.get(key, 0) + len(values)
            start += int(block.lengths.sum())
        for key, rows in rows_written.items():
            if rows < statistics.steps:
                del file[key]
        stored_columns = {name for data_file in dataset.manifest.files for name in data_file.columns} - {"env_step"}
        left_out = sorted(name for name in stored_columns if _hdf5_key(name) not in file)

    warnings = []
    if left_out:
        warnings.append(f"These columns are not numbers at every step, and were left out: {listing(left_out)}.")
    if not has_next_obs:
        warnings.append("Some episodes' final observations are unknown, so there is no 'next_observations' array.")
    if unfinished := statistics.ends["unfinished"]:
        warnings.append(f"{unfinished:,} unfinished episodes end in a timeout flag, as the layout has no other.")
    return warnings


def _hdf5_key(column: str) -> str:
    if column in _KEYS:
        return _KEYS[column]
    kind, _, rest = column.partition(".")
    if kind == "info":
        return "/".join(["infos", *map(unquote, rest.split("."))])
    return f"infos/{rest or kind}"


def _arrays(block: EpisodeBlock, has_next_obs: bool) -> dict[str, Array]:
    steps = np.flatnonzero(block.columns["env_step"].present)
    arrays = {
        _hdf5_key(name): column.values[steps]
        for name, column in block.columns.items()
        if name != "env_step" and column.values.dtype != object and column.present[steps].all()
    }
    if block.spaces.naming.numeric:
        arrays["actions"] = np.array(block.spaces.naming.values_of("action"))[arrays["actions"]]
    if has_next_obs:
        # After a terminal step the observation may be unknown. Nothing bootstraps from it.
        arrays["next_observations"] = block.columns["obs"].values[steps + block.observed[steps + 1]]
    is_last = block.step[steps] == block.lengths[block.trajectory[steps]] - 1
    terminated = (block.ends == TERMINATED)[block.trajectory[steps]]
    return arrays | {"terminals": is_last & terminated, "timeouts": is_last & ~terminated}
