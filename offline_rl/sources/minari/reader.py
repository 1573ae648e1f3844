"""Minari datasets, in any of its storages, read through the minari package."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl.episodes.environments import REPEATABLE_WRAPPERS, WRAPPERS, make_environment
from offline_rl.episodes.episode import SINGLE_AGENT, Episode
from offline_rl.episodes.spaces import AgentSpaces, map_values
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.fs.paths import share_file
from offline_rl.private_apis import minari_private
from offline_rl.sources.episode_buffer import content_of
from offline_rl.sources.files import SourceFile
from offline_rl.sources.minari.text_spaces import with_categories, with_numbered_words
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.space_inference import settle_spaces
from offline_rl.sources.untrusted_hdf5 import open_hdf5, own_arrays
from offline_rl.sources.untrusted_parquet import refuse_any_extension
from offline_rl.storage.manifest import EnvironmentSpec, ReferenceScores
from offline_rl.storage.source import FILE_BYTES, PartContent, Source
from offline_rl.storage.warning_counts import WarningCounts

INVENTED_OBSERVATION = "final_observation_unknown"
"""Marks an exported episode whose last observation only repeats the one before it."""

_METADATA, _HDF5 = "metadata.json", "main_data.hdf5"
_FIRST_WITH_JPEG = (0, 5, 3)

_Storage = tuple[str, Path, AgentSpaces, bool]
"""Minari's name for the format, the folder, the spaces as they are stored, and whether images are JPEGs."""


def data_folder(path: Path) -> Path | None:
    """The folder with the episodes, if the path is a Minari dataset, that folder, or a file of it."""
    for folder in [path.parent] if path.name in (_METADATA, _HDF5) else [path / "data", path]:
        if (folder / _HDF5).is_file() or ((folder / _METADATA).is_file() and (folder / "0").is_dir()):
            return folder
    return None


def unpacked_folder(members: Sequence[SourceFile], scratch: Path) -> Path | None:
    """Lays out an archive's members as Minari expects them, if they are one dataset in HDF5."""
    if len(found := [own.short_name for own in members if own.short_name.rpartition("/")[2] == _HDF5]) != 1:
        return None
    (folder := scratch / "minari").mkdir()
    for member in members:
        for name in (_HDF5, _METADATA):
            if member.short_name == found[0].removesuffix(_HDF5) + name:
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
    """Minari's local copy, which it downloads if there is none."""
    import minari

    if not (folder := local_folder(dataset_id)).exists():
        try:
            minari.download_dataset(dataset_id)
        except BaseException as error:
            # Minari would take a half-downloaded folder for the whole.
            shutil.rmtree(folder, ignore_errors=True)
            if not isinstance(error, Exception):
                raise
            raise InputError(f"Minari could not download {dataset_id}: {error}") from None
    return folder


def read_minari(folder: Path, options: ImportOptions) -> Source:
    options.refuse_all_but((), "Minari datasets")
    try:
        metadata = _metadata(folder, options.max_expansion)
        spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "null")
        declared, stored = _declared_spaces(metadata, spec, options.env, folder), _stored_episodes(folder)
        jpeg = bool(metadata.get("jpeg_encoding", _release(metadata) >= _FIRST_WITH_JPEG))
        storage = (metadata.get("data_format", "hdf5"), folder.resolve(), declared, jpeg)
        found = with_categories(declared, (episode for episode, _ in _read_episodes(storage, stored)))
        step_bytes = 8 + sum(
            np.prod(leaf.shape or 1) * np.dtype(leaf.dtype).itemsize for leaf in found.columns().values()
        )
        claimed, count = int(metadata["total_episodes"]), len(stored)
        decoded_bytes = int(step_bytes * int(metadata["total_steps"]) * count / max(claimed, 1))
        environment, unlike = (None, []) if spec is None else _environment(spec)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The metadata of the Minari dataset {folder} is damaged: {error!r}.") from None
    spaces, warnings = settle_spaces(options, found, declared=True)
    warnings += unlike
    if words := spaces.naming.vocabularies:
        environment = None
        warnings.append(f"These hold text, and are read as categories: {listing([*words])}. There will be no rollouts.")
    if claimed != count:
        warnings.append(f"The metadata counts {claimed:,} episodes, but there are {count:,}, and all were imported.")

    per_part = max(1, FILE_BYTES * count // max(decoded_bytes, 1))
    scores = [metadata.get(f"ref_{side}_score") for side in ("min", "max")]
    return Source(
        [partial(_read_part, storage, spaces, stored[start : start + per_part]) for start in range(0, count, per_part)],
        decoded_bytes,
        {"format": "minari", "dataset_id": metadata.get("dataset_id"), "env_spec": metadata.get("env_spec")},
        environment,
        warnings,
        None if None in scores else ReferenceScores(random=scores[0], expert=scores[1]),
        spaces={SINGLE_AGENT: spaces},
    )


def _metadata(folder: Path, max_expansion: int) -> dict[str, Any]:
    """Also refuses whatever in the files could make Minari read another file or run code."""
    metadata: dict[str, Any] = {}
    if (folder / _HDF5).is_file():
        with open_hdf5(folder / _HDF5) as file:
            own_arrays(file, folder / _HDF5, max_expansion)
            # Before release 0.5 the metadata was in the file itself.
            metadata = {key: own.item() if isinstance(own, np.generic) else own for key, own in file.attrs.items()}
    if (folder / _METADATA).is_file():
        metadata |= json.loads((folder / _METADATA).read_bytes())
    if (storage := metadata.get("data_format", "hdf5")) not in ("hdf5", "arrow", "parquet"):
        raise InputError(f"{folder} has the unknown Minari storage {storage!r}.")
    for path in folder.glob("[0-9]*/**/*") if storage != "hdf5" else ():
        if path.is_file() and not path.name.startswith((".", "_", _METADATA)):
            refuse_any_extension(path, storage)
    return metadata


def _release(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(metadata.get("minari_version", "")))[:3])) or _FIRST_WITH_JPEG


