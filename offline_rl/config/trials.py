"""The `sweep` section of a job, and the ordinary jobs that it expands to."""

import copy
import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PositiveInt, model_validator

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.catalogue import name_of
from offline_rl.config.dotted_keys import assign
from offline_rl.errors import InputError
from offline_rl.learning.settings import Seed
from offline_rl.settings_base import Settings

_MAX_NAME_LENGTH = 120

JobT = TypeVar("JobT", bound=Settings)


class SweepSettings(Settings):
    seeds: list[Seed] = []
    """Each is a value of `training.seed`."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """The values of each dotted key. Every combination is trained with every seed."""
    at_once: PositiveInt | None = None
    """The most trials at a time; by default as many as Ray has CPUs or GPUs for. With 1 they run from this process."""
    per_gpu: PositiveInt = 1
    """How many trials share a GPU."""
    together: bool | Literal["auto"] = "auto"
    """Trains trials that differ only in seed as one. `auto` does on local GPUs, without `at_once` and `per_gpu`."""

    @model_validator(mode="after")
    def _has_trials(self) -> Self:
        if not self.seeds and not self.grid:
            raise ValueError("give seeds, a grid or both")
        if self.seeds and "training.seed" in self.grid:
            raise ValueError("seeds and the grid both set training.seed")
        if self.at_once == 1 and self.per_gpu > 1:
            raise ValueError("with at_once 1, no trials can share a GPU")
        if any(key.partition(".")[0] == "sweep" for key in self.grid):
            raise ValueError("the grid cannot change the sweep")
        return self


def expand_trials(job: JobT, sweep: SweepSettings) -> dict[str, JobT]:
    """The trials' jobs, by folder name. A name depends only on that trial's values, so it survives a larger grid."""
    grid = sweep.grid | ({"training.seed": sweep.seeds} if sweep.seeds else {})
    trials = {}
    for values in itertools.product(*grid.values()):
        overrides = dict(zip(grid, values, strict=True))
        document = _explicit_settings(job)
        del document["sweep"]
        document.setdefault("algorithm", {"name": "auto"})
        # A section is set before the keys within it.
        for key, value in sorted(overrides.items(), key=lambda pair: pair[0].count(".")):
            assign(document, key, copy.deepcopy(value))
        try:
            trials[_folder_name(overrides)] = type(job)(**document)
        except InputError as error:
            raise type(error)(f"The sweep's trial with {_describe_overrides(overrides)}: {error}") from None
    return trials


def _explicit_settings(value: Any) -> Any:
    """The settings as a document without defaults, since one algorithm's defaults are unknown keys to another."""
    if isinstance(value, Settings):
        keys = value.model_fields_set | ({"type"} & type(value).model_fields.keys())
        named = {"name": name_of(value)} if isinstance(value, Algorithm) else {}
        return named | {key: _explicit_settings(getattr(value, key)) for key in keys}
    if isinstance(value, dict):
        return {key: _explicit_settings(child) for key, child in value.items()}
    return [_explicit_settings(child) for child in value] if isinstance(value, list) else value


def _describe_overrides(overrides: Mapping[str, Any]) -> str:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, default=repr) for key, value in overrides.items()
    }
    return ",".join(f"{key.removeprefix('training.')}={text}" for key, text in sorted(texts.items()))


def _folder_name(overrides: Mapping[str, Any]) -> str:
    text = _describe_overrides(overrides)
    name = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:_MAX_NAME_LENGTH]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
