"""What `estimate` and `compare` need to know of a policy: its settings, its limits and its training data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import FiniteFloat

from offline_rl.config.job import EvaluationSettings
from offline_rl.distributed.cpu_limit import limit_torch_threads
from offline_rl.errors import warn
from offline_rl.evaluation.limits import Limits
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.functions.module import policy_of_function
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.progress_and_deadline import BASE_BUDGET_SECONDS
from offline_rl.evaluation.off_policy.settings import EstimateSettings, discount_for
from offline_rl.jobs.policy_source import PolicySource
from offline_rl.learning.settings import ResourceSettings
from offline_rl.policy.policy import Policy
from offline_rl.runs.lineage import exclude_trained_episodes, training_sets, training_sets_at
from offline_rl.runs.run_record import TrainingSet
from offline_rl.settings_base import Settings, memory_bytes
from offline_rl.storage.dataset import Dataset

_SECONDS_WITHOUT_RUN = 120
"""The time budget of a policy whose training time is not known."""


class _GivenLimits(Settings):
    limits: dict[str, FiniteFloat | Literal["log"]]


@dataclass(frozen=True)
class JudgingSetup:
    policy: Policy
    settings: EstimateSettings
    discount: float
    limits: Limits
    training_sets: list[TrainingSet]
    running: bool
    """Whether it was trained on a running log."""
    memory: int
    device: torch.device
    seconds: float

    def evaluator(self, policy: Policy, holdout_set: HoldoutSet) -> OffPolicyEvaluator:
        return OffPolicyEvaluator(
            policy, holdout_set, self.settings, self.discount, self.memory, self.device, self.limits
        )


def judging_setup(
    source: PolicySource, dataset: Dataset, arguments: Mapping[str, Any], limits: Limits | None
) -> JudgingSetup:
    """`arguments` are estimate settings. Those that are None come from the policy's job, as do other `limits`."""
    settings, resources, seconds = EstimateSettings(), ResourceSettings(), float(_SECONDS_WITHOUT_RUN)
    trained: list[TrainingSet] = []
    policy_limits, discount, measure = {}, None, None
    if source.run is not None:
        record, job = source.run.record, source.run.record.job
        settings, discount = EvaluationSettings(**job["evaluation"]).estimates, job["algorithm"].get("discount")
        resources = ResourceSettings(**job["resources"])
        seconds = BASE_BUDGET_SECONDS + (record.updates / record.updates_per_second if record.updates_per_second else 0)
        trained, policy_limits, measure = training_sets(record), job.get("limits", {}), record.terms.measure
    elif (provenance := source.provenance) is not None:
        trained = [TrainingSet(**training_set) for training_set in provenance["training_sets"]]
        policy_limits, measure = provenance.get("limits", {}), (provenance["verdict"] or {}).get("measure")
    elif isinstance(source.actor, Policy):
        trained = (source.actor.folder and training_sets_at(source.actor.folder)) or [TrainingSet.unknown(source.name)]
        if not trained[0].known:
            warn(
                f"It is not known what {source.name} was trained on, so its estimates are doubted, and it has no "
                "limits of its own. Name its run, or promote it."
            )
    settings = EstimateSettings(
        **settings.model_dump() | {key: value for key, value in arguments.items() if value is not None}
    )
    limit_torch_threads()
    memory = memory_bytes(resources.memory)
    # The run may have been trained on a GPU that this machine lacks.
    use_gpu = resources.device != "cpu" and torch.cuda.is_available()
    return JudgingSetup(
        policy=source.actor if isinstance(source.actor, Policy) else policy_of_function(source.actor, dataset, memory),
        settings=settings,
        discount=discount_for(settings, discount),
        limits=policy_limits | _GivenLimits(limits=dict(limits or {})).limits,
        training_sets=trained,
        running=measure == "reward_per_step",
        memory=memory,
        device=torch.device("cuda" if use_gpu else "cpu"),
        seconds=settings.max_seconds or seconds,
    )


def all_episodes(dataset: Dataset) -> HoldoutSet:
    return HoldoutSet(dataset, np.ones(len(dataset.index), bool))


def unseen_episodes(holdout_set: HoldoutSet, setups: Sequence[JudgingSetup]) -> HoldoutSet:
    """Those that none of the policies, nor any that they started from, was trained on."""
    left_out, trained_on = 0, False
    for setup in setups:
        holdout_set = exclude_trained_episodes(
            replace(holdout_set, left_out=0), setup.policy, setup.training_sets, setup.memory
        )
        left_out, trained_on = left_out + holdout_set.left_out, trained_on or holdout_set.trained_on
    running = any(setup.running for setup in setups)
    return replace(holdout_set, left_out=left_out, trained_on=trained_on, running=running)
