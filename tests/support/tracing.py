"""Jobs that between them use every algorithm and every kind of network."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import offline_rl as orl
from offline_rl.algorithms.fql import FQL
from offline_rl.learning import chunk_executor
from offline_rl.learning.local_group import UpdateMode
from support.data import NUMBER, random_dataset, small_job
from support.environments import COME_AND_GO
from support.runs import final_state

REAL = orl.AgentSpaces(NUMBER, Box(0, 5, (2,)))
CHOICE = orl.AgentSpaces(NUMBER, Discrete(3))
IMAGES = orl.AgentSpaces(
    Dict(view=Box(0, 255, (8, 8, 3), np.uint8), speed=NUMBER, site=Discrete(200)), MultiDiscrete([2, 3])
)
CASES = {
    "bc-images": (orl.BC(), IMAGES, None),
    "bc-lstm": (orl.BC(), CHOICE, {"type": "lstm", "size": 8, "burn_in": 1, "sequence_length": 2}),
    "marwil-attention": (orl.MARWIL(max_gradient_norm=0.1), REAL, {"type": "attention", "size": 8, "context": 2}),
    "marwil-agents": (orl.MARWIL(schedule="constant"), None, None),
    "iql": (orl.IQL(), REAL, None),
    "cql-discrete": (orl.CQL(), CHOICE, None),
    "cql-warm-up": (orl.CQL(bc_warmup=6, lagrange_threshold=1), REAL, None),
    "td3_bc": (orl.TD3BC(target_every=2), REAL, None),
    "rebrac": (orl.ReBRAC(actor_every=3), REAL, None),
    "fql-chunks": (FQL(flow_steps=2), REAL, None),
}
EVERY_CASE = pytest.mark.parametrize("case", CASES)
NO_FALLING_BACK = pytest.mark.filterwarnings("error:.*which is slower")


class FakeCapturer:
    """Stands in for the capturer of CUDA graphs. `replays` counts the launches in this process."""

    replays = 0

    def __init__(self, device):
        self.warm_up = lambda function: function()

    def capture(self, function):
        def replay():
            FakeCapturer.replays += 1
            function()

        return replay


def trace_as_on_a_gpu(patch):
    patch.setattr(FakeCapturer, "replays", 0)
    patch.setattr(chunk_executor, "GraphCapturer", FakeCapturer)
    patch.setattr(UpdateMode, "choose", lambda training, device: UpdateMode(True, training.compile is True))


def jobs_of(case, device, updates=25):
    """Returns a function that makes the case's job, given training settings."""
    algorithm, spaces, memory = CASES[case]
    dataset = random_dataset(spaces, (90, 40, 120, 1)) if spaces else orl.record(COME_AND_GO, name="data", episodes=30)
    defaults = {"model": {"hidden": [8, 8], "memory": memory}, "resources": {"device": device}}
    if case.endswith("chunks"):
        defaults["action_chunk"] = {"length": 3, "execute": 2}

    def job(training=None, **settings):
        return small_job(dataset, algorithm, updates, training, evaluation={"episodes": 0}, **defaults | settings)

    return job


def assert_close_runs(run, expected):
    """Adam turns rounding in gradients near zero into whole steps, so weights are compared as a whole."""
    actual_state, expected_state = final_state(run.path), final_state(expected.path)
    assert actual_state.keys() == expected_state.keys()
    for key_part, tolerance in (("/objective/", 2e-4), ("/exp_avg", 2e-3), ("/step", 0)):
        names = [name for name in actual_state if key_part in name]
        difference = sum((actual_state[name].double() - expected_state[name].double()).square().sum() for name in names)
        assert difference <= tolerance**2 * sum(expected_state[name].double().square().sum() for name in names), (
            key_part
        )
    for row, expected_row in zip(run.metrics(), expected.metrics(), strict=True):
        for timing in ("updates_per_second", "data_wait_fraction"):
            del row[timing], expected_row[timing]
        assert row == pytest.approx(expected_row, rel=2e-3, abs=2e-4)
