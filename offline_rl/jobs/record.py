"""The `record` verb."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from offline_rl.code_references import resolve
from offline_rl.distributed.engine import Engine
from offline_rl.episodes.episode import MultiAgentEpisode
from offline_rl.errors import InputError
from offline_rl.evaluation.rollouts.env_runner import EnvRunner
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.policy.actor_protocol import Actor
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import load_policy
from offline_rl.progress import progress_bar
from offline_rl.recording.behaviour_policies import FunctionActor, RandomActor
from offline_rl.recording.recorder import Recorder
from offline_rl.registry.dataset_writer import DatasetWriter
from offline_rl.runs.run import Run
from offline_rl.storage.dataset import Dataset


def record(
    env: str,
    *,
    name: str,
    episodes: int,
    policy: Policy | Run | AnyPath | str | Callable[..., Any] = "random",
    env_args: Mapping[str, Any] | None = None,
    seed: int = 0,
    sample: bool | None = None,
    envs: int = 1,
    max_steps: int | None = None,
    callbacks: Iterable[Any] = (),
    engine: Engine = "auto",
    allow: Collection[str] = (),
    progress: bool = True,
) -> Dataset:
    """Plays episodes and stores them as the next version of `name`.

    `policy` is "random", a trained policy or its run, or a function of the observation, itself or as `module:function`.
    `sample` makes a trained policy draw its actions.
    """
    actor, policy_name = _actor(policy, allow)
    if sample is not None and not isinstance(actor, Policy):
        raise InputError("Only a trained policy can be told whether to sample.")
    with (
        EnvRunner(env, env_args, envs=envs, max_steps=max_steps, callbacks=callbacks) as runner,
        progress_bar("record", episodes, "episodes", progress) as advance,
    ):
        writer = DatasetWriter(name, spaces=runner.spaces, env=env, env_args=env_args, engine=engine)
        recorder = Recorder(runner.spaces, writer.source.warnings)
        origin = writer.source.origin
        origin |= {"format": "recording", "policy": policy_name, "seed": seed}

        def recorded_episodes() -> Iterator[MultiAgentEpisode]:
            for episode in runner.run(actor, episodes, seed, sample):
                advance(episode.index + 1, "")
                yield recorder.convert(episode)
            origin.update(metrics=runner.hooks.take_logged())

        return writer.add_all(recorded_episodes())


def _actor(policy: Any, allow: Collection[str]) -> tuple[Actor, str]:
    """The actor, and how the manifest names it."""
    if isinstance(policy, Policy):
        return policy, f"a policy after {policy.updates} updates"
    if policy == "random":
        return RandomActor(), "random"
    if isinstance(policy, str) and ":" in policy and "://" not in policy and not locate(policy).exists():
        function = resolve(policy)
        if not callable(function):
            raise InputError(f"{policy!r} is not a function.")
        return FunctionActor(function), policy
    if isinstance(policy, Run | AnyPath | str):
        folder = policy.path if isinstance(policy, Run) else locate(policy)
        loaded = load_policy(folder, allow=allow)
        if loaded.provenance is not None:
            return loaded, f"{loaded.provenance['name']}@{loaded.provenance['version']}"
        return loaded, str(folder.resolve())
    if not callable(policy):
        raise InputError(f"policy must be 'random', a run, a Policy or a function, got {policy!r}.")
    return FunctionActor(policy), getattr(policy, "__qualname__", type(policy).__name__)
