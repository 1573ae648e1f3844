"""What differs between machines: GPUs that torch cannot use, CPU limits, and extras that are not installed."""

import sys

import pytest
import ray
import torch

import offline_rl as orl
from offline_rl.learning.hardware import Hardware
from offline_rl.learning.settings import ResourceSettings
from support.data import dataset_of, episode, small_job


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use the GPUs here")
def test_a_gpu_that_only_ray_counts_is_left_alone(embedded_ray, monkeypatch):
    counted = ray.cluster_resources() | {"GPU": 1}
    monkeypatch.setattr(ray, "cluster_resources", lambda: counted)
    assert Hardware.find(ResourceSettings(learners=2)).device.type == "cpu"


def test_threads_keep_within_the_cpu_limit(monkeypatch):
    # loky takes the least of this and the container's quota.
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    torch.set_num_threads(4)
    try:
        Hardware.find(ResourceSettings())
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("onnxscript", "onnx", lambda: orl.export_policy("any", "policy.onnx")),
        (
            "tensorboard",
            "tensorboard",
            lambda: orl.train(small_job(dataset_of(episode([0, 1])), training={"tensorboard": True})),
        ),
        ("mpe2", "pettingzoo", lambda: orl.record("mpe2:parallel_env", name="data", episodes=1)),
        ("mujoco", "mujoco", lambda: orl.record("Hopper-v5", name="data", episodes=1)),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(module, extra, use, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(orl.InputError, match=rf"pip install 'offline-rl\[{extra}\]'"):
        use()
