"""d3rlpy's side of the comparisons. It runs in .venv-d3rlpy, and prints one line of JSON.

It has batch 256, 2x256 networks and normalised observations, as we have, and writes no logs or checkpoints. Otherwise
the settings are its defaults, or those of its own D4RL reproductions where they differ.
"""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch
from d3rlpy import algos, preprocessing
from transitions import load_episodes

BATCH, WARM_UP, EPISODES, FIRST_SEED = 256, 10, 20, 1_000_000


def load_buffer(path):
    episodes, bounds = load_episodes(path)

    def to_d3rlpy(observations, actions, rewards, terminated):
        # It keeps one observation per step, and takes an open episode's last step only as a successor.
        padding = ((0, int(not terminated)), (0, 0))
        actions, rewards = (
            np.pad(array.reshape(len(array), -1), padding) for array in (actions, rewards.astype(np.float32))
        )
        return d3rlpy.dataset.Episode(observations[: len(actions)], actions, rewards, bool(terminated))

    kind = d3rlpy.ActionSpace.CONTINUOUS if len(bounds) else d3rlpy.ActionSpace.DISCRETE
    stored = [to_d3rlpy(*episode) for episode in episodes]
    return d3rlpy.dataset.ReplayBuffer(d3rlpy.dataset.InfiniteBuffer(), episodes=stored, action_space=kind), bounds


def build_algorithm(name, bounds, settings):
    common = {"batch_size": BATCH, "observation_scaler": preprocessing.StandardObservationScaler()} | settings
    device = "cuda:0" if settings.get("compile_graph") else "cpu:0"
    if not len(bounds):
        configs = {
            "bc": lambda: algos.DiscreteBCConfig(**common),
            "cql": lambda: algos.DiscreteCQLConfig(learning_rate=3e-4, target_update_interval=100, **common),
        }
        return configs[name]().create(device)
    if (np.abs(bounds) != 1).any():
        common["action_scaler"] = preprocessing.MinMaxActionScaler(*bounds)
    configs = {
        "bc": lambda: algos.BCConfig(**common),
        "cql": lambda: algos.CQLConfig(actor_learning_rate=3e-4, alpha_learning_rate=0, **common),
        "iql": lambda: algos.IQLConfig(reward_scaler=preprocessing.ReturnBasedRewardScaler(multiplier=1000), **common),
        "td3_bc": lambda: algos.TD3PlusBCConfig(**common),
        "rebrac": lambda: algos.ReBRACConfig(
            critic_encoder_factory=d3rlpy.models.VectorEncoderFactory([256, 256], use_layer_norm=True),
            actor_beta=0.05,
            critic_beta=0.01,
            **common,
        ),
    }
    return configs[name]().create(device)


def train(path, name, updates, seed, **settings):
    """The algorithm, and its updates per second after a warm-up."""
    d3rlpy.seed(seed)
    # Subnormal numbers gather in Adam, and would slow it on Intel's CPUs.
    torch.set_flush_denormal(True)
    buffer, bounds = load_buffer(path)
    times = []
    algorithm = build_algorithm(name, bounds, settings)
    algorithm.fit(
        buffer,
        n_steps=updates,
        n_steps_per_epoch=updates,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: times.append(time.perf_counter()),
    )
    return algorithm, (len(times) - 1 - WARM_UP) / (times[-1] - times[WARM_UP])


def rates(path, *cases):
    """Updates per second for each case, which is written `NAME:UPDATES`."""
    return {name: train(path, name, int(updates), 0)[1] for name, updates in (case.split(":") for case in cases)}


def gpu_rate(path, name, updates):
    return train(path, name, int(updates), 0, compile_graph=True)[1]


def sample(path, batches):
    buffer = load_buffer(path)[0]
    started = time.perf_counter()
    for _ in range(int(batches)):
        buffer.sample_transition_batch(BATCH)
    return int(batches) * BATCH / (time.perf_counter() - started)


def learn(path, name, updates, seed, env_id, settings):
    algorithm, rate = train(path, name, int(updates), int(seed), **json.loads(settings))
    env = gym.make(env_id)
    total_reward = 0.0
    for episode in range(EPISODES):
        observation = env.reset(seed=FIRST_SEED + episode)[0]
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(algorithm.predict(observation[None])[0])
            total_reward += float(reward)
            done = terminated or truncated
    return {"mean_return": total_reward / EPISODES, "rate": rate}


if __name__ == "__main__":
    commands = {"rates": rates, "gpu_rate": gpu_rate, "sample": sample, "learn": learn}
    print(json.dumps(commands[sys.argv[1]](*sys.argv[2:])))
