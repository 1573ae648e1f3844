"""The `evaluate` verb."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from offline_rl.code_references import require_permission
from offline_rl.config.job import EvaluationSettings
from offline_rl.cures import cure
from offline_rl.distributed.ray_session import ray_session
from offline_rl.errors import InputError, OfflineRLError, warn
from offline_rl.evaluation.function_actor import FunctionActor
from offline_rl.evaluation.rollouts.animation import animation
from offline_rl.evaluation.rollouts.evaluator import open_evaluator
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.fs.atomic import write_atomically
from offline_rl.jobs.policy_source import AnyPolicy, PolicySource, open_policy
from offline_rl.policy.saving import Snapshot
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.registration import register
from offline_rl.runs.run import ANIMATION_FILE, Run
from offline_rl.runs.writer import RunWriter

_BEST_SEED_OFFSET = 250_000
"""The episodes that picked the best weights would flatter them."""


def evaluate(
    run: AnyPolicy,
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
    """Tries a run, a policy's folder, a promoted name, a Policy or a function in an environment.

    What is not given comes from a run's `evaluation` settings, and the result is added to its report. The job's
    callbacks are not called again.
    """
    source = open_policy(run, allow, best)
    if episodes is not None and episodes < 1:
        raise InputError("episodes must be at least 1.")
    if animate and not source.is_run:
        raise InputError("An animation goes in a run's report, so it needs the run's folder.")
    run_settings = EvaluationSettings(**({} if source.run is None else source.run.record.job["evaluation"]))
    if best and seed is None:
        seed = run_settings.seed + _BEST_SEED_OFFSET
    arguments = {"episodes": episodes, "seed": seed, "max_steps": max_steps, "runners": runners}
    overrides = {key: value for key, value in arguments.items() if value is not None}
    settings = EvaluationSettings(**run_settings.model_dump() | overrides)
    env, merged_env_args = _environment(source, settings, env, env_args or {}, allow)
    count = settings.episodes or EvaluationSettings().episodes
    rollouts = RolloutSpec(env, merged_env_args, settings.envs, settings.max_steps, count, settings.seed)
    policy = source.actor
    if isinstance(policy, FunctionActor):
        if settings.runners:
            raise InputError("A function is called in this process, so it cannot use runners.")
        with rollouts.runner(callbacks) as runner:
            return runner.evaluate(policy, count, settings.seed)
    with ray_session(), open_evaluator(rollouts, settings.runners, callbacks) as evaluator:
        evaluator.hooks.last_evaluation = None if source.run is None else source.run.evaluation
        evaluator.submit(Snapshot.take(policy.modules, policy.mapping, policy.updates))
        (evaluation,) = evaluator.collect(wait=True)
    if source.run is not None and source.is_run:
        gif = animation(policy, rollouts) if animate else None
        with adding_to(source.run):
            RunWriter(source.run.path).add_evaluation(evaluation)
            if gif is not None:
                write_atomically(source.run.path / ANIMATION_FILE, gif)
    return evaluation


def _environment(
    source: PolicySource,
    settings: EvaluationSettings,
    env: str | None,
    env_args: Mapping[str, Any],
    allow: Collection[str],
) -> tuple[str, dict[str, Any]]:
    """The environment, by default the run's, and its arguments over any that the run has for it."""
    run_env: dict[str, Any] | None = None if source.run is None else source.run.record.dataset["environment"]
    if settings.env:
        run_env = {"id": settings.env, "args": settings.env_args}
    if env is None:
        advice = f"Pass {cure(env=...)} or {cure(dataset=...)}."
        if source.run is None:
            raise InputError(f"{source.name} names no environment. {advice}")
        if run_env is None:
            raise InputError(f"Neither {source.name} nor its dataset names an environment. {advice}")
        env = str(run_env["id"])
        require_permission(env, allow, f"The run {source.run.path}")
    return env, (run_env["args"] if run_env and run_env["id"] == env else {}) | dict(env_args)


@contextmanager
def adding_to(run: Run) -> Iterator[None]:
    """For a block that adds a result to the run, after which the report is rewritten.

    A failure to write only warns, since the result is still worth returning.
    """
    try:
        yield
        refresh_report(run)
        register(run.path)
    except (OSError, OfflineRLError) as error:
        warn(f"The result could not be added to {run.path}: {getattr(error, 'strerror', error)}.")
