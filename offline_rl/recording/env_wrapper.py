"""A Gymnasium wrapper that records every episode played in it as a dataset."""

from typing import Any, SupportsFloat

import gymnasium as gym

from offline_rl.episodes.environments import spaces_of
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.evaluation.rollouts.env_adapters import Turn
from offline_rl.evaluation.rollouts.live_episode import LiveEpisode
from offline_rl.policy.actor_protocol import Decision
from offline_rl.recording.recorder import Recorder
from offline_rl.registry.dataset_writer import DatasetWriter
from offline_rl.storage.dataset import Dataset


class RecordEpisodes(gym.Wrapper[Any, Any, Any, Any]):
    """Logs every episode, and registers them as the next version of `name` when the environment is closed.

    An episode that a reset or the closing cuts short is kept as unfinished. `env_id` and `env_args` say how to make
    the environment for evaluation; by default it is the wrapped one's own, if no other wrapper changes it.
    """

    def __init__(
        self, env: gym.Env[Any, Any], name: str, *, env_id: str | None = None, env_args: dict[str, Any] | None = None
    ) -> None:
        super().__init__(env)
        if env_id is None and env_args is None and env.spec is not None and not env.spec.additional_wrappers:
            env_id = env.spec.id
            env_args = {key: argument for key, argument in env.spec.kwargs.items() if key != "render_mode"}
            if env.spec.max_episode_steps:
                env_args["max_episode_steps"] = env.spec.max_episode_steps
        self._writer = DatasetWriter(name, spaces=spaces_of(env), env=env_id, env_args=env_args)
        self._recorder = Recorder(spaces_of(env), self._writer.source.warnings)
        self._episode: LiveEpisode | None = None

    @property
    def dataset(self) -> Dataset | None:
        """Set once the environment is closed, if it had any step."""
        return self._writer.dataset

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._store()
        view = self.env.reset(seed=seed, options=options)
        self._episode = LiveEpisode(len(self._writer), 0)
        self._episode.add_turn(Turn({SINGLE_AGENT: view}))
        return view

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._episode is None:
            raise gym.error.ResetNeeded("Call reset() before the first step, and after an episode has ended.")
        observation, reward, terminated, truncated, info = outcome = self.env.step(action)
        turn = Turn(rewards={SINGLE_AGENT: float(reward)})
        turn.add(SINGLE_AGENT, (observation, info), terminated, truncated)
        # Detached meanwhile, so that an episode whose step is refused is dropped and not stored half updated.
        episode, self._episode = self._episode, None
        episode.add_decisions({SINGLE_AGENT: Decision(action)})
        episode.add_turn(turn)
        self._episode = episode
        if terminated or truncated:
            self._store()
        return outcome

    def _store(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None and episode.steps:
            self._writer.add(self._recorder.convert(episode))

    def close(self) -> None:
        try:
            self._store()
        finally:
            if len(self._writer):
                self._writer.close()
            self._writer.discard()
            super().close()
