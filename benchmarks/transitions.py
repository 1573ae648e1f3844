"""A dataset of flat observations and actions as arrays, which the peers read."""

import numpy as np
from gymnasium.spaces import Box


def save_transitions(dataset, path):
    """A step without a known successor is left out."""
    episodes = [own for own in dataset.episodes() if len(own.observations) > 1]
    lengths = [len(own.observations) - 1 for own in episodes]
    actions = dataset.spaces["agent"].action
    np.savez(
        path,
        observations=np.concatenate([own.observations for own in episodes]).astype(np.float32),
        actions=np.concatenate([own.actions[:steps] for own, steps in zip(episodes, lengths, strict=True)]),
        rewards=np.concatenate([own.rewards[:steps] for own, steps in zip(episodes, lengths, strict=True)]),
        lengths=lengths,
        terminated=[own.end == "terminated" for own in episodes],
        bounds=[actions.low, actions.high] if isinstance(actions, Box) else [],
    )


def load_episodes(path):
    """Each as observations, actions, rewards and whether it terminated. It has one more observation than steps."""
    with np.load(path) as file:
        stops = np.cumsum(file["lengths"])
        observations = np.split(file["observations"], (stops + np.arange(1, len(stops) + 1))[:-1])
        actions, rewards = (np.split(file[name], stops[:-1]) for name in ("actions", "rewards"))
        return list(zip(observations, actions, rewards, file["terminated"], strict=True)), file["bounds"]
