"""Minari datasets, in any of its storages, read through the minari package."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from offline_rl.cures import cure
from offline_rl.episodes.environments import REPEATABLE_WRAPPERS, WRAPPERS, make_environment
from offline_rl.episodes.episode import SINGLE_AGENT, Episode
from offline_rl.episodes.spaces import AgentSpaces, map_values
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.fs.paths import share_file
from offline_rl.private_apis import minari_private
from offline_rl.sources.episode_buffer import content_of
from offline_rl.sources.files import SourceFile
from offline_rl.sources.minari.text_spaces import with_categories, with_category_indices
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.space_inference import resolve_spaces
from offline_rl.sources.untrusted_hdf5 import checked_arrays, open_hdf5
from offline_rl.sources.untrusted_parquet import refuse_any_extension
from offline_rl.storage.manifest import EnvironmentSpec, ReferenceScores
from offline_rl.storage.source_interface import FILE_BYTES, PartContent, Source
from offline_rl.storage.warning_counts import WarningCounts

INVENTED_OBSERVATION = "final_observation_unknown"
"""Marks an exported episode whose last observation only repeats the one before it."""

_METADATA = "metadata.json"
_HDF5 = "main_data.hdf5"
_FIRST_VERSION_WITH_JPEG = (0, 5, 3)


class _MinariStorage(NamedTuple):
    data_format: str
    folder: Path
    spaces: AgentSpaces
    """The spaces as Minari stores them, before text becomes categories."""
    jpeg_encoding: bool


def data_folder(path: Path) -> Path | None:
    """The folder with the episodes, if the path is a Minari dataset, that folder, or a file of it."""
    candidates = [path.parent] if path.name in (_METADATA, _HDF5) else [path / "data", path]
    for folder in candidates:
        if (folder / _HDF5).is_file() or ((folder / _METADATA).is_file() and (folder / "0").is_dir()):
            return folder
    return None


def unpacked_folder(members: Sequence[SourceFile], scratch: Path) -> Path | None:
    """Lays out an archive's members as Minari expects them, if they are one dataset in HDF5."""
    hdf5_names = [member.short_name for member in members if member.short_name.rpartition("/")[2] == _HDF5]
    if len(hdf5_names) != 1:
        return None
    folder = scratch / "minari"
    folder.mkdir()
    for member in members:
        for name in (_HDF5, _METADATA):
            if member.short_name == hdf5_names[0].removesuffix(_HDF5) + name:
                share_file(member.path, folder / name)
    return folder


def local_folder(dataset_id: str) -> Path:
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise InputError(f"{dataset_id!r} is not a Minari id, which is like D4RL/door/human-v2.") from None
    folder: Path = get_dataset_path(dataset_id)
    return folder


def fetch(dataset_id: str) -> Path:
    """Returns Minari's local copy of the dataset, downloading it if there is none."""
    import minari

    folder = local_folder(dataset_id)
    if not folder.exists():
        try:
            minari.download_dataset(dataset_id)
        except BaseException as error:
            # Minari would mistake a half-downloaded folder for a complete one.
            shutil.rmtree(folder, ignore_errors=True)
            if not isinstance(error, Exception):
                raise
            raise InputError(f"Minari could not download {dataset_id}: {error}") from None
    return folder


