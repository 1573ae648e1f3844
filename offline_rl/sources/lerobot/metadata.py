"""A LeRobot dataset's `meta/` folder. Version 2 has it as JSON Lines, and version 3 as Parquet."""

import glob
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from offline_rl.errors import InputError
from offline_rl.settings_base import explain
from offline_rl.sources.robots.folder import DatasetFolder
from offline_rl.sources.size_limits import check_expansion
from offline_rl.sources.tables.nested_cells import is_text
from offline_rl.sources.untrusted_parquet import open_untrusted_parquet

INFO = "meta/info.json"
_FIELD = re.compile(r"\{(\w+)(?::(0?\d)?d)?\}")


class FeatureInfo(BaseModel):
    dtype: str
    names: Any = None
    info: dict[str, Any] | None = None

    @property
    def is_deep_video(self) -> bool:
        """Whether it has more than 8 bits a channel, as encoded depth maps do."""
        return re.search(r"1[0246][lb]e$", str((self.info or {}).get("video.pix_fmt"))) is not None


class Info(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    codebase_version: str
    fps: PositiveFloat
    features: dict[str, FeatureInfo]
    data_path: str = Field(pattern=r"\.parquet$")
    video_path: str | None = None
    chunks_size: PositiveInt = 1000
    splits: dict[str, Any] | None = None
    total_episodes: int | None = None

    @property
    def has_file_per_episode(self) -> bool:
        return self.codebase_version.startswith("v2")


@dataclass(frozen=True)
class VideoSegment:
    """Where an episode is in one camera's video."""

    file: str
    start: float = 0.0
    stop: float = math.inf
    """When the next episode starts."""


def read_info(folder: DatasetFolder) -> Info:
    try:
        info = Info.model_validate(folder.read_json(INFO))
    except ValidationError as error:
        problem = explain(error).splitlines()[0]
        raise InputError(f"{folder.name_of(INFO)} is not as LeRobot writes it ({problem}). Mend it.") from None
    if not re.match(r"v[23](\.|$)", info.codebase_version):
        raise InputError(
            f"{folder.name} is in LeRobot's format {info.codebase_version}. Convert it to v2.1 or v3.0 with LeRobot."
        )
    return info


def read_episodes(folder: DatasetFolder, info: Info, max_expansion: int) -> dict[int, dict[str, Any]]:
    """What is listed about each episode, by index."""
    if info.has_file_per_episode:
        rows = folder.read_json("meta/episodes.jsonl", lines=True)
    else:
        files = folder.files_matching("meta/episodes/*/*.parquet")
        if not files:
            raise InputError(
                f"{folder.name_of('meta/episodes')} is missing or empty. Copy or download it again. If the recording "
                "was interrupted, LeRobot never wrote it."
            )
        rows = [row for file in files for row in _read_table(folder, file, max_expansion).to_pylist()]
    if not all(isinstance(row, dict) and isinstance(row.get("episode_index"), int) for row in rows):
        raise InputError(f"An episode in {folder.name_of('meta')} has no episode_index. Copy it again.")
    return {row["episode_index"]: row for row in rows}


def read_tasks(folder: DatasetFolder, max_expansion: int) -> dict[int, str] | None:
    """Each task's text, by index."""
    if folder.file("meta/tasks.parquet").exists():
        table = _read_table(folder, "meta/tasks.parquet", max_expansion)
        # The text is the index of a pandas frame, which has a name only in later releases.
        texts = [field.name for field in table.schema if is_text(field.type)]
        if not texts:
            return None
        rows, column = table.to_pylist(), "task" if "task" in texts else texts[0]
    elif folder.file("meta/tasks.jsonl").exists():
        rows, column = folder.read_json("meta/tasks.jsonl", lines=True), "task"
    else:
        return None
    try:
        return {int(row["task_index"]): str(row[column] or "") for row in rows}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The tasks in {folder.name_of('meta')} are damaged ({error!r}). Copy them again.") from None


def _read_table(folder: DatasetFolder, file: str, max_expansion: int) -> pa.Table:
    if problem := folder.problem_with(file):
        raise InputError(f"{problem}. Copy or download it again.")
    with open_untrusted_parquet(folder.file(file), folder.name_of(file)) as (parquet, _):
        check_parquet_expansion(parquet, folder, file, max_expansion)
        return parquet.read([name for name in parquet.schema_arrow.names if not name.startswith("stats/")])


def check_parquet_expansion(parquet: Any, folder: DatasetFolder, file: str, max_expansion: int) -> None:
    groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    expanded = max(4 * values, sum(group.total_byte_size for group in groups))
    check_expansion(folder.name_of(file), folder.file(file).stat().st_size, expanded, max_expansion)


def data_pattern(info: Info) -> str:
    """A glob of the data files. LeRobot itself lists them, and converted datasets often misnumber them in `meta/`."""
    literals = _FIELD.split(info.data_path)[::3]
    return re.sub(r"\*+", "*", "*".join(map(glob.escape, literals)))


def video_segments(
    info: Info, camera: str, indices: Sequence[int], listed: Mapping[int, Mapping[str, Any]]
) -> dict[int, VideoSegment]:
    """One camera's segments, for those episodes for which the metadata says where they are."""
    if (template := info.video_path) is None:
        return {}
    if info.has_file_per_episode:
        numbers = {index: {"episode_index": index, "episode_chunk": index // info.chunks_size} for index in indices}
        return {index: VideoSegment(_filled(template, camera, numbers[index])) for index in indices}
    starts = []
    for index, row in listed.items():
        fields: list[Any] = [
            row.get(f"videos/{camera}/{name}") for name in ("chunk_index", "file_index", "from_timestamp")
        ]
        if all(isinstance(field, int | float) and 0 <= field < math.inf for field in fields):
            chunk, file, start = fields
            starts.append(
                (_filled(template, camera, {"chunk_index": int(chunk), "file_index": int(file)}), start, index)
            )
    # LeRobot never reads to_timestamp, and tools disagree on whether it includes the last frame.
    segments = {}
    next_starts: dict[str, float] = {}
    for file, start, index in sorted(starts, reverse=True):
        segments[index] = VideoSegment(file, start, next_starts.get(file, math.inf))
        next_starts[file] = start
    return segments


def _filled(template: str, camera: str, numbers: Mapping[str, int]) -> str:
    """Not `str.format`, whose fields could reach attributes and ask for any width."""

    def field(match: re.Match[str]) -> str:
        if match[1] in numbers:
            return format(numbers[match[1]], f"{match[2] or ''}d")
        return camera if match[1] == "video_key" else match[0]

    return _FIELD.sub(field, template)
