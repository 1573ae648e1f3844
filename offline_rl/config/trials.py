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
from offline_rl.settings import Settings

_LONGEST_NAME = 120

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
    """By the name of each one's folder, which depends on its own values alone."""
    grid = sweep.grid | ({"training.seed": sweep.seeds} if sweep.seeds else {})
    found = {}
    for values in itertools.product(*grid.values()):
        chosen, document = dict(zip(grid, values, strict=True)), _as_given(job)
        del document["sweep"]
        # A section is set before the keys within it.
        for key, value in sorted(chosen.items(), key=lambda pair: pair[0].count(".")):
            assign(document, key, copy.deepcopy(value))
        try:
            found[_folder_name(chosen)] = type(job)(**document)
        except InputError as error:
            raise type(error)(f"The sweep's trial with {_described(chosen)}: {error}") from None
    return found


def _as_given(value: Any) -> Any:
    """Without defaults, which one algorithm's would be unknown keys to another."""
    if isinstance(value, Settings):
        keys = value.model_fields_set | ({"type"} & type(value).model_fields.keys())
        named = {"name": name_of(value)} if isinstance(value, Algorithm) else {}
        return named | {key: _as_given(getattr(value, key)) for key in keys}
    if isinstance(value, dict):
        return {key: _as_given(own) for key, own in value.items()}
    return [_as_given(own) for own in value] if isinstance(value, list) else value


def _described(chosen: Mapping[str, Any]) -> str:
    texts = {key: own if isinstance(own, str) else json.dumps(own, default=repr) for key, own in chosen.items()}
    return ",".join(f"{key.removeprefix('training.')}={text}" for key, text in sorted(texts.items()))


def _folder_name(chosen: Mapping[str, Any]) -> str:
    text = _described(chosen)
    name = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:_LONGEST_NAME]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
