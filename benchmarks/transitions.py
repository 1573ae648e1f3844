"""A dataset of flat observations and actions as arrays, which the peers read."""

import numpy as np
from gymnasium.spaces import Box


def save_transitions(dataset, path):
    """Writes an npz file. A step without a next observation is left out."""
    episodes = [episode for episode in dataset.episodes() if len(episode.observations) > 1]
    lengths = [len(episode.observations) - 1 for episode in episodes]
    actions = dataset.spaces["agent"].action
    np.savez(
        path,
        observations=np.concatenate([episode.observations for episode in episodes]).astype(np.float32),
        actions=np.concatenate([episode.actions[:steps] for episode, steps in zip(episodes, lengths, strict=True)]),
        rewards=np.concatenate([episode.rewards[:steps] for episode, steps in zip(episodes, lengths, strict=True)]),
        lengths=lengths,
        terminated=[episode.end == "terminated" for episode in episodes],
        bounds=[actions.low, actions.high] if isinstance(actions, Box) else [],
    )


def load_episodes(path):
    """The episodes and the action bounds. An episode is (T + 1 observations, T actions, T rewards, terminated)."""
    with np.load(path) as file:
        stops = np.cumsum(file["lengths"])
        observations = np.split(file["observations"], (stops + np.arange(1, len(stops) + 1))[:-1])
        actions, rewards = (np.split(file[name], stops[:-1]) for name in ("actions", "rewards"))
        return list(zip(observations, actions, rewards, file["terminated"], strict=True)), file["bounds"]
