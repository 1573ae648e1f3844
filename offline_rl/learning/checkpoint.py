"""All that training needs in order to go on, as `training.json` and `training.safetensors` beside a saved policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from offline_rl.errors import InputError
from offline_rl.loading.plan import Position
from offline_rl.policy.saving import under
from offline_rl.storage.manifest import versioned_json

FORMAT_VERSION = 1
_PROGRESS, _TENSORS = "training.json", "training.safetensors"


class ModuleProgress(BaseModel):
    algorithm: str
    target_pieces: list[dict[str, Any]]
    position: Position
    """Of the next batch."""


class Progress(BaseModel):
    format_version: int = FORMAT_VERSION
    updates: int
    seconds: float
    waited: float
    modules: dict[str, ModuleProgress]


@dataclass(frozen=True)
class TrainingState:
    progress: Progress
    tensors: dict[str, Tensor]
    """By `MODULE/PART/KEY`, and torch's own random state under `random`."""

    def part(self, *path: str) -> dict[str, Tensor]:
        return under(self.tensors, "".join(f"{part}/" for part in path))

    def files(self) -> dict[str, bytes]:
        # Tied weights share their memory, which safetensors refuses.
        copies = {key: own.detach().to("cpu", copy=True).contiguous() for key, own in self.tensors.items()}
        return {_TENSORS: safetensors.torch.save(copies), _PROGRESS: self.progress.model_dump_json(indent=1).encode()}

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _PROGRESS).is_file()

    @classmethod
    def load(cls, folder: Path) -> "TrainingState":
        with versioned_json(folder / _PROGRESS, FORMAT_VERSION) as document:
            progress = Progress.model_validate(document)
        try:
            return cls(progress, safetensors.torch.load((folder / _TENSORS).read_bytes()))
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder / _TENSORS} is missing or damaged ({error}). Remove that checkpoint.") from None


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{key}": own for key, own in tensors.items()}
