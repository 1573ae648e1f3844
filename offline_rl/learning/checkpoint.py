"""The state needed to resume training, stored as `training.json` and `training.safetensors` beside a saved policy."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from offline_rl.fs.paths import AnyPath
from offline_rl.fs.versioned_json import versioned_json
from offline_rl.loading.read_plan import ReadPosition
from offline_rl.policy.saving import tensors_with_prefix
from offline_rl.policy.tensor_files import encode_tensors, read_tensors

FORMAT_VERSION = 2
_PROGRESS_FILE = "training.json"
_TENSORS_FILE = "training.safetensors"


class ModuleProgress(BaseModel):
    algorithm: str
    target_pieces: list[dict[str, Any]]
    positions: list[ReadPosition]
    """The read position of each rank's next batch."""


class TrainingProgress(BaseModel):
    format_version: int = FORMAT_VERSION
    updates: int
    seconds: float
    waited: float
    """The part of `seconds` that was spent waiting for data."""
    modules: dict[str, ModuleProgress]


@dataclass(frozen=True)
class TrainingState:
    progress: TrainingProgress
    tensors: dict[str, Tensor]
    """By `MODULE/PART/KEY`, and torch's own random state under `random.RANK`."""

    def tensors_under(self, *path: str) -> dict[str, Tensor]:
        return tensors_with_prefix(self.tensors, "".join(f"{name}/" for name in path))

    def files(self) -> dict[str, bytes]:
        return {
            _TENSORS_FILE: encode_tensors(self.tensors),
            _PROGRESS_FILE: self.progress.model_dump_json(indent=1).encode(),
        }

    @staticmethod
    def is_in(folder: AnyPath) -> bool:
        return (folder / _PROGRESS_FILE).is_file()

    @classmethod
    def load(cls, folder: AnyPath) -> "TrainingState":
        with versioned_json(folder / _PROGRESS_FILE, FORMAT_VERSION) as document:
            progress = TrainingProgress.model_validate(document)
        return cls(progress, read_tensors(folder / _TENSORS_FILE, "Remove that checkpoint."))


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{key}": tensor for key, tensor in tensors.items()}
