from unittest import mock

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch._subclasses.fake_tensor import FakeTensorMode

import offline_rl as orl
from offline_rl.algorithms.bc import Cloning
from offline_rl.algorithms.catalogue import ALGORITHMS
from offline_rl.connectors.batch import map_tensors
from offline_rl.learning.learner import Learner
from offline_rl.models.settings import ModelSettings
from support import runs
from support.data import NUMBER, in_order, random_dataset, small_job
from support.learning import CONTINUOUS_ONLY

ALGORITHMS_AND_ACTIONS = pytest.mark.parametrize(
    ("name", "action"),
    [(name, Box(0, 5, (2,))) for name in ALGORITHMS]
    + [(name, Discrete(3)) for name in ALGORITHMS if name not in CONTINUOUS_ONLY],
    ids=lambda own: own if isinstance(own, str) else type(own).__name__,
)


def on_meta(value):
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def update_without_data(algorithm, action, memory=None):
    """A fake tensor has no values to read back, and refuses to meet one from another device."""
    model = ModelSettings(hidden=[8], memory=memory)
    dataset = random_dataset(orl.AgentSpaces(NUMBER, action))
    data = orl.OfflineData(dataset, connectors=[], sequences=memory and model.memory.sequences, next_actions=True)
    batch, connectors = in_order(data), data.connectors
    objective = algorithm.build(orl.Networks(connectors.network_spaces.observation, connectors.layout, model)).to(
        "meta"
    )
    # The meta device has no generator of its own.
    with mock.patch("torch.Generator", return_value=torch.Generator()):
        learner = Learner(objective, algorithm, planned_updates=2, seed=0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        learner.update(map_tensors(on_meta, batch))
    return learner


@ALGORITHMS_AND_ACTIONS
def test_an_update_makes_no_cpu_tensor_and_reads_nothing_back(name, action):
    assert update_without_data(ALGORITHMS[name](max_gradient_norm=1), action).updates == 1


@pytest.mark.parametrize("memory", ["lstm", "attention"])
@pytest.mark.parametrize(("name", "action"), [("marwil", Discrete(3)), ("cql", Box(0, 5, (2,)))], ids=["marwil", "cql"])
def test_nor_does_an_update_with_memory(name, action, memory):
    assert update_without_data(ALGORITHMS[name](), action, memory).updates == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss * torch.ones(len(loss)), "two devices"),
        (lambda loss: loss * bool(loss.sum() > 0), "_local_scalar_dense"),
    ],
)
def test_that_check_exposes_both_faults(fault, message, monkeypatch):
    losses = Cloning.losses
    monkeypatch.setattr(Cloning, "losses", lambda *given: {"policy": orl.Loss(fault(losses(*given)["policy"].values))})
    with pytest.raises(RuntimeError, match=message):
        update_without_data(orl.BC(), Discrete(2))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@ALGORITHMS_AND_ACTIONS
@pytest.mark.parametrize("memory", [None, "lstm", "attention"])
def test_a_run_on_a_gpu_resumes_and_its_policy_acts_on_the_cpu(name, action, memory):
    dataset = random_dataset(orl.AgentSpaces(NUMBER, action))
    for updates in (3, 6):
        job = small_job(dataset, name, updates, model={"hidden": [8], "memory": memory}, resources={"device": "cuda"})
        run = orl.train(job, out="run", resume=True)
    assert (run.record.software["device"], run.record.updates) == ("cuda", 6)
    assert action.contains(orl.load_policy("run").act([0.5])[0])


@pytest.mark.gpu
@pytest.mark.parametrize("learners", [1, 2])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_learners_on_ray_train_stream_to_their_gpus_and_resume(name, learners, monkeypatch):
    if torch.cuda.device_count() < learners:
        pytest.skip(f"it needs {learners} GPUs")
    monkeypatch.setattr("offline_rl.jobs.group.cluster_address", lambda: "as if there were a cluster")
    dataset, resources = runs.data(Box(0, 5, (2,))), runs.STREAMING | {"learners": learners, "device": "cuda"}
    for updates in (10, 20):
        run = orl.train(small_job(dataset, name, updates, resources=resources), out="run", resume=True)
    assert (run.record.software["device"], run.record.status, run.record.updates) == ("cuda", "finished", 20)
