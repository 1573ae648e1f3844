"""Finds the episodes of a mixed-in dataset that the job holds out of its own dataset."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from offline_rl.episodes.space_merging import merged_spaces
from offline_rl.episodes.spaces import AgentSpaces, Array, to_leaves
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.holdout import seen_in, trajectory_keys
from offline_rl.evaluation.off_policy.training_overlap import Hashes, repeated_steps, repeated_trajectories, row_hashes
from offline_rl.learning.supervised import CPU
from offline_rl.loading.data_spec import describe_data
from offline_rl.loading.episode_selection import EpisodeSelection
from offline_rl.loading.piece_fitting import fit_pieces
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes


def trainable_rows(mixed: Dataset, dataset: Dataset, held_out: Array, memory: int) -> Array:
    """A mask of the rows of `mixed`'s index whose episodes do not repeat the `held_out` rows of `dataset`."""
    if not held_out.any():
        return np.ones(len(mixed.index), bool)
    repeats = np.zeros(len(mixed.index), bool)
    for agents in _alike_agents(dataset, mixed):
        try:
            spaces = merged_spaces(dataset.spaces[agents[0]], mixed.spaces[agents[0]])
        except InputError:
            # Training refuses such a mix, unless these agents are frozen.
            continue
        own_rows, rows = (pc.is_in(source.index["agent"], pa.array(agents)).to_numpy() for source in (dataset, mixed))
        own_hashes = _step_hashes(dataset, own_rows, agents, spaces, memory)
        held_out_steps = np.repeat(held_out[own_rows], _lengths(dataset, own_rows))
        repeated = repeated_steps(_step_hashes(mixed, rows, agents, spaces, memory), own_hashes, held_out_steps)
        repeats[rows] = repeated_trajectories(repeated, _lengths(mixed, rows))
    # Short categorical episodes cannot be recognised by their content alone, but a subset keeps their ids.
    if seen_in(mixed.index, dataset.index):
        repeats |= pc.is_in(trajectory_keys(mixed.index), trajectory_keys(dataset.index).filter(held_out)).to_numpy()
    episodes = codes(mixed.index["episode_id"])
    return np.asarray(np.bincount(episodes, repeats) == 0)[episodes]


def _alike_agents(dataset: Dataset, mixed: Dataset) -> list[list[str]]:
    groups: dict[tuple[int, int], list[str]] = {}
    for agent, space_id in dataset.manifest.agents.items():
        groups.setdefault((space_id, mixed.manifest.agents[agent]), []).append(agent)
    return list(groups.values())


def _lengths(dataset: Dataset, rows: Array) -> Array:
    return np.asarray(dataset.index["length"].to_numpy()[rows])


def _step_hashes(dataset: Dataset, rows: Array, agents: Sequence[str], spaces: AgentSpaces, memory: int) -> Hashes:
    """[steps]: a hash of each step's observation and action. It needs no policy, since there is none yet."""
    spec = describe_data(
        dataset,
        connectors=None,
        agents=agents,
        discount=1,
        sequences=None,
        look_back=0,
        one_hot_up_to=None,
        engine="local",
        memory=memory,
        selection=EpisodeSelection(rows, spaces, numbered=True),
    )
    lengths = _lengths(dataset, rows)
    starts = np.cumsum(lengths) - lengths
    hashes = np.zeros(lengths.sum(), np.uint64)
    for window in fit_pieces(spec, CPU).every_step(stages=0):
        columns, acted = window.columns, window["acted"]
        leaves = to_leaves(spaces.observation, columns["obs"], "obs")
        leaves |= to_leaves(spaces.action, columns["action"], "action")
        values = torch.cat([leaf[acted].reshape(int(acted.sum()), -1).float() for leaf in leaves.values()], dim=1)
        steps = starts[columns["trajectory"][acted].long().numpy()] + columns["step"][acted].numpy()
        hashes[steps] = row_hashes(values.numpy())
    return hashes
