"""The traced update on a CPU, where only capturing it as a CUDA graph is left out."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import offline_rl as orl
from offline_rl.algorithms.bc import BCObjective
from offline_rl.algorithms.td3_base import TD3Objective
from offline_rl.connectors.batch import map_tensors, tensors_in
from offline_rl.learning import compiling
from offline_rl.learning.flat_state import FlatState
from offline_rl.learning.local_group import UpdateMode
from offline_rl.learning.noise import BlockNoise, NoiseRequest
from offline_rl.learning.pure_update import PureUpdate
from offline_rl.learning.settings import TrainingSettings
from offline_rl.learning.tracing import trace
from support.data import random_dataset, small_job
from support.learning import learner_for
from support.runs import STREAMING, Signals, assert_identical, data
from support.tracing import (
    EVERY_CASE,
    NO_FALLING_BACK,
    REAL,
    FakeCapturer,
    assert_close_runs,
    jobs_of,
    trace_as_on_a_gpu,
)

pytestmark = NO_FALLING_BACK
CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def train_traced(monkeypatch):
    def train(job, **options):
        with monkeypatch.context() as patch:
            trace_as_on_a_gpu(patch)
            try:
                return orl.train(job, **options)
            finally:
                train.replays = FakeCapturer.replays

    return train


@EVERY_CASE
def test_a_traced_run_ends_where_an_eager_one_does(case, train_traced):
    job = jobs_of(case, "cpu")({"log_every": 20})
    assert_close_runs(train_traced(job), orl.train(job))
    assert train_traced.replays >= 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_run_ends_where_an_eager_one_does():
    job = jobs_of("iql", "cpu")
    assert_close_runs(orl.train(job({"compile": True})), orl.train(job()))


@pytest.mark.parametrize("resources", [{}, STREAMING | {"engine": "local"}], ids=["resident", "streaming"])
def test_a_traced_run_resumes_exactly(resources, train_traced):
    dataset = data(REAL.action)

    def job(*callbacks):
        return small_job(dataset, "iql", 40, {"log_every": 11}, resources=resources, callbacks=callbacks)

    train_traced(job(), out="whole")
    with pytest.raises(KeyboardInterrupt):
        train_traced(job(Signals(11)), out="parts")
    assert 11 < orl.load_policy("parts").updates <= 22
    train_traced(job(), out="parts", resume=True)
    assert_identical("whole", "parts")


def test_a_loss_that_diverges_in_a_chunk_is_named_with_its_update(train_traced, monkeypatch):
    losses, build = BCObjective.losses, BCObjective.__init__

    def counting(self, networks):
        build(self, networks)
        self.register_buffer("left", torch.tensor(11.0))

    def exploding(self, batch, step):
        return {"policy": orl.Loss(losses(self, batch, step)["policy"].values / self.left.sub_(1).clone())}

    monkeypatch.setattr(BCObjective, "__init__", counting)
    monkeypatch.setattr(BCObjective, "losses", exploding)
    with pytest.raises(orl.TrainingDiverged, match="loss/policy stopped being finite at update 11,"):
        train_traced(small_job(data(), "bc", 30))


def counted_in_python(objective, loss):
    objective.calls = getattr(objective, "calls", 0) + 1
    return loss * (2 if objective.calls > 15 else 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda objective, loss: loss * bool(loss.sum() > 0), "data-dependent|DataDependent"),
        (lambda objective, loss: torch.nn.functional.dropout(loss), "draws random numbers"),
        (counted_in_python, "attribute calls changes in Python"),
    ],
)
def test_an_untraceable_objective_is_trained_eagerly(change, reason, train_traced, monkeypatch):
    losses = BCObjective.losses
    monkeypatch.setattr(
        BCObjective,
        "losses",
        lambda self, *arguments: {"policy": orl.Loss(change(self, losses(self, *arguments)["policy"].values))},
    )
    job = small_job(data(), "bc", 20)
    with pytest.warns(orl.OfflineRLWarning, match=f"BCObjective is trained one operation at a time.*({reason})"):
        run = train_traced(job)
    assert_identical(run.path, orl.train(job).path)


@pytest.mark.parametrize(
    ("phase", "reason"), [(None, r"reads step\.update"), ("always the same", "differ from the plain ones")]
)
def test_an_objective_whose_phases_hide_a_branch_is_trained_eagerly(phase, reason, train_traced, monkeypatch):
    monkeypatch.setattr(TD3Objective, "phase", lambda self, update: phase)
    job = jobs_of("td3_bc", "cpu")()
    with pytest.warns(orl.OfflineRLWarning, match=reason):
        run = train_traced(job)
    assert_close_runs(run, orl.train(job))


def test_a_failure_to_compile_leaves_the_graphs(train_traced, monkeypatch):
    def fail_to_compile(*_):
        raise FileNotFoundError("no compiler")

    monkeypatch.setattr(compiling, "compiled", fail_to_compile)
    with pytest.warns(orl.OfflineRLWarning, match="without compiling.*no compiler"):
        train_traced(small_job(data(), "bc", 20, {"compile": True}))
    assert train_traced.replays


def test_a_long_graph_that_cannot_be_captured_runs_without_one(train_traced, monkeypatch):
    job, capture = small_job(data(), "bc", 40), FakeCapturer.capture
    expected = train_traced(job)

    def capture_only_short(self, function):
        if len(function.args[0]) > 2:
            raise torch.OutOfMemoryError
        return capture(self, function)

    monkeypatch.setattr(FakeCapturer, "capture", capture_only_short)
    with pytest.warns(orl.OfflineRLWarning, match="without a CUDA graph"):
        assert_identical(train_traced(job).path, expected.path)


def test_the_update_makes_no_cpu_tensor_and_reads_nothing_back():
    """A fake tensor has no values to read back, and refuses to meet one from another device."""
    learner, batch = learner_for(random_dataset(REAL), orl.IQL(max_gradient_norm=1))
    learner = type(learner)(learner.objective.to("meta"), learner.settings, planned_updates=9, seed=0)
    batch = map_tensors(lambda tensor: tensor.to("meta"), batch)
    state = FlatState([learner])
    update = PureUpdate(learner, state, batch, 1)
    inputs = [*tensors_in(batch), *(torch.empty(request.shape, device="meta") for request in update.requests)]
    version = state.optimized.weights._version
    with FakeTensorMode(allow_non_fake_inputs=True):
        update(torch.ones((), dtype=torch.long, device="meta"), [tensor[None] for tensor in inputs])
    assert state.optimized.weights._version > version


def test_products_of_one_shape_and_depth_become_one():
    def networks(inputs, *weights):
        return [(inputs.mm(first.t()).relu().mm(second.t())) for first, second in (weights[:2], weights[2:])]

    arguments = [torch.randn(5, 4), *(torch.randn(4, 4) for _ in range(4))]
    batched = compiling.batch_products(trace(networks, arguments))
    assert [str(node.target) for node in batched.graph.nodes if "mm" in node.name] == ["aten.bmm.default"] * 2
    torch.testing.assert_close(batched(*arguments), networks(*arguments))


def test_block_noise_depends_on_the_seed_the_update_and_the_request_alone():
    requests = [NoiseRequest(0, "normal", (3, 2)), NoiseRequest(1, "normal", (3, 2)), NoiseRequest(2, "uniform", (3,))]
    buffers = {request: torch.zeros(20, *request.shape) for request in requests}
    BlockNoise(1, CPU).fill(buffers, 55, [requests] * 20)
    for request, filled in buffers.items():
        drawn = torch.stack([BlockNoise(1, CPU).draw(request, update) for update in range(55, 75)])
        assert torch.equal(filled, drawn)
    others = [BlockNoise(2, CPU).draw(requests[0], 55), BlockNoise(1, CPU).draw(requests[0], 55 + 64)]
    numbers = torch.cat([tensor.flatten() for tensor in (*buffers.values(), *others)])
    assert len(numbers.unique()) == len(numbers)


@pytest.mark.parametrize(
    ("training", "device", "mode"),
    [
        ({}, GPU, (True, False)),
        ({"updates": 10**6}, GPU, (True, True)),
        ({"updates": 10**6, "compile": False}, GPU, (True, False)),
        ({"updates": 10**6, "cuda_graphs": False}, GPU, (False, False)),
        ({"updates": 10**6}, CPU, (False, False)),
    ],
)
def test_the_job_decides_how_updates_run(training, device, mode):
    assert UpdateMode.choose(TrainingSettings(**training), device) == mode


def test_graphs_without_a_gpu_are_refused():
    with pytest.raises(orl.InputError, match="needs a GPU"):
        orl.train(small_job(data(), training={"cuda_graphs": True}, resources={"device": "cpu"}))
