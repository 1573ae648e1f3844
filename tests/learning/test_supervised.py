"""The estimators' fits, on the path that they take on a GPU."""

import copy

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import offline_rl as orl
from offline_rl.evaluation.off_policy import fqe
from offline_rl.evaluation.off_policy.model_replay import dynamics_model
from offline_rl.learning import supervised
from offline_rl.learning.learner import Learner
from support import tabular
from support.data import random_dataset, small_job
from support.tracing import NO_FALLING_BACK, REAL, FakeCapturer, trace_as_on_a_gpu

pytestmark = NO_FALLING_BACK
CPU = torch.device("cpu")


@pytest.fixture(params=["choices", "numbers"])
def fits(request, monkeypatch):
    """The objective, source of batches and settings of each kind of fit that an estimate makes."""
    dataset = tabular.log(40, seed=0) if request.param == "choices" else random_dataset(REAL, (6,) * 30)
    run = orl.train(small_job(dataset, evaluation={"episodes": 0}), progress=False)
    recorded, fit = {}, supervised.fit

    def record(objective, draw_batch, updates, settings, *arguments):
        recorded.setdefault(type(objective).__name__, (copy.deepcopy(objective), draw_batch, settings))
        return fit(objective, draw_batch, 2, settings, *arguments)

    with monkeypatch.context() as patch:
        for module in (supervised, fqe, dynamics_model):
            patch.setattr(module, "fit", record)
        orl.estimate(run, dataset, progress=False)
    assert recorded.keys() == {"_CloneObjective", "_FQEObjective", "_DynamicsObjective"}
    return recorded.values()


def fitted_weights(objective, draw_batch, settings):
    objective = copy.deepcopy(objective)
    with supervised.seeded(0):
        progress = list(supervised.fit(objective, draw_batch, 60, settings, CPU))
    assert {1, 51, 60} <= set(progress)
    return torch.cat([tensor.flatten() for tensor in objective.state_dict().values()])


def test_a_traced_fit_ends_where_an_eager_one_does(fits, monkeypatch):
    for objective, draw_batch, settings in fits:
        initial = torch.cat([tensor.flatten() for tensor in objective.state_dict().values()])
        eager = fitted_weights(objective, draw_batch, settings)
        with monkeypatch.context() as patch:
            trace_as_on_a_gpu(patch)
            patch.setattr(supervised, "_replays_graphs", lambda device: True)
            traced = fitted_weights(objective, draw_batch, settings)
            assert 4 <= FakeCapturer.replays < 20
        assert (traced - eager).norm() < 0.01 * (eager - initial).norm(), type(objective).__name__


def test_a_fit_makes_no_cpu_tensor_and_reads_nothing_back(fits):
    for objective, draw_batch, settings in fits:
        learner = Learner(objective.to("meta"), settings, planned_updates=2, seed=0)
        batch = {name: tensor.to("meta") for name, tensor in draw_batch().items()}
        with FakeTensorMode(allow_non_fake_inputs=True):
            learner.update(batch)
        assert learner.updates == 1


def test_a_fit_that_runs_out_of_time_ends_early(fits):
    objective, draw_batch, settings = next(iter(fits))
    assert 0 < list(supervised.fit(objective, draw_batch, 10**6, settings, CPU, seconds=0.05))[-1] < 10**4