def _stored_episodes(folder: Path) -> list[int]:
    if not (folder / _HDF5).is_file():
        return sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
    with open_hdf5(folder / _HDF5) as file:
        return sorted(int(found[1]) for key in file if (found := re.fullmatch(r"episode_(\d+)", key)))


def _environment(spec: Mapping[str, Any]) -> tuple[EnvironmentSpec | None, list[str]]:
    """None, with a warning, if it cannot be made as it was. Bare, it could have other rewards or actions."""
    wrappers = spec.get("additional_wrappers") or ()
    if foreign := [
        wrapper["name"]
        for wrapper in wrappers
        if wrapper["name"] not in REPEATABLE_WRAPPERS
        or not wrapper["entry_point"].startswith("gymnasium.")
        or wrapper["kwargs"] is None
    ]:
        return None, [f"There will be no rollouts, since these wrappers cannot be applied again: {listing(foreign)}."]
    applied = {WRAPPERS: [[wrapper["name"], wrapper["kwargs"]] for wrapper in wrappers]} if wrappers else {}
    package = re.split("[.:]", spec.get("entry_point") or "gymnasium")[0]
    name = spec["id"] if package == "gymnasium" else f"{package}:{spec['id']}"
    return EnvironmentSpec(id=name, args=_arguments(spec) | applied), []


def _arguments(spec: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
    return arguments | ({"max_episode_steps": spec["max_episode_steps"]} if spec.get("max_episode_steps") else {})


def _declared_spaces(metadata: Mapping[str, Any], spec: Any, env: str | None, folder: Path) -> AgentSpaces:
    from minari.serialization import deserialize_space

    if "observation_space" in metadata and "action_space" in metadata:
        return AgentSpaces(*(deserialize_space(metadata[f"{role}_space"]) for role in ("observation", "action")))
    # Minari itself would call the entry point that the dataset names.
    if env is None and (spec is None or spec["id"] not in gym.registry):
        raise InputError(f"{folder} does not store its spaces, and its environment is not installed. Pass --env ID.")
    made = make_environment(env, {}) if env else make_environment(spec["id"], _arguments(spec))
    made.close()
    return AgentSpaces(made.observation_space, made.action_space)


def _read_episodes(storage: _Storage, numbers: Sequence[int]) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
    """Each one's steps and metadata."""
    kind, folder, declared, jpeg = storage
    try:
        opened = minari_private.storage_class(kind)(folder, declared.observation, declared.action, jpeg)
        for number, labels in zip(numbers, opened.get_episode_metadata(numbers), strict=True):
            (stored,) = opened.get_episodes([number])
            if len(stored["rewards"]) != labels.get("total_steps", len(stored["rewards"])):
                raise ValueError(f"episode {number} has {len(stored['rewards'])} of its {labels['total_steps']} steps")
            yield stored, labels
    except (OSError, KeyError, ValueError, IndexError, AssertionError) as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> InputError:
    return InputError(f"Minari cannot read it ({error!r}). Copy or download it again.")


def _read_part(storage: _Storage, spaces: AgentSpaces, numbers: Sequence[int]) -> PartContent:
    notes = WarningCounts()

    def episodes() -> Iterator[Episode]:
        for stored, labels in _read_episodes(storage, numbers):
            if not len(stored["rewards"]):
                notes.add("Episodes without a step, which were left out: {}.", 1, f"episode {stored['id']}")
                continue
            try:
                episode = _episode(with_numbered_words(stored, spaces), labels, notes)
            except (KeyError, IndexError) as error:
                raise _unreadable(error) from None
            yield episode

    return PartContent(content_of(episodes(), spaces, storage[1]).blocks, notes)


def _episode(stored: Mapping[str, Any], labels: Mapping[str, Any], notes: WarningCounts) -> Episode:
    steps, observations, place = len(stored["rewards"]), stored["observations"], f"episode {stored['id']}"
    if labels.get(INVENTED_OBSERVATION):
        observations = map_values(lambda leaf: leaf[:-1], observations)
    if np.any(stored["terminations"][:-1]):
        notes.add("Episodes that go on after a termination flag, which was not kept: {}.", 1, place)

    def info_at(infos: Mapping[str, Any], row: int) -> dict[str, Any]:
        info = {}
        for key, values in infos.items():
            if isinstance(values, Mapping):
                info[key] = info_at(values, row)
            elif np.ndim(values) == 0 or len(values) not in (steps, steps + 1):
                notes.add(
                    f"Episodes whose info {key!r} is not one per step, and was left out: {{}}.", int(row == 0), place
                )
            # Older datasets have no info for the reset.
            elif (at := row + len(values) - steps - 1) >= 0:
                info[key] = values[at].decode(errors="replace") if isinstance(values[at], bytes) else values[at]
        return info

    return Episode(
        observations=observations,
        actions=stored["actions"],
        rewards=stored["rewards"],
        end="terminated" if stored["terminations"][-1] else "truncated" if stored["truncations"][-1] else "unfinished",
        infos=[info_at(stored["infos"], row) for row in range(steps + 1)] if stored["infos"] else None,
        id=str(stored["id"]),
        tags={"seed": int(labels["seed"])} if isinstance(labels.get("seed"), int | np.integer) else {},
    )
