"""The `compare` verb."""

from collections.abc import Collection
from typing import Literal

from offline_rl.evaluation.function_actor import FunctionActor
from offline_rl.evaluation.limits import Limits
from offline_rl.evaluation.off_policy.comparison import Comparison, compare_judgements
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.jobs.judging_setup import all_episodes, judging_setup, unseen_episodes
from offline_rl.jobs.policy_source import AnyPolicy, open_policy
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import Snapshot
from offline_rl.progress import ProgressBar
from offline_rl.registry.datasets import Reference, open_dataset

_FIRST_TIME_SHARE = 0.65
"""The first policy to be judged also fits the models that both use."""


def compare(
    new: AnyPolicy,
    old: AnyPolicy,
    dataset: Reference,
    *,
    behaviour: Literal["logged", "fitted"] | None = None,
    fqe_updates: int | None = None,
    max_seconds: float | None = None,
    limits: Limits | None = None,
    allow: Collection[str] = (),
    progress: bool = True,
) -> Comparison:
    """Judges whether one policy is better than another, on the logged episodes that neither was trained on.

    Each is a run, a policy's folder, a promoted name, a Policy or a function. What is not given comes from the new
    policy's job, and `limits` are added to its own.
    """
    new_source, old_source = open_policy(new, allow), open_policy(old, allow)
    logged = open_dataset(dataset)
    arguments = {"behaviour": behaviour, "fqe_updates": fqe_updates, "max_seconds": max_seconds}
    with ProgressBar("comparing", progress) as bar:
        setup, old_setup = (judging_setup(source, logged, arguments, limits) for source in (new_source, old_source))
        episodes = unseen_episodes(all_episodes(logged), [setup, old_setup])
        evaluator, old_evaluator = (setup.evaluator(side.policy, episodes) for side in (setup, old_setup))
        old_evaluator.models = evaluator.models
        monitor = ProgressMonitor(bar.stage, max_seconds or setup.seconds + old_setup.seconds)
        if _are_same(new_source.actor, old_source.actor):
            first = second = evaluator.judge(setup.policy, True, monitor)
        else:
            first = evaluator.judge(setup.policy, True, monitor.part(_FIRST_TIME_SHARE))
            second = old_evaluator.judge(old_setup.policy, True, monitor)
    # A verdict against `log` is one against the dataset's own policy.
    against = "log()" if old_source.name == "log" else old_source.name
    return compare_judgements(first, second, against, setup.limits)


def _are_same(first: Policy | FunctionActor, second: Policy | FunctionActor) -> bool:
    if isinstance(first, Policy) and isinstance(second, Policy):
        left, right = (Snapshot.take(policy.modules, policy.mapping, 0) for policy in (first, second))
        return left.description == right.description and all(
            tensor.equal(right.weights[name]) for name, tensor in left.weights.items()
        )
    return isinstance(first, FunctionActor) and isinstance(second, FunctionActor) and first.function == second.function
