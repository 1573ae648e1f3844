"""What depends on a dataset version or on a run, and so should be named before that is deleted."""

from dataclasses import dataclass

from offline_rl.formatting import listing
from offline_rl.registry.promoted_policies import PromotedPolicy, all_policy_versions
from offline_rl.registry.run_queries import RunEntry, runs_that_need, select_runs


@dataclass(frozen=True)
class Dependents:
    runs: list[RunEntry]
    policies: list[PromotedPolicy]

    def __bool__(self) -> bool:
        return bool(self.runs or self.policies)

    def __str__(self) -> str:
        names = {"runs": [run.name for run in self.runs], "policies": [policy.reference for policy in self.policies]}
        return "; ".join(f"{kind} {listing(listed)}" for kind, listed in names.items() if listed)


def dependents_of_version(reference: str) -> Dependents:
    """Those that need it to resume, to be judged by their holdout, or to keep their training data out of a verdict."""
    policies = [
        policy
        for policy in all_policy_versions()
        if any(training_set["dataset"] == reference for training_set in policy.provenance["training_sets"])
    ]
    return Dependents(runs_that_need(reference), policies)


def dependents_of_run(run: RunEntry) -> Dependents:
    """The runs that started from it, and the policies that were promoted from it or from its trials."""
    ids = {run.id, *(trial.id for trial in select_runs(sweep=run.id))}
    return Dependents(
        [later for later in runs_that_need(run.location) if later.id not in ids],
        [policy for policy in all_policy_versions() if policy.provenance.get("run_id") in ids],
    )