def read_minari(folder: Path, options: ImportOptions) -> Source:
    options.refuse_all_but((), "Minari datasets")
    try:
        metadata = _read_metadata(folder, options.max_expansion)
        spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "null")
        declared = _declared_spaces(metadata, spec, options.env, folder)
        episode_ids = _episode_ids(folder)
        jpeg = bool(metadata.get("jpeg_encoding", _minari_version(metadata) >= _FIRST_VERSION_WITH_JPEG))
        storage = _MinariStorage(metadata.get("data_format", "hdf5"), folder.resolve(), declared, jpeg)
        data_spaces = with_categories(declared, (episode for episode, _ in _read_episodes(storage, episode_ids)))
        step_bytes = 8 + sum(
            np.prod(leaf.shape or 1) * np.dtype(leaf.dtype).itemsize for leaf in data_spaces.columns().values()
        )
        metadata_count = int(metadata["total_episodes"])
        count = len(episode_ids)
        decoded_bytes = int(step_bytes * int(metadata["total_steps"]) * count / max(metadata_count, 1))
        environment, environment_warnings = (None, []) if spec is None else _environment(spec)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The metadata of the Minari dataset {folder} is damaged: {error!r}.") from None
    spaces, warnings = resolve_spaces(options, data_spaces, declared=True)
    warnings += environment_warnings
    if vocabularies := spaces.naming.vocabularies:
        environment = None
        names = listing([*vocabularies])
        warnings.append(f"These hold text, and are read as categories: {names}. There will be no rollouts.")
    if metadata_count != count:
        warnings.append(
            f"The metadata counts {metadata_count:,} episodes, but there are {count:,}, and all were imported."
        )

    per_part = max(1, FILE_BYTES * count // max(decoded_bytes, 1))
    scores = [metadata.get(f"ref_{side}_score") for side in ("min", "max")]
    parts = [
        partial(_read_part, storage, spaces, episode_ids[start : start + per_part])
        for start in range(0, count, per_part)
    ]
    return Source(
        parts,
        decoded_bytes,
        {"format": "minari", "dataset_id": metadata.get("dataset_id"), "env_spec": metadata.get("env_spec")},
        environment,
        warnings,
        None if None in scores else ReferenceScores(random=scores[0], expert=scores[1]),
        spaces={SINGLE_AGENT: spaces},
    )


def _read_metadata(folder: Path, max_expansion: int) -> dict[str, Any]:
    """Reads the metadata, and refuses anything in the files that could make Minari read another file or run code."""
    metadata: dict[str, Any] = {}
    if (folder / _HDF5).is_file():
        with open_hdf5(folder / _HDF5) as file:
            checked_arrays(file, folder / _HDF5, max_expansion)
            # Before release 0.5 the metadata was in the file itself.
            metadata = {
                key: value.item() if isinstance(value, np.generic) else value for key, value in file.attrs.items()
            }
    if (folder / _METADATA).is_file():
        metadata |= json.loads((folder / _METADATA).read_bytes())
    storage = metadata.get("data_format", "hdf5")
    if storage not in ("hdf5", "arrow", "parquet"):
        raise InputError(f"{folder} has the unknown Minari storage {storage!r}.")
    if storage != "hdf5":
        for path in folder.glob("[0-9]*/**/*"):
            if path.is_file() and not path.name.startswith((".", "_", _METADATA)):
                refuse_any_extension(path, storage)
    return metadata


def _minari_version(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(metadata.get("minari_version", "")))[:3])) or _FIRST_VERSION_WITH_JPEG


def _episode_ids(folder: Path) -> list[int]:
    if not (folder / _HDF5).is_file():
        return sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
    with open_hdf5(folder / _HDF5) as file:
        return sorted(int(match[1]) for key in file if (match := re.fullmatch(r"episode_(\d+)", key)))


def _environment(spec: Mapping[str, Any]) -> tuple[EnvironmentSpec | None, list[str]]:
    """Returns None and a warning if its wrappers cannot be reapplied: without them, rewards or actions may differ."""
    wrappers = spec.get("additional_wrappers") or ()
    unsupported = [
        wrapper["name"]
        for wrapper in wrappers
        if wrapper["name"] not in REPEATABLE_WRAPPERS
        or not wrapper["entry_point"].startswith("gymnasium.")
        or wrapper["kwargs"] is None
    ]
    if unsupported:
        names = listing(unsupported)
        return None, [f"There will be no rollouts, since these wrappers cannot be applied again: {names}."]
    wrapper_args = {WRAPPERS: [[wrapper["name"], wrapper["kwargs"]] for wrapper in wrappers]} if wrappers else {}
    package = re.split("[.:]", spec.get("entry_point") or "gymnasium")[0]
    name = spec["id"] if package == "gymnasium" else f"{package}:{spec['id']}"
    return EnvironmentSpec(id=name, args=_arguments(spec) | wrapper_args), []


