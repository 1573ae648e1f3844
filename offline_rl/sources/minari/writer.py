"""A dataset in Minari's HDF5 storage, written through the minari package. Images stay lossless."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from offline_rl.episodes.environments import WRAPPERS
from offline_rl.episodes.episode import SINGLE_AGENT, Episode
from offline_rl.episodes.infos import info_leaves
from offline_rl.episodes.spaces import map_values, to_leaves
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.fs.atomic import staged_folder
from offline_rl.sources.minari.reader import INVENTED_OBSERVATION, local_folder
from offline_rl.storage.dataset import Dataset

_EPISODES_PER_WRITE = 100


def minari_location(out: str, dataset: Dataset) -> tuple[Path, str]:
    """The folder, and the id that Minari will know the dataset by."""
    if out.startswith("minari://"):
        return local_folder(out.removeprefix("minari://")), out.removeprefix("minari://")
    folder = Path(out).expanduser().absolute()
    name = re.sub(r"[^\w-]", "-", folder.name)
    return folder, name if re.search(r"\w-v\d+$", name) else f"{name}-v{dataset.version or 0}"


def write_minari(dataset: Dataset, folder: Path, minari_id: str) -> list[str]:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    spaces, manifest = dataset.spaces[SINGLE_AGENT], dataset.manifest
    if dataset.index["return"].null_count:
        raise InputError(f"Minari needs rewards, which {dataset.reference} lacks. Export as d4rl.")
    unstorable = [name for name in spaces.columns() if "/" in name or "%2E" in name.split(".") or "" in name.split(".")]
    if unstorable:
        raise InputError(f"Minari's storage cannot hold the key of {unstorable[0]!r}.")
    metadata = {"dataset_id": minari_id, "minari_version": minari.__version__} | _env_spec(dataset)
    if manifest.reference_scores is not None:
        metadata |= {
            "ref_min_score": manifest.reference_scores.random,
            "ref_max_score": manifest.reference_scores.expert,
        }
    stored_columns = {name for file in manifest.files for name in file.columns}
    left_out = {name for name in stored_columns if name.startswith(("extra.", "action_"))}
    if not stored_columns.isdisjoint({"info.action_mask", "obs.action_mask"}):
        left_out.discard("action_mask")

    warnings = []
    action_space, episodes = spaces.action, dataset.episodes()
    if spaces.naming.numeric:
        levels = np.array(spaces.naming.values_of("action"), float)[:, None]
        action_space = Box(levels.min(), levels.max(), (1,), np.float64)
        episodes = (
            replace(episode, actions=levels[episode.actions]) for episode in episodes if isinstance(episode, Episode)
        )
        warnings.append("Minari has no space for a choice among numbers, so the actions are their values in a Box.")

    with staged_folder(folder) as staging:
        storage = MinariStorage.new(staging / "data", spaces.observation, action_space, jpeg_encoding=False)
        written, invented = 0, 0
        while batch := [episode for episode in islice(episodes, _EPISODES_PER_WRITE) if isinstance(episode, Episode)]:
            lacks_final = [
                len(next(iter(to_leaves(spaces.observation, episode.observations, "").values()))) == len(episode)
                for episode in batch
            ]
            storage.update_episodes(
                [_to_minari_buffer(episode, lacks, left_out) for episode, lacks in zip(batch, lacks_final, strict=True)]
            )
            marked = [written + index for index, lacks in enumerate(lacks_final) if lacks]
            storage.update_episode_metadata([{INVENTED_OBSERVATION: True}] * len(marked), marked)
            written += len(batch)
            invented += len(marked)
        storage.update_metadata(metadata)

    if left_out:
        warnings.append(f"Minari has no place for these columns, so they were left out: {listing(sorted(left_out))}.")
    if invented:
        warnings.append(
            f"{invented:,} episodes have no final observation, which Minari needs. Their last one is repeated, "
            f"and their metadata says {INVENTED_OBSERVATION}."
        )
    return warnings


def _env_spec(dataset: Dataset) -> dict[str, Any]:
    environment = dataset.manifest.environment
    if environment is not None and environment.id in gym.registry and WRAPPERS not in environment.args:
        arguments = dict(environment.args)
        spec = gym.spec(environment.id)
        limit = arguments.pop("max_episode_steps", spec.max_episode_steps)
        if isinstance(spec.entry_point, str):
            return {"env_spec": replace(spec, kwargs=spec.kwargs | arguments, max_episode_steps=limit).to_json()}
    imported_spec = dataset.manifest.origin.get("env_spec")
    return {"env_spec": imported_spec} if imported_spec else {}


def _to_minari_buffer(episode: Episode, lacks_final_observation: bool, left_out: set[str]) -> Any:
    from minari.data_collector import EpisodeBuffer

    observations = episode.observations
    is_last = np.arange(len(episode)) == len(episode) - 1
    if lacks_final_observation:
        observations = map_values(lambda leaf: np.concatenate([leaf, leaf[-1:]]), observations)
    seed = episode.tags.get("seed")
    return EpisodeBuffer(
        seed=seed if isinstance(seed, int) and 0 <= seed < 2**64 else None,
        observations=observations,
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=is_last & (episode.end == "terminated"),
        truncations=is_last & (episode.end == "truncated"),
        infos=_infos(episode, left_out),
    )


def _infos(episode: Episode, left_out: set[str]) -> dict[str, Any]:
    """Stacks the info keys that hold numbers of one shape at every step, and adds the others to `left_out`."""
    rows = [dict(info_leaves(info)) for info in episode.infos or ()]
    nested: dict[str, Any] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values: list[Any] = [row.get(name) for row in rows]
        if (
            "/" in name
            or not all(isinstance(value, np.ndarray | np.number | np.bool_) for value in values)
            or len({np.shape(value) for value in values}) > 1
        ):
            left_out.add(name)
            continue
        *parents, key = map(unquote, name.split(".")[1:])
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = np.array(values)
    return nested
