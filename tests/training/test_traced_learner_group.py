"""The traced update on two learners, which all-reduce over gloo as GPUs do over NCCL."""

from contextlib import contextmanager

import pytest
import torch
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.learning import chunk_executor, traced_learner
from support.data import dataset_of, episode
from support.runs import Signals, assert_identical, data, job_for_two, learner_states
from support.tracing import NO_FALLING_BACK, FakeCapturer, assert_close_runs, jobs_of, trace_as_on_a_gpu

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("jobs_use_the_pair"), NO_FALLING_BACK]

TWO = {"learners": 2, "device": "cpu", "engine": "local"}
LOCAL = {"engine": "local"}


@contextmanager
def tracing(pair, sabotage=None):
    """Patches both workers. `sabotage(patch)` is applied on rank 1 alone."""

    def start(state):
        state.patch = pytest.MonkeyPatch()
        trace_as_on_a_gpu(state.patch)
        if sabotage is not None and state.rank == 1:
            sabotage(state.patch)

    pair.call(start)
    try:
        yield
    finally:
        pair.call(lambda state: state.patch.undo())


def assert_ranks_are_identical(pair):
    torch.testing.assert_close(*pair.call(learner_states), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["marwil-agents", "cql-warm-up", "td3_bc"])
def test_two_traced_learners_end_where_two_eager_ones_do(pair, case):
    # 15 rows cannot be shared evenly, so the ranks trace different shapes.
    job = jobs_of(case, "cpu", updates=16)({"batch_size": 15}, resources=TWO)
    with tracing(pair):
        traced = orl.train(job)
        assert min(pair.call(lambda state: FakeCapturer.replays)) >= 4
    assert_ranks_are_identical(pair)
    assert_close_runs(traced, orl.train(job))


@pytest.mark.parametrize(("algorithm", "expected"), [("bc", 1), ("cql", 2), ("marwil", 3)])
def test_counts_travel_with_the_gradient_where_all_losses_share_them(pair, algorithm, expected):
    """CQL's and MARWIL's losses have different masks, and MARWIL also needs the mean of its advantages."""

    def all_reduces_in_one_update(state):
        with pytest.MonkeyPatch.context() as patch:
            calls, all_reduce = [], torch.distributed.all_reduce
            patch.setattr(torch.distributed, "all_reduce", lambda values: calls.append(all_reduce(values)))
            state.learner_group.update(1)
        return len(calls)

    with tracing(pair):
        orl.train(job_for_two(data(), algorithm, 8, resources=LOCAL))
        assert pair.call(all_reduces_in_one_update) == [expected] * 2


class Normalising(torch.nn.Sequential):
    def __init__(self, space):
        super().__init__(torch.nn.Linear(1, 4, bias=False), torch.nn.BatchNorm1d(4))


def test_they_share_a_networks_statistics_and_resume_exactly(pair):
    dataset = data(Box(0, 5, (2,)))
    model = {"hidden": [8], "encoder": f"{__name__}:Normalising"}

    def job(*callbacks):
        return job_for_two(dataset, "bc", 30, {"log_every": 11}, LOCAL, model=model, callbacks=callbacks)

    with tracing(pair):
        orl.train(job(), out="whole")
        assert_ranks_are_identical(pair)
        with pytest.raises(KeyboardInterrupt):
            orl.train(job(Signals(11)), out="parts")
        orl.train(job(), out="parts", resume=True)
    assert_identical("whole", "parts")
    assert_close_runs(orl.Run("whole"), orl.train(job()))


def test_a_rank_without_data_keeps_in_step(pair):
    job = job_for_two(dataset_of(episode([0, 1], end="truncated")), "marwil", 12, resources=LOCAL)
    with tracing(pair):
        traced = orl.train(job)
    assert_close_runs(traced, orl.train(job))


def fail_to_capture(patch):
    def capture(self, function):
        raise RuntimeError("no room for a graph")

    patch.setattr(chunk_executor.GraphCapturer, "capture", capture)


def find_a_mismatch(patch):
    patch.setattr(traced_learner, "_states_agree", lambda *_: False)


@pytest.mark.parametrize(("sabotage", "reason"), [(fail_to_capture, "no room"), (find_a_mismatch, "differ from")])
def test_if_one_rank_cannot_trace_both_go_on_eagerly(pair, sabotage, reason):
    job = job_for_two(data(), "iql", 12, resources=LOCAL)
    with tracing(pair, sabotage), pytest.warns(orl.OfflineRLWarning, match="one operation at a time") as warnings:
        run = orl.train(job)
    assert any(reason in str(warning.message) for warning in warnings)
    assert_ranks_are_identical(pair)
    assert_identical(run.path, orl.train(job).path)
