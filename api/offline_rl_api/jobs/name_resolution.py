"""Resolves a training job's dataset names to versions, and its run ids to folders. Clients may not give paths."""

import copy
import math
import re
from contextlib import suppress
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.jobs.registered_runs import find_run
from offline_rl_api.request_models import REFERENCE

_MAX_TRIALS = 1000
_DATASET_KEY = re.compile(r"dataset|evaluation\.holdout")
_RUN_KEY = re.compile(r"(modules\..+\.)?init")


def open_registered(reference: str) -> orl.Dataset:
    if not re.fullmatch(REFERENCE, reference):
        raise orl.NotAllowed(f"Here a dataset is NAME or NAME@VERSION, unlike {reference!r}. Register it first.")
    return orl.open_dataset(reference)


class PinnedJob:
    """A validated job whose names are resolved at submission, so that it means the same whenever it runs."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.datasets: list[str] = []
        self.warm_start_runs: list[str] = []
        """The ids of the runs that `init` names."""
        self._run_folders: list[str] = []
        document = {key: copy.deepcopy(value) for key, value in request.items() if value is not None}
        sweep = orl.Job(**document).sweep
        if sweep and math.prod(map(len, sweep.grid.values())) * max(len(sweep.seeds), 1) > _MAX_TRIALS:
            raise orl.InputError(f"A sweep may have at most {_MAX_TRIALS:,} trials here.")
        self.document = {key: self._pin(key, value) for key, value in document.items()}
        if sweep:
            grid = {key: [self._pin(key, value) for value in values] for key, values in sweep.grid.items()}
            self.document["sweep"]["grid"] = grid
        job = orl.Job(**self.document)
        trials = job.trials()
        self.trials = list(trials)
        self.algorithm: str = job.model_dump(include={"algorithm"})["algorithm"]["name"]
        for variant in (job, *trials.values()):
            self._check_only_pinned(variant)

    def _pin(self, key: str, value: Any) -> Any:
        if key == "evaluation.holdout" and isinstance(value, str):
            # It may be a share, such as 20%.
            value = orl.Job(dataset="any", evaluation={"holdout": value}).evaluation.holdout
        if _DATASET_KEY.fullmatch(key) and (isinstance(value, str) or (key == "dataset" and type(value) is int)):
            reference = open_registered(str(value)).reference
            if reference not in self.datasets:
                self.datasets.append(reference)
            return reference
        if _RUN_KEY.fullmatch(key) and isinstance(value, str):
            with suppress(orl.NotFound):
                self._run_folders.append(str(orl.find_policy(value).path))
                return self._run_folders[-1]
            run_id, _, trial = value.partition("/")
            if not run_id.isalnum():
                raise orl.NotAllowed(f"Here {key} is a run's id, ID/TRIAL or a promoted policy, unlike {value!r}.")
            self.warm_start_runs.append(run_id)
            self._run_folders.append(str(hosting.folder_at(find_run(run_id).policy_location(trial or None))))
            return self._run_folders[-1]
        if key == "mix" and isinstance(value, dict):
            return {self._pin("dataset", name): weight for name, weight in value.items()}
        if isinstance(value, dict):
            return {name: self._pin(f"{key}.{name}", child) for name, child in value.items()}
        return value

    def _check_only_pinned(self, job: orl.Job) -> None:
        """Refuses any dataset or `init` that `_pin` did not resolve, however the request spelt its key."""
        for dataset in (job.dataset, job.evaluation.holdout, *job.mix):
            _check_among(dataset, self.datasets)
        for init in (job.init, *(module.init for module in job.modules.values())):
            _check_among(init, self._run_folders)


def _check_among(location: object, pinned: list[str]) -> None:
    if isinstance(location, str) and location not in pinned:
        raise orl.NotAllowed(f"{location!r} is neither a registered dataset nor a run's id.")
