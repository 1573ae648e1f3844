"""What a stored dataset holds and what a stored policy does, as JSON."""

import json
from operator import itemgetter

import numpy as np

import offline_rl as orl
from offline_rl.episodes.spaces import map_values

_FIELDS = ("observations", "actions", "rewards", "end", "action_logps", "action_masks", "infos", "env_steps")
_LABELS = ("id", "group", "start_time", "end_time", "tags")


def _plain(value):
    return json.loads(json.dumps(value, default=lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else str(leaf)))


def _trajectories(dataset):
    for episode in dataset.episodes():
        yield from getattr(episode, "agents", {"agent": episode}).items()


def content_of(dataset):
    episodes = [
        [agent, *(getattr(trajectory, name) for name in _FIELDS + _LABELS)]
        for agent, trajectory in _trajectories(dataset)
    ]
    return _plain({"fingerprint": dataset.fingerprint, "episodes": episodes})


def decisions_of(run):
    """A greedy and a drawn action at each step of its training data, with memory carried along."""
    policy, actions = orl.load_policy(run), []
    dataset = orl.open_dataset(orl.load_job(run / "job.yaml").dataset)
    for agent, trajectory in _trajectories(dataset):
        state, vocabularies = None, dataset.summary()["agents"][agent]["vocabularies"]
        for step in range(len(trajectory)):
            observation = map_values(itemgetter(step), trajectory.observations)
            for key in (name.removeprefix("obs.") for name in vocabularies if name.startswith("obs.")):
                observation[key] = vocabularies[f"obs.{key}"][observation[key]]
            context = {
                "agent": agent,
                "reward": trajectory.rewards[step - 1] if step else None,
                "info": trajectory.infos[step] if trajectory.infos else None,
                "action_mask": None if trajectory.action_masks is None else trajectory.action_masks[step],
            }
            actions.append(policy.act(observation, state, sample=True, rng=np.random.default_rng(step), **context)[0])
            action, state = policy.act(observation, state, **context)
            actions.append(action)
    return _plain(actions)
