"""The `evaluate` verb."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from offline_rl.code_references import require_permission
from offline_rl.config.job import EvaluationSettings
from offline_rl.distributed.ray_session import ray_session
from offline_rl.errors import InputError, OfflineRLError, warn
from offline_rl.evaluation.rollouts.animation import animation
from offline_rl.evaluation.rollouts.evaluator import open_evaluator
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath
from offline_rl.policy.saving import Snapshot, load_policy
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.run import ANIMATION_FILE, Run, open_run
from offline_rl.runs.writer import RunWriter


def evaluate(
    run: Run | AnyPath | str,
    *,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    max_steps: int | None = None,
    runners: int | None = None,
    callbacks: Iterable[Any] = (),
    animate: bool = False,
    best: bool = False,
    allow: Collection[str] = (),
) -> Evaluation:
    """Tries a run's policy in an environment, and adds the result to its report.

    What is not given comes from the run's `evaluation` settings. The job's callbacks are not called again.
    """
    run = open_run(run)
    run_settings = EvaluationSettings(**run.record.job["evaluation"])
    run_env: dict[str, Any] | None = (
        {"id": run_settings.env, "args": run_settings.env_args}
        if run_settings.env
        else run.record.dataset["environment"]
    )
    if env is None:
        if run_env is None:
            raise InputError(f"Neither {run.path} nor its dataset names an environment. Pass --env ID or --dataset.")
        env = str(run_env["id"])
        require_permission(env, allow, f"The run {run.path}")
    merged_env_args = (run_env["args"] if run_env and run_env["id"] == env else {}) | dict(env_args or {})
    policy = load_policy(run.policy_folder(best), allow=allow)
    if episodes is not None and episodes < 1:
        raise InputError("episodes must be at least 1.")
    arguments = {"episodes": episodes, "seed": seed, "max_steps": max_steps, "runners": runners}
    overrides = {key: value for key, value in arguments.items() if value is not None}
    settings = EvaluationSettings(**run_settings.model_dump() | overrides)
    count = settings.episodes or EvaluationSettings().episodes
    rollouts = RolloutSpec(env, merged_env_args, settings.envs, settings.max_steps, count, settings.seed)
    with ray_session(), open_evaluator(rollouts, settings.runners, callbacks) as evaluator:
        evaluator.hooks.last_evaluation = run.evaluation
        evaluator.submit(Snapshot.take(policy.modules, policy.mapping, policy.updates))
        (evaluation,) = evaluator.collect(wait=True)
    gif = animation(policy, rollouts) if animate else None
    with adding_to(run):
        RunWriter(run.path).add_evaluation(evaluation)
        if gif is not None:
            write_atomically(run.path / ANIMATION_FILE, gif)
    return evaluation


@contextmanager
def adding_to(run: Run) -> Iterator[None]:
    """For a block that adds a result to the run, after which the report is rewritten.

    A failure to write only warns, since the result is still worth returning.
    """
    try:
        yield
        refresh_report(run)
    except (OSError, OfflineRLError) as error:
        warn(f"The result could not be added to {run.path}: {getattr(error, 'strerror', error)}.")
