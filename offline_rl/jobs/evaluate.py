"""The `evaluate` verb."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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
from offline_rl.references import require_permission
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.run import ANIMATION, Run, open_run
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
    stored = EvaluationSettings(**run.record.job["evaluation"])
    known: dict[str, Any] | None = (
        {"id": stored.env, "args": stored.env_args} if stored.env else run.record.dataset["environment"]
    )
    if env is None:
        if known is None:
            raise InputError(f"Neither {run.path} nor its dataset names an environment. Pass --env ID or --dataset.")
        env = str(known["id"])
        require_permission(env, allow, f"The run {run.path}")
    arguments = (known["args"] if known and known["id"] == env else {}) | dict(env_args or {})
    policy = load_policy(run.policy_folder(best), allow=allow)
    if episodes is not None and episodes < 1:
        raise InputError("episodes must be at least 1.")
    given = {"episodes": episodes, "seed": seed, "max_steps": max_steps, "runners": runners}
    asked = EvaluationSettings(**stored.model_dump() | {key: own for key, own in given.items() if own is not None})
    count = asked.episodes or EvaluationSettings().episodes
    rollouts = RolloutSpec(env, arguments, asked.envs, asked.max_steps, count, asked.seed)
    with ray_session(), open_evaluator(rollouts, asked.runners, callbacks) as evaluator:
        evaluator.hooks.last_evaluation = run.evaluation
        evaluator.submit(Snapshot.take(policy.modules, policy.mapping, policy.updates))
        (evaluation,) = evaluator.collect(wait=True)
    gif = animation(policy, rollouts) if animate else None
    with adding_to(run):
        RunWriter(run.path).add_evaluation(evaluation)
        if gif is not None:
            write_atomically(run.path / ANIMATION, gif)
    return evaluation


@contextmanager
def adding_to(run: Run) -> Iterator[None]:
    """Rewrites the report afterwards. A result is still worth returning if the folder cannot be written."""
    try:
        yield
        refresh_report(run)
    except (OSError, OfflineRLError) as error:
        warn(f"The result could not be added to {run.path}: {getattr(error, 'strerror', error)}.")
