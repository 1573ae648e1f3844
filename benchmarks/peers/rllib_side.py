"""RLlib's side of the comparisons. It runs in .venv-rllib, and prints one line of JSON.

It gets its fastest documented settings: batches made once and kept, a learner in the driver, and many updates for each
call of `train`. The first call, in which it prepares the data, is not timed.
"""

import json
import sys
import time

import ray
from gymnasium.spaces import Box
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from offline_rl.distributed.ray_session import private_start

BATCH, UPDATES_PER_CALL = 256, 200


def rate(folder, name, updates):
    config = (
        {"bc": BCConfig, "marwil": MARWILConfig}[name]()
        .environment(observation_space=Box(-10, 10, (11,)), action_space=Box(-1, 1, (3,)))
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=BATCH)
        .rl_module(
            model_config=DefaultModelConfig(fcnet_hiddens=[256, 256], fcnet_activation="relu", vf_share_layers=False)
        )
        .offline_data(
            input_=[folder],
            materialize_data=True,
            materialize_mapped_data=True,
            dataset_num_iters_per_learner=UPDATES_PER_CALL,
            map_batches_kwargs={"concurrency": 1, "num_cpus": 1},
        )
    )
    algorithm = config.build_algo()
    algorithm.train()
    optimizer = algorithm.learner_group._learner.get_optimizer()

    def steps():
        return int(next(iter(optimizer.state.values()))["step"])

    before = steps()
    started = time.perf_counter()
    while steps() - before < updates:
        algorithm.train()
    measured = (steps() - before) / (time.perf_counter() - started)
    algorithm.stop()
    return measured


if __name__ == "__main__":
    with private_start():
        ray.init(address="local", include_dashboard=False, log_to_driver=False)
    cases = [case.split(":") for case in sys.argv[2:]]
    print(json.dumps({name: rate(sys.argv[1], name, int(updates)) for name, updates in cases}))
