"""The `evaluate` verb."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError, warn
from offline_rl.evaluation.results import Evaluation
from offline_rl.evaluation.runner import EnvRunner
from offline_rl.policy.saving import load_policy
from offline_rl.references import require_permission
from offline_rl.reports.report import report
from offline_rl.runs.job import EvaluationSettings
from offline_rl.runs.run import Run, open_run


def evaluate(
    run: Run | Path | str,
    *,
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    max_steps: int | None = None,
    callbacks: Iterable[Any] = (),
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
            raise InputError(f"Neither {run.path} nor its dataset names an environment. Pass --env ID.")
        env = str(known["id"])
        require_permission(env, allow, f"The run {run.path}")
    arguments = (known["args"] if known and known["id"] == env else {}) | dict(env_args or {})
    policy = load_policy(run.path, allow=allow)
    limit = stored.max_steps if max_steps is None else max_steps
    count = (stored.episodes or EvaluationSettings().episodes) if episodes is None else episodes
    with EnvRunner(env, arguments, envs=stored.envs, max_steps=limit, callbacks=callbacks) as runner:
        runner.hooks.last_evaluation = run.evaluation
        evaluation = runner.evaluate(policy, count, stored.seed if seed is None else seed)
    try:
        run.add_evaluation(evaluation)
        report(run)
    except OSError as error:
        warn(f"The result could not be added to {run.path}: {error.strerror}.")
    return evaluation
