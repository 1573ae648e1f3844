"""Turns the names in a training job into what they mean now. A client can name no path."""

import copy
import math
import re
from typing import Any

import offline_rl as orl
from offline_rl_api.jobs.run_folders import find_run, policy_location, run_folder
from offline_rl_api.request_models import REFERENCE

_MOST_TRIALS = 1000
_DATASET_KEY, _RUN_KEY = re.compile(r"dataset|evaluation\.holdout"), re.compile(r"(modules\..+\.)?init")


def registered(reference: str) -> orl.Dataset:
    if not re.fullmatch(REFERENCE, reference):
        raise orl.NotAllowed(f"Here a dataset is NAME or NAME@VERSION, unlike {reference!r}. Register it first.")
    return orl.open_dataset(reference)


class PinnedJob:
    def __init__(self, given: dict[str, Any]) -> None:
        self.datasets: list[str] = []
        self.after: list[str] = []
        """The runs that it starts from."""
        self._runs: list[str] = []
        document = {key: copy.deepcopy(value) for key, value in given.items() if value is not None}
        sweep = orl.Job(**document).sweep
        if sweep and math.prod(map(len, sweep.grid.values())) * max(len(sweep.seeds), 1) > _MOST_TRIALS:
            raise orl.InputError(f"A sweep may have at most {_MOST_TRIALS:,} trials here.")
        self.document = {key: self._pinned(key, value) for key, value in document.items()}
        if sweep:
            grid = {key: [self._pinned(key, own) for own in values] for key, values in sweep.grid.items()}
            self.document["sweep"]["grid"] = grid
        job = orl.Job(**self.document)
        trials = job.trials()
        self.trials = list(trials)
        for each in (job, *trials.values()):
            self._check(each)

    def _pinned(self, key: str, value: Any) -> Any:
        if _DATASET_KEY.fullmatch(key) and (isinstance(value, str) or (key == "dataset" and type(value) is int)):
            if (reference := registered(str(value)).reference) not in self.datasets:
                self.datasets.append(reference)
            return reference
        if _RUN_KEY.fullmatch(key) and isinstance(value, str):
            run_id, _, trial = value.partition("/")
            if not run_id.isalnum():
                raise orl.NotAllowed(f"Here {key} is a run's id, or ID/TRIAL, unlike {value!r}.")
            self.after.append(run_id)
            self._runs.append(str(run_folder(policy_location(find_run(run_id), trial or None))))
            return self._runs[-1]
        if isinstance(value, dict):
            return {name: self._pinned(f"{key}.{name}", own) for name, own in value.items()}
        return value

    def _check(self, job: orl.Job) -> None:
        """However a name was spelt, the job that comes of it must hold only what was pinned."""
        starts = [job.init, *(own.init for own in job.modules.values())]
        places = [(own, self.datasets) for own in (job.dataset, job.evaluation.holdout)]
        for place, known in places + [(own, self._runs) for own in starts]:
            if isinstance(place, str) and place not in known:
                raise orl.NotAllowed(f"{place!r} is neither a registered dataset nor a run's id.")
