"""Small datasets, and ways to look at what the learner makes of them."""

import inspect
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.episodes.spaces import map_values, stack_values

NUMBER = Box(-np.inf, np.inf, (1,), np.float32)
SIMPLE = orl.AgentSpaces(NUMBER, Discrete(2))


def episode(observations, actions=None, rewards=None, end="terminated", **more):
    """One-number observations. By default the last is the final one, every action is 0 and every reward 1."""
    steps = len(observations) - 1 if actions is None else len(actions)
    return orl.Episode(
        observations=np.array(observations, np.float32)[:, None],
        actions=np.zeros(steps, np.int64) if actions is None else np.array(actions),
        rewards=np.ones(steps) if rewards is None else np.array(rewards, float),
        end=end,
        **more,
    )


def dataset_of(*episodes, spaces=SIMPLE, name="data", **more):
    return orl.create_dataset(episodes, name=name, spaces=spaces, **more)


def random_episode(spaces, steps, seed, end="terminated", **more):
    spaces.observation.seed(seed)
    spaces.action.seed(seed + 1)
    return orl.Episode(
        observations=stack_values(spaces.observation, [spaces.observation.sample() for _ in range(steps + 1)], "obs"),
        actions=stack_values(spaces.action, [spaces.action.sample() for _ in range(steps)], "action"),
        rewards=np.random.default_rng(seed).normal(size=steps),
        end=end,
        **more,
    )


def random_dataset(spaces, lengths=(9, 4, 12, 1), **more):
    ends = ["terminated", "truncated", "unfinished"]
    episodes = [random_episode(spaces, steps, 2 * seed, ends[seed % 3]) for seed, steps in enumerate(lengths)]
    return dataset_of(*episodes, spaces=spaces, **more)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name.replace("__", "/")] = values
    return path


def flat_file(path, rows=7, **arrays):
    """A file in D4RL's layout, whose observation is the row's number."""
    usual = {
        "observations": np.arange(rows, dtype=np.float32)[:, None],
        "actions": np.arange(rows) % 2,
        "rewards": np.ones(rows),
        "terminals": np.zeros(rows, bool),
    }
    return write_hdf5(path, **{name: values for name, values in (usual | arrays).items() if values is not None})


def only(**pipelines):
    """Exactly these pieces, and the default ones in the learner unless it is named."""
    return {"env_to_module": [], "module_to_env": [], **pipelines}


def in_order(data):
    """Every step of a small dataset as one batch, episode after episode."""
    (batch,) = data.loader.in_order()
    return batch


def column(tensor):
    return tensor.flatten().tolist()


def assert_same(left, right, tolerance=0.0):
    """For nests of arrays or tensors."""

    def check(ours, theirs):
        ours, theirs = torch.as_tensor(np.asarray(ours).copy()), torch.as_tensor(np.asarray(theirs).copy())
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)

    assert type(left) is type(right) or not isinstance(left, dict | tuple)
    if isinstance(left, dict):
        assert left.keys() == right.keys()
    map_values(check, left, right)


def small_job(dataset, algorithm="bc", updates=5, training=None, **more):
    usual = {"model": {"hidden": [16]}, "evaluation": {"episodes": 2}}
    training = {"updates": updates, "batch_size": 16, **(training or {})}
    return orl.Job(dataset=dataset, algorithm=algorithm, training=training, **usual | more)


def warned(dataset, *parts):
    """Whether one of the dataset's warnings holds all of these."""
    return any(all(part in warning for part in parts) for warning in dataset.summary()["warnings"])


def table(text, path="log.csv", name="data", **options):
    """Imports the text of a CSV file, whose lines may be indented."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(inspect.cleandoc(text) + "\n")
    return orl.import_dataset(path, name=name, **options)


def outline(dataset):
    """Each episode's observations and end, by id."""
    return {stored.id: (stored.observations.ravel().tolist(), stored.end) for stored in dataset.episodes()}


def valve_run(action="open", dataset="valves", **settings):
    """A clone of a log that opens the valve when it rains, or with `action="shut"` when it does not."""
    other = "shut" if action == "open" else "open"
    frame = pd.DataFrame(
        {"sky": ["wet", "dry"] * 20, "level": np.arange(40) / 10 + 0.1, "action": [action, other] * 20}
    )
    log = orl.import_dataset(frame.assign(reward=1.0), name=dataset, columns={"obs": "sky,level"}, episode_length=4)
    return orl.train(small_job(log, {"name": "bc", "learning_rate": 0.05}, 40, **settings), progress=False)
