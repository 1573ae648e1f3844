"""`sweep.json`: which of a sweep's trials have finished, and how the sweep ended."""

from typing import Literal, Self

from pydantic import BaseModel

from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath
from offline_rl.fs.versioned_json import versioned_json

FORMAT_VERSION = 1
SWEEP_FILE = "sweep.json"


class SweepRecord(BaseModel):
    """The first release stored only `finished`."""

    format_version: int = FORMAT_VERSION
    finished: dict[str, str] = {}
    """The digest of each finished trial's job."""
    name: str | None = None
    dataset: str | None = None
    status: Literal["running", "finished", "interrupted", "failed"] = "finished"
    error: str | None = None
    started: str | None = None
    seconds: float | None = None

    @staticmethod
    def is_at(folder: AnyPath) -> bool:
        return (folder / SWEEP_FILE).is_file()

    @classmethod
    def read(cls, folder: AnyPath) -> Self:
        with versioned_json(folder / SWEEP_FILE, FORMAT_VERSION) as document:
            return cls.model_validate(document)

    def write(self, folder: AnyPath) -> None:
        write_atomically(folder / SWEEP_FILE, self.model_dump_json(indent=1))
