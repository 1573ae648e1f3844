"""Opens what a verb was given as a policy: a run, a folder, a promoted name, a Policy or a function."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from offline_rl.code_references import resolve
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.function_actor import FunctionActor
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import DESCRIPTION, load_policy
from offline_rl.registry.promoted_policies import promoted_unless_path
from offline_rl.registry.run_queries import select_runs
from offline_rl.runs.catalogue import entry_called
from offline_rl.runs.run import Run

AnyPolicy = Run | Policy | AnyPath | str | Callable[..., Any]


@dataclass(frozen=True)
class PolicySource:
    actor: Policy | FunctionActor
    name: str
    run: Run | None = None
    """The run in whose folder the policy lies."""
    is_run: bool = False
    """Whether that run itself was named, so that results are added to its report."""

    @property
    def provenance(self) -> dict[str, Any] | None:
        return self.actor.provenance if isinstance(self.actor, Policy) else None


def run_named_by(place: AnyPath | str) -> Run | None:
    """The run in that folder, or of that name or id. A folder, and then a promoted policy, come before a run's name."""
    if Run.is_at(place):
        return Run(place)
    if not isinstance(place, str) or (locate(place) / DESCRIPTION).is_file():
        return None
    if (promoted := promoted_unless_path(place)) is not None:
        if any(entry.name == place for entry in select_runs(search=place)):
            warn(f"A run is called {place!r} too, but the name means {promoted.reference}. Give the run by its id.")
        return None
    entry = entry_called(place)
    return None if entry is None else Run(entry.path)


def open_policy(policy: AnyPolicy, allow: Collection[str], best: bool = False) -> PolicySource:
    if isinstance(policy, AnyPath | str) and not _names_function(policy):
        policy = run_named_by(policy) or policy
    if isinstance(policy, Run):
        return PolicySource(load_policy(policy.policy_folder(best), allow=allow), str(policy.path), policy, is_run=True)
    if best:
        raise InputError("Only a run has best weights. Name the run's folder.")
    if isinstance(policy, Policy):
        return PolicySource(policy, _promoted_name(policy) or f"a policy after {policy.updates} updates")
    if _names_function(policy):
        function = resolve(str(policy))
        if not callable(function):
            raise InputError(f"{policy!r} is not a function.")
        return PolicySource(FunctionActor(function), str(policy))
    if isinstance(policy, AnyPath | str):
        loaded, folder = load_policy(policy, allow=allow), locate(policy).resolve()
        if name := _promoted_name(loaded):
            return PolicySource(loaded, name)
        # A run keeps policies in policy/, best/ and checkpoints/N/.
        run = next((Run(path) for path in (folder.parent, folder.parent.parent) if Run.is_at(path)), None)
        return PolicySource(loaded, str(folder), run)
    if not callable(policy):
        raise InputError(f"A policy is a run, a folder, a promoted name, a Policy or a function, unlike {policy!r}.")
    return PolicySource(FunctionActor(policy), getattr(policy, "__qualname__", type(policy).__name__))


def _names_function(policy: object) -> bool:
    if not isinstance(policy, str) or ":" not in policy or "://" in policy:
        return False
    # A run's name may hold a colon too.
    return not locate(policy).exists() and " " not in policy


def _promoted_name(policy: Policy) -> str | None:
    return None if policy.provenance is None else f"{policy.provenance['name']}@{policy.provenance['version']}"
