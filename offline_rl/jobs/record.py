"""The `record` verb."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from offline_rl.distributed.engine import Engine
from offline_rl.episodes.episode import MultiAgentEpisode
from offline_rl.errors import InputError
from offline_rl.evaluation.rollouts.env_runner import EnvRunner
from offline_rl.jobs.policy_source import AnyPolicy, open_policy
from offline_rl.policy.actor_protocol import Actor
from offline_rl.policy.policy import Policy
from offline_rl.progress import ProgressBar
from offline_rl.recording.random_actor import RandomActor
from offline_rl.recording.recorder import Recorder
from offline_rl.registry.dataset_writer import DatasetWriter
from offline_rl.storage.dataset import Dataset


def record(
    env: str,
    *,
    name: str,
    episodes: int,
    policy: AnyPolicy = "random",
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
        ProgressBar("record", progress, episodes, "episodes") as bar,
    ):
        writer = DatasetWriter(name, spaces=runner.spaces, env=env, env_args=env_args, engine=engine)
        recorder = Recorder(runner.spaces, writer.source.warnings)
        origin = writer.source.origin
        origin |= {"format": "recording", "policy": policy_name, "seed": seed}

        def recorded_episodes() -> Iterator[MultiAgentEpisode]:
            for episode in runner.run(actor, episodes, seed, sample):
                bar.advance(episode.index + 1, phase="recording")
                yield recorder.convert(episode)
            origin.update(metrics=runner.hooks.take_logged())

        return writer.add_all(recorded_episodes())


def _actor(policy: AnyPolicy, allow: Collection[str]) -> tuple[Actor, str]:
    """The actor, and how the manifest names it."""
    if policy == "random":
        return RandomActor(), "random"
    source = open_policy(policy, allow)
    return source.actor, source.name
