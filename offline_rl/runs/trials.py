"""The ordinary jobs that a job with a `sweep` stands for."""

import copy
import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.catalogue import name_of
from offline_rl.errors import InputError
from offline_rl.runs.job import Job
from offline_rl.runs.job_file import assign
from offline_rl.settings import Settings

_LONGEST_NAME = 120


def trials(job: Job) -> dict[str, Job]:
    """By the name of each one's folder, which depends on its own values alone."""
    assert job.sweep is not None
    grid, found = job.sweep.grid | ({"training.seed": job.sweep.seeds} if job.sweep.seeds else {}), {}
    for values in itertools.product(*grid.values()):
        chosen, document = dict(zip(grid, values, strict=True)), _as_given(job)
        del document["sweep"]
        # A section is set before the keys within it.
        for key, value in sorted(chosen.items(), key=lambda pair: pair[0].count(".")):
            assign(document, key, copy.deepcopy(value))
        try:
            found[_folder_name(chosen)] = Job(**document)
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
