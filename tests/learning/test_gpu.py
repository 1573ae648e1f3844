"""`pytest -m gpu` runs these. Only those on Ray Train need Ray."""

import pytest
import torch

import offline_rl as orl
from support import tabular
from support.data import random_dataset, small_job
from support.runs import STREAMING, Signals, assert_identical, data
from support.tracing import EVERY_CASE, NO_FALLING_BACK, REAL, assert_close_runs, jobs_of

pytestmark = [pytest.mark.gpu, NO_FALLING_BACK]
ON_GPU = {"device": "cuda"}
EAGER = {"cuda_graphs": False}


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@EVERY_CASE
def test_a_run_with_graphs_ends_where_one_without_does(case):
    job = jobs_of(case, "cuda")
    assert_close_runs(orl.train(job()), orl.train(job(EAGER)))


@pytest.mark.parametrize("case", ["iql", "bc-images", "cql-discrete", "td3_bc"])
def test_a_compiled_run_ends_where_an_eager_one_does(case):
    job = jobs_of(case, "cuda")
    assert_close_runs(orl.train(job({"compile": True})), orl.train(job(EAGER)))


@EVERY_CASE
def test_a_seed_trained_in_a_group_ends_where_an_eager_run_does(case):
    job = jobs_of(case, "cuda")
    swept = orl.sweep(job(sweep={"seeds": [3, 4]}), progress=False)
    assert not swept.failed
    assert_close_runs(swept.runs[1], orl.train(job(EAGER | {"seed": 4})))


@pytest.mark.parametrize("case", ["bc-images", "bc-lstm", "iql", "cql-warm-up"])
def test_graphs_give_the_eager_losses_in_bfloat16(case):
    job = jobs_of(case, "cuda")
    graphs, eager = (orl.train(job(mode | {"precision": "bfloat16"})).metrics()[0] for mode in ({}, EAGER))
    losses = [name for name in eager if name.startswith("loss/")]
    assert [graphs[name] for name in losses] == pytest.approx([eager[name] for name in losses], rel=0.02, abs=0.002)


@pytest.mark.parametrize(
    ("algorithm", "training", "resources"),
    [
        ("iql", {}, {}),
        ("iql", {"compile": True}, {}),
        ("iql", EAGER, {}),
        ("cql", {}, STREAMING | {"engine": "local"}),
        ("td3_bc", {}, {}),
    ],
)
def test_a_run_resumes_exactly_and_its_policy_acts_on_the_cpu(algorithm, training, resources):
    dataset = data(REAL.action)
    training = training | {"log_every": 51}

    def job(*callbacks):
        return small_job(dataset, algorithm, 150, training, resources=resources | ON_GPU, callbacks=callbacks)

    assert orl.train(job(), out="whole").record.software["device"] == "cuda"
    with pytest.raises(KeyboardInterrupt):
        orl.train(job(Signals(51)), out="parts")
    assert 51 < orl.load_policy("parts").updates <= 102
    orl.train(job(), out="parts", resume=True)
    assert_identical("whole", "parts")
    assert REAL.action.contains(orl.load_policy("parts").act([0.5])[0])


def test_a_running_log_gets_a_verdict_and_a_fallback():
    job = small_job(random_dataset(REAL, (40,) * 30), "iql", 50, resources=ON_GPU, fallback=True)
    run = orl.train(job.model_copy(update={"evaluation": type(job.evaluation)(holdout=0.4)}))
    assert run.summary()["verdict"]["decision"] in ("better", "worse", "unclear")
    assert orl.load_policy(run.path).modules["default"].fallback is not None


def test_estimates_fitted_on_the_gpu_agree_with_those_on_the_cpu(monkeypatch):
    run, log = tabular.run_of(tabular.GOOD), tabular.log(500, seed=0)
    on_gpu = orl.estimate(run, log, fqe_updates=300, progress=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = orl.estimate(run, log, fqe_updates=300, progress=False)
    assert on_gpu.estimates["fqe"].value == pytest.approx(on_cpu.estimates["fqe"].value, rel=0.02)
    assert on_gpu.verdict.decision == on_cpu.verdict.decision


@pytest.mark.parametrize("learners", [1, 2])
@pytest.mark.parametrize(("name", "compiled"), [("bc", True), ("iql", False), ("cql", False)])
def test_learners_on_ray_train_stream_to_their_gpus_and_resume_exactly(name, compiled, learners, monkeypatch):
    pytest.importorskip("ray")
    if torch.cuda.device_count() < learners:
        pytest.skip(f"it needs {learners} GPUs")
    monkeypatch.setattr("offline_rl.learning.hardware.cluster_address", lambda: "as if there were a cluster")
    dataset = data(REAL.action)
    resources = STREAMING | ON_GPU | {"learners": learners}

    def job(*callbacks):
        return small_job(
            dataset, name, 40, {"log_every": 11, "compile": compiled}, resources=resources, callbacks=callbacks
        )

    assert orl.train(job(), out="whole").record.software["device"] == "cuda"
    with pytest.raises(KeyboardInterrupt):
        orl.train(job(Signals(11)), out="parts")
    assert 11 < orl.load_policy("parts").updates <= 22
    orl.train(job(), out="parts", resume=True)
    assert_identical("whole", "parts")
