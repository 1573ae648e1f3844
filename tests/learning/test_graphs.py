"""Without a GPU, a tape of torch's operations stands in for a CUDA graph: it too runs no Python, on fixed memory."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import offline_rl as orl
from offline_rl.algorithms.td3 import TD3Objective
from offline_rl.connectors.batch import map_tensors
from support.data import NUMBER, random_dataset, small_job
from support.learning import learner_for

REAL = Box(0, 5, (2,))
CASES = [
    (orl.BC(), Discrete(3), None),
    (orl.MARWIL(max_gradient_norm=0.1), REAL, "attention"),
    (orl.IQL(), Discrete(3), None),
    (orl.CQL(), Discrete(3), None),
    (orl.CQL(bc_warmup=6, lagrange_threshold=1), REAL, None),
    (orl.TD3BC(), REAL, None),
    (orl.ReBRAC(actor_every=3), REAL, None),
]
EVERY_CASE = pytest.mark.parametrize(("algorithm", "action", "memory"), CASES, ids=lambda own: type(own).__name__)


class Tape(TorchDispatchMode):
    replays = 0

    def __init__(self, generator):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        outputs = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, outputs))
        return outputs

    def rehearse(self, work):
        return work()

    def record(self, work):
        self.calls = calls = []
        with self:
            metrics = work()
        # Unlike a graph, a tape computes as it records, which counts as its first replay.
        due = iter([[]])

        @torch.no_grad()
        def replay():
            Tape.replays += 1
            for function, args, kwargs, outputs in next(due, calls):
                for kept, new in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                    if kept is not None and kept.data_ptr() != new.data_ptr():
                        kept.data.copy_(new)

        return replay, metrics


@pytest.fixture
def _taped(monkeypatch):
    monkeypatch.setattr("offline_rl.learning.graphs.Recorder", Tape)
    monkeypatch.setattr(Tape, "replays", 0)


def trained(algorithm, action, memory, cuda_graphs):
    learner, batch = learner_for(
        random_dataset(orl.AgentSpaces(NUMBER, action)), algorithm, memory, cuda_graphs=cuda_graphs
    )
    for update in range(18):
        learner.update(map_tensors(lambda own, by=1 - update / 50: own * by if own.is_floating_point() else own, batch))
    return learner.state(), learner.drain()[0]


@EVERY_CASE
@pytest.mark.usefixtures("_taped")
def test_replayed_updates_equal_plain_ones(algorithm, action, memory):
    torch.testing.assert_close(trained(algorithm, action, memory, True), trained(algorithm, action, memory, False))
    assert Tape.replays >= 10


@pytest.mark.usefixtures("_taped")
def test_that_check_exposes_a_phase_that_hides_a_branch(monkeypatch):
    monkeypatch.setattr(TD3Objective, "phase", lambda self, update: "always the same")
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(trained(orl.TD3BC(), REAL, None, True), trained(orl.TD3BC(), REAL, None, False))


@pytest.mark.usefixtures("_taped")
def test_an_objective_that_reads_the_update_without_phases_is_refused(monkeypatch):
    monkeypatch.delattr(TD3Objective, "phase")
    with pytest.raises(orl.InputError, match=r"RegularisedTD3 reads step\.update"):
        trained(orl.TD3BC(), REAL, None, True)


def test_graphs_are_refused_on_the_cpu():
    dataset = random_dataset(orl.AgentSpaces(NUMBER, REAL))
    with pytest.raises(orl.InputError, match="needs one learner on a GPU"):
        orl.train(small_job(dataset, training={"cuda_graphs": True}, resources={"device": "cpu"}))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@EVERY_CASE
def test_a_run_with_graphs_ends_where_one_without_does(algorithm, action, memory):
    dataset = random_dataset(orl.AgentSpaces(NUMBER, action))
    more = {"model": {"hidden": [8], "memory": memory}, "resources": {"device": "cuda"}}
    runs = [orl.train(small_job(dataset, algorithm, 18, {"cuda_graphs": on}, **more)) for on in (False, True)]
    torch.testing.assert_close(
        *(load_file(run.path / "policy/weights.safetensors") for run in runs), atol=1e-4, rtol=1e-3
    )