def _arguments(spec: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
    return arguments | ({"max_episode_steps": spec["max_episode_steps"]} if spec.get("max_episode_steps") else {})


def _declared_spaces(metadata: Mapping[str, Any], spec: Any, env_id: str | None, folder: Path) -> AgentSpaces:
    from minari.serialization import deserialize_space

    if "observation_space" in metadata and "action_space" in metadata:
        return AgentSpaces(*(deserialize_space(metadata[f"{role}_space"]) for role in ("observation", "action")))
    # Minari itself would call the entry point that the dataset names.
    if env_id is None and (spec is None or spec["id"] not in gym.registry):
        raise InputError(
            f"{folder} does not store its spaces, and its environment is not installed. Pass {cure(env=...)}."
        )
    env = make_environment(env_id, {}) if env_id else make_environment(spec["id"], _arguments(spec))
    env.close()
    return AgentSpaces(env.observation_space, env.action_space)


def _read_episodes(
    storage: _MinariStorage, episode_ids: Sequence[int]
) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
    """Yields each episode's arrays and its metadata."""
    data_format, folder, declared, jpeg = storage
    try:
        opened = minari_private.storage_class(data_format)(folder, declared.observation, declared.action, jpeg)
        for episode_id, metadata in zip(episode_ids, opened.get_episode_metadata(episode_ids), strict=True):
            (arrays,) = opened.get_episodes([episode_id])
            if len(arrays["rewards"]) != metadata.get("total_steps", len(arrays["rewards"])):
                raise ValueError(
                    f"episode {episode_id} has {len(arrays['rewards'])} of its {metadata['total_steps']} steps"
                )
            yield arrays, metadata
    except (OSError, KeyError, ValueError, IndexError, AssertionError) as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> InputError:
    return InputError(f"Minari cannot read it ({error!r}). Copy or download it again.")


def _read_part(storage: _MinariStorage, spaces: AgentSpaces, episode_ids: Sequence[int]) -> PartContent:
    warning_counts = WarningCounts()

    def episodes() -> Iterator[Episode]:
        for arrays, metadata in _read_episodes(storage, episode_ids):
            if not len(arrays["rewards"]):
                warning_counts.add("Episodes without a step, which were left out: {}.", 1, f"episode {arrays['id']}")
                continue
            try:
                episode = _to_episode(with_category_indices(arrays, spaces), metadata, warning_counts)
            except (KeyError, IndexError) as error:
                raise _unreadable(error) from None
            yield episode

    return PartContent(content_of(episodes(), spaces, storage.folder).blocks, warning_counts)


def _to_episode(arrays: Mapping[str, Any], metadata: Mapping[str, Any], warning_counts: WarningCounts) -> Episode:
    steps = len(arrays["rewards"])
    observations = arrays["observations"]
    place = f"episode {arrays['id']}"
    if metadata.get(INVENTED_OBSERVATION):
        observations = map_values(lambda leaf: leaf[:-1], observations)
    if np.any(arrays["terminations"][:-1]):
        warning_counts.add("Episodes that go on after a termination flag, which was not kept: {}.", 1, place)

    def info_at(infos: Mapping[str, Any], row: int) -> dict[str, Any]:
        info: dict[str, Any] = {}
        for key, values in infos.items():
            if isinstance(values, Mapping):
                info[key] = info_at(values, row)
            elif np.ndim(values) == 0 or len(values) not in (steps, steps + 1):
                warning_counts.add(
                    f"Episodes whose info {key!r} is not one per step, and was left out: {{}}.", int(row == 0), place
                )
            else:
                # Older datasets have no info for the reset.
                index = row if len(values) == steps + 1 else row - 1
                if index >= 0:
                    value = values[index]
                    info[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
        return info

    return Episode(
        observations=observations,
        actions=arrays["actions"],
        rewards=arrays["rewards"],
        end="terminated" if arrays["terminations"][-1] else "truncated" if arrays["truncations"][-1] else "unfinished",
        infos=[info_at(arrays["infos"], row) for row in range(steps + 1)] if arrays["infos"] else None,
        id=str(arrays["id"]),
        tags={"seed": int(metadata["seed"])} if isinstance(metadata.get("seed"), int | np.integer) else {},
    )
