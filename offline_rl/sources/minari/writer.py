"""A dataset in Minari's HDF5 storage, written through the minari package. Images stay lossless."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import gymnasium as gym
import numpy as np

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
    if awkward := [
        name for name in spaces.columns() if "/" in name or "%2E" in name.split(".") or "" in name.split(".")
    ]:
        raise InputError(f"Minari's storage cannot hold the key of {awkward[0]!r}.")
    metadata = {"dataset_id": minari_id, "minari_version": minari.__version__} | _env_spec(dataset)
    if manifest.reference_scores is not None:
        metadata |= {
            "ref_min_score": manifest.reference_scores.random,
            "ref_max_score": manifest.reference_scores.expert,
        }
    stored = {name for file in manifest.files for name in file.columns}
    left_out = {name for name in stored if name.startswith(("extra.", "action_"))}
    if not stored.isdisjoint({"info.action_mask", "obs.action_mask"}):
        left_out.discard("action_mask")

    with staged_folder(folder) as staging:
        storage = MinariStorage.new(staging / "data", spaces.observation, spaces.action, jpeg_encoding=False)
        episodes, written, invented = dataset.episodes(), 0, 0
        while batch := [own for own in islice(episodes, _EPISODES_PER_WRITE) if isinstance(own, Episode)]:
            unknown = [
                len(next(iter(to_leaves(spaces.observation, own.observations, "").values()))) == len(own)
                for own in batch
            ]
            storage.update_episodes([_buffer(own, flag, left_out) for own, flag in zip(batch, unknown, strict=True)])
            marked = [written + at for at, flag in enumerate(unknown) if flag]
            storage.update_episode_metadata([{INVENTED_OBSERVATION: True}] * len(marked), marked)
            written, invented = written + len(batch), invented + len(marked)
        storage.update_metadata(metadata)

    warnings = [f"Minari has no place for these columns, so they were left out: {listing(sorted(left_out))}."] * bool(
        left_out
    )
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
    return {"env_spec": kept} if (kept := dataset.manifest.origin.get("env_spec")) else {}


def _buffer(episode: Episode, lacks_final_observation: bool, left_out: set[str]) -> Any:
    from minari.data_collector import EpisodeBuffer

    observations, last = episode.observations, np.arange(len(episode)) == len(episode) - 1
    if lacks_final_observation:
        observations = map_values(lambda leaf: np.concatenate([leaf, leaf[-1:]]), observations)
    seed = episode.tags.get("seed")
    return EpisodeBuffer(
        seed=seed if isinstance(seed, int) and 0 <= seed < 2**64 else None,
        observations=observations,
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=last & (episode.end == "terminated"),
        truncations=last & (episode.end == "truncated"),
        infos=_infos(episode, left_out),
    )


def _infos(episode: Episode, left_out: set[str]) -> dict[str, Any]:
    """Minari holds the keys that are numbers of one shape at every step."""
    rows = [dict(info_leaves(info)) for info in episode.infos or ()]
    nested: dict[str, Any] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values: list[Any] = [row.get(name) for row in rows]
        if (
            "/" in name
            or not all(isinstance(own, np.ndarray | np.number | np.bool_) for own in values)
            or len({np.shape(own) for own in values}) > 1
        ):
            left_out.add(name)
            continue
        *parents, key = map(unquote, name.split(".")[1:])
        holder = nested
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[key] = np.array(values)
    return nested
