"""Opens the evaluators that a job asks for: rollouts, and off-policy estimates on its holdout."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace

from offline_rl.code_references import PermissionNeeded, require_permission
from offline_rl.config.job import Job
from offline_rl.episodes.environments import EnvironmentUnavailable, WrongArguments
from offline_rl.errors import InputError, NotAllowed, warn
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.settings import EstimateSettings, discount_for
from offline_rl.evaluation.rollouts.animation import animation
from offline_rl.evaluation.rollouts.evaluator import RolloutEvaluator, open_evaluator
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.fs.atomic import write_atomically
from offline_rl.learning.hardware import Hardware
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import Snapshot
from offline_rl.registry.usage_locks import lock_version
from offline_rl.runs.lineage import exclude_trained_episodes, training_sets
from offline_rl.runs.run import ANIMATION_FILE, Run
from offline_rl.runs.run_record import RunRecord
from offline_rl.settings_base import memory_bytes
from offline_rl.storage.dataset import Dataset


def open_rollout_evaluator(
    job: Job, dataset: Dataset, allow: Collection[str], stack: ExitStack
) -> tuple[RolloutEvaluator | None, list[str]]:
    """The evaluator, if there are rollouts, and warnings for the run's record.

    An environment that the job names must be available. The dataset's is skipped with a warning if it is not.
    """
    settings = job.evaluation
    dataset_env = dataset.manifest.environment
    env_id = settings.env or (dataset_env.id if dataset_env else None)
    if settings.episodes == 0:
        return None, []
    if env_id is None:
        for key in ("env_args", "runners"):
            if getattr(settings, key):
                raise InputError(f"evaluation.{key} are set, but neither the job nor the dataset names an environment.")
        return None, []
    arguments = (dataset_env.args if dataset_env and dataset_env.id == env_id else {}) | settings.env_args
    try:
        if settings.env is None:
            require_permission(env_id, allow, f"The dataset {dataset.reference}")
        rollouts = RolloutSpec(env_id, arguments, settings.envs, settings.max_steps, settings.episodes, settings.seed)
        return stack.enter_context(open_evaluator(rollouts, settings.runners, job.callbacks)), []
    except (EnvironmentUnavailable, PermissionNeeded, NotAllowed) as error:
        if settings.env is not None or (settings.env_args and isinstance(error, WrongArguments)):
            raise
        message = f"Training without rollouts. {error}"
        warn(message)
        return None, [message]


def check_rollouts(job: Job, policy: Policy, evaluator: RolloutEvaluator | None) -> None:
    """Raises now what playing or drawing this policy's episodes would raise after training."""
    if evaluator is not None:
        policy.check_spaces(evaluator.spaces)
    if job.evaluation.animate:
        if evaluator is None:
            raise InputError("evaluation.animate needs rollouts, and this job has none.")
        animation(policy, evaluator.rollouts, steps=1)


def save_animation(job: Job, run: Run, snapshot: Snapshot, evaluator: RolloutEvaluator | None) -> None:
    if job.evaluation.animate and evaluator is not None:
        write_atomically(run.path / ANIMATION_FILE, animation(snapshot.restore(), evaluator.rollouts))


def open_off_policy_evaluator(
    job: Job, holdout: HoldoutSet | None, fitted: Snapshot, record: RunRecord, hardware: Hardware, stack: ExitStack
) -> OffPolicyEvaluator | None:
    """`fitted` has the pieces of the policies that it is to judge."""
    settings = job.evaluation.estimates
    if holdout is None:
        if settings != EstimateSettings():
            warn(
                "evaluation.estimates will apply only to a later `evaluate` on a dataset, since the job has no holdout."
            )
        return None
    stack.enter_context(lock_version(holdout.dataset.name, holdout.dataset.version))
    policy = fitted.restore()
    discount = discount_for(settings, job.algorithm.model_dump().get("discount"))
    memory = memory_bytes(job.resources.memory)
    holdout = exclude_trained_episodes(holdout, policy, training_sets(record), memory)
    holdout = replace(holdout, running=record.terms.measure == "reward_per_step")
    return OffPolicyEvaluator(policy, holdout, settings, discount, memory, hardware.local_device, job.limits)
