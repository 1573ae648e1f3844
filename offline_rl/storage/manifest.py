"""`manifest.json`: what a dataset version holds and where it came from."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.fs.versioned_json import versioned_json

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
INDEX = "index.parquet"


class ColumnType(BaseModel):
    dtype: str = Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|object)$")
    """A numpy type; `object` stands for JSON text."""
    shape: tuple[int, ...]


class DataFile(BaseModel):
    path: str = Field(pattern=r"^data/[\w-]+\.parquet$")
    """Relative to the version's folder."""
    sha256: str
    bytes: int
    decoded_bytes: int
    spaces: int
    """An index into the manifest's list of spaces."""
    row_groups: list[int]
    """The number of rows in each row group."""
    columns: dict[str, ColumnType]


class EnvironmentSpec(BaseModel):
    id: str
    args: dict[str, Any] = {}


class ReferenceScores(BaseModel):
    """The returns that count as 0 and as 100 in a normalised score."""

    random: float
    expert: float


class SummaryStatistics(BaseModel):
    mean: float
    std: float
    min: float
    median: float
    max: float


class Statistics(BaseModel):
    episodes: int
    steps: int
    """Environment steps."""
    agent_steps: int
    returns: SummaryStatistics | None
    """Per episode, summed over the agents. None without rewards."""
    lengths: SummaryStatistics
    ends: dict[str, int]
    """How many trajectories ended in each way."""
    steps_without_successor: int
    """Last steps that did not terminate and whose next observation is not known. Bootstrapped targets omit them."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    created: str
    spaces: list[dict[str, Any]]
    """The distinct pairs of observation and action space."""
    agents: dict[str, int]
    """Each agent's index into `spaces`."""
    statistics: Statistics
    environment: EnvironmentSpec | None
    reference_scores: ReferenceScores | None
    origin: dict[str, Any]
    source_warnings: list[str]
    """Warnings from reading the source, with counts of what was repaired or left out."""
    check_warnings: list[str]
    """Warnings from the quality checks on the stored content."""
    files: list[DataFile]
    index_sha256: str
    appended_index_sha256: list[str] = []
    """Each append puts its rows of the index in a file of its own, so that later versions can share them all."""

    def time_zones(self) -> list[str]:
        """The zones, or offsets from UTC, of the clocks that the source's times were read on."""
        return list(self.origin.get("zones") or [self.origin.get("options", {}).get("timezone") or "UTC"])

    def index_files(self) -> dict[str, str]:
        """Maps each index file's name to its checksum, in order."""
        checksums = [self.index_sha256, *self.appended_index_sha256]
        return {index_file(number): checksum for number, checksum in enumerate(checksums)}


def index_file(number: int) -> str:
    return f"index-{number:05d}.parquet" if number else INDEX


def read_manifest(folder: AnyPath) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a dataset version: it has no {MANIFEST}.")
    with versioned_json(folder / MANIFEST, FORMAT_VERSION) as document:
        return Manifest.model_validate(document)


def recorded_roles(origin: Mapping[str, Any]) -> dict[str, list[str]]:
    """The source's columns under each role, as the import found them."""
    roles = origin.get("roles") or origin.get("resolved", {}).get("columns", {})
    return {role: names for role, names in roles.items() if names}
