"""An RLDS dataset is a folder of TFRecord shards, with one record for each episode."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from offline_rl.cures import cure
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.rlds.features import STEPS, Feature, decode, parse_features, with_known_shape
from offline_rl.sources.rlds.tfrecord import read_example, record_offsets
from offline_rl.sources.robots.folder import DatasetFolder
from offline_rl.sources.robots.recording import Entry, Fetch, Frames, Recording, UnreadableKey
from offline_rl.sources.robots.splits import first_episodes_advice, parse_split

FEATURES = "features.json"
_INFO = "dataset_info.json"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TEMPLATE_FIELDS = {
    "DATASET": r"[^/]+",
    "FILEFORMAT": "tfrecord",
    "SHARD_X_OF_Y": r"(?P<index>\d{1,9})-of-(?P<count>\d{1,9})",
    "SHARD_INDEX": r"(?P<index>\d{1,9})",
    "NUM_SHARDS": r"(?P<count>\d{1,9})",
}
_DAMAGED = (KeyError, TypeError, ValueError, AttributeError, RecursionError, re.error)


@dataclass(frozen=True)
class _Split:
    template: str = _DEFAULT_TEMPLATE
    shard_lengths: list[int] = field(default_factory=list)


def open_rlds(folder: DatasetFolder, options: ImportOptions) -> Recording:
    files = folder.files_matching("**/*")
    try:
        features = parse_features(folder.read_json(FEATURES))
        if not any(feature.stored_name.startswith(f"{STEPS}/") for feature in features.values()):
            raise InputError(f"{folder.name_of(FEATURES)} has no {STEPS!r}, so the dataset is TFDS but not RLDS.")
        splits = _splits(folder, files)
        name, chosen = parse_split(options.split, splits, folder.name)
        split = name or _default_split(splits, folder)
        shards, shard_count = _shards(folder, files, split, splits[split])
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(f"{FEATURES} or {_INFO} in {folder.name} is damaged ({error!r}). Copy it again.") from None

    entries: list[Entry] = []
    for index in range(shard_count):
        if chosen.stop is not None and len(entries) >= chosen.stop:
            break
        absent = f"Shard {index} of the {shard_count:,} of {split!r} is missing from {folder.name}"
        if problem := folder.problem_with(shards[index]) if index in shards else absent:
            raise InputError(f"{problem}. {first_episodes_advice(split, chosen, len(entries))}")
        path, file_name = folder.file(shards[index]), folder.name_of(shards[index])
        for offset in record_offsets(path, file_name):
            entries.append(Entry(f"{split}/{len(entries)}", (path, file_name, offset), file_name, folder.place))

    warnings = []
    if name is None and (others := [other for other in splits if other != split]):
        warnings.append(f"Only the split {split!r} was imported. {cure(split=...)} chooses among: {listing(others)}.")
    declared = sum(splits[split].shard_lengths)
    if chosen.stop is None and declared not in (0, len(entries)):
        warnings.append(f"{_INFO} counts {declared:,} episodes in {split!r}, but there are {len(entries):,}.")
    entries = entries[chosen]
    if entries:
        features = _with_known_shapes(features, read_example(*entries[0].address))
    keys = {name: feature.key for name, feature in features.items()}
    if "is_first" in keys:
        keys["is_first"] = replace(keys["is_first"], by_default=False)
    invalid = [name for name in ("invalid", "episode_metadata/invalid") if name in keys and keys[name].per_episode]
    return Recording(
        "rlds",
        keys,
        entries,
        partial(_read, features),
        folder.stored_bytes,
        flags_mark_observations=True,
        discard_key=invalid[0] if invalid else None,
        warnings=warnings,
    )


def _splits(folder: DatasetFolder, files: Sequence[str]) -> dict[str, _Split]:
    info = folder.read_json(_INFO) if _INFO in files else {}
    if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise InputError(f"{folder.name} is stored as {file_format}. Have TFDS prepare it with file_format='tfrecord'.")
    splits = {
        str(split["name"]): _Split(
            split.get("filepathTemplate", _DEFAULT_TEMPLATE), list(map(int, split.get("shardLengths", [])))
        )
        for split in info.get("splits", [])
    }
    matches = (re.fullmatch(r"[^/]+-(\w+)\.tfrecord-\d+-of-\d+", file) for file in files)
    return splits or {match[1]: _Split() for match in matches if match}


def _default_split(splits: Mapping[str, _Split], folder: DatasetFolder) -> str:
    if not splits:
        raise InputError(f"{folder.name} has no TFRecord files beside its {FEATURES}. Copy or download it again.")
    if len(splits) > 1 and "train" not in splits:
        choices = " or ".join(str(cure(split=name)) for name in list(splits)[:10])
        raise InputError(f"{folder.name} has several splits, and none is called train. Pass {choices}.")
    return "train" if "train" in splits else next(iter(splits))


def _shards(folder: DatasetFolder, files: Sequence[str], name: str, split: _Split) -> tuple[dict[int, str], int]:
    """Returns the files that are there, by index, and how many there should be. The template only filters them."""
    fields = _TEMPLATE_FIELDS | {"SPLIT": re.escape(name)}
    parts = re.split(r"\{(\w+)\}", split.template)
    if len(set(parts[1::2])) < len(parts[1::2]):
        raise ValueError(f"the template {split.template!r} repeats a field")
    pattern = re.compile("".join(fields[part] if odd % 2 else re.escape(part) for odd, part in enumerate(parts)))
    shards: dict[int, str] = {}
    count = 0
    for match in filter(None, map(pattern.fullmatch, files)):
        numbers = match.groupdict()
        index = int(numbers.get("index", 0))
        if index in shards:
            raise InputError(
                f"{shards[index]} and {match[0]} in {folder.name} are the same shard. Remove the stale one."
            )
        shards[index] = match[0]
        count = max(count, index + 1, int(numbers.get("count", len(split.shard_lengths))))
    return shards, count or len(split.shard_lengths)


def _with_known_shapes(features: Mapping[str, Feature], example: Mapping[str, Any]) -> dict[str, Feature]:
    rows = 0
    for feature in features.values():
        key = feature.key
        if not (rows or key.per_episode or key.problem or key.is_image or -1 in key.shape):
            try:
                rows = len(decode(feature, example))
            except (UnreadableKey, ValueError):
                continue
    return {name: with_known_shape(feature, example, rows) for name, feature in features.items()}


def _read(
    features: Mapping[str, Feature], addresses: Sequence[tuple[Path, str, int]], names: Collection[str]
) -> Iterator[Fetch]:
    def fetch(example: Mapping[str, Any], name: str) -> Array | Frames:
        return decode(features[name], example)

    return (partial(fetch, read_example(*address)) for address in addresses)
