"""Seeds of a sweep that train as one update."""

import shutil
import signal

import pytest

import offline_rl as orl
from offline_rl.runs.writer import RunWriter
from offline_rl.training.seed_groups import seed_groups
from support.data import small_job
from support.runs import assert_identical, data
from support.tracing import NO_FALLING_BACK, assert_close_runs, jobs_of

pytestmark = NO_FALLING_BACK
TOGETHER = {"seeds": [3, 4], "together": True}


@pytest.mark.parametrize("case", ["bc-images", "iql", "cql-warm-up", "rebrac"])
def test_a_seed_in_a_group_ends_where_it_does_alone(case):
    job = jobs_of(case, "cpu")
    swept = orl.sweep(job(sweep=TOGETHER), progress=False)
    assert not swept.failed
    for seed, run in zip(TOGETHER["seeds"], swept.runs, strict=True):
        assert (run.record.status, (run.path / "report.html").is_file()) == ("finished", True)
        assert_close_runs(run, orl.train(job({"seed": seed})))


class SignalsOnce(orl.Callback):
    def on_checkpoint_saved(self, context):
        if context.updates == 10 and "seed=4" in str(context.checkpoint):
            signal.raise_signal(signal.SIGINT)


def test_a_stopped_group_resumes_exactly_and_one_that_is_behind_catches_up(tmp_path):
    dataset = data()

    def sweep(out, *callbacks):
        job = small_job(dataset, "bc", 40, {"checkpoint_every": 10}, sweep=TOGETHER, callbacks=callbacks)
        return orl.sweep(job, out=out, progress=False).runs

    whole = sweep("whole")
    with pytest.raises(KeyboardInterrupt):
        sweep("parts", SignalsOnce())
    stopped = [RunWriter(tmp_path / "parts" / run.path.name) for run in whole]
    assert {(run.record.status, 10 < run.record.updates <= 20) for run in stopped} == {("interrupted", True)}
    shutil.copytree("parts", "uneven")
    shutil.rmtree(RunWriter(tmp_path / "uneven" / whole[0].path.name).newest_checkpoint())
    for expected, resumed, uneven in zip(whole, sweep("parts"), sweep("uneven"), strict=True):
        assert_identical(expected.path, resumed.path)
        assert (uneven.record.status, uneven.record.updates) == ("finished", 40)
        assert uneven.metrics()[-1]["loss/policy"] == pytest.approx(expected.metrics()[-1]["loss/policy"], rel=1e-4)


class FailsOneSeed(orl.Callback):
    def on_checkpoint_saved(self, context):
        if "seed=3" in str(context.checkpoint):
            raise RuntimeError("on purpose")


def test_a_seed_that_fails_leaves_the_others_training():
    dataset = data()
    training = {"checkpoint_every": 10}
    swept = orl.sweep(
        small_job(dataset, "bc", 30, training, sweep=TOGETHER, callbacks=[FailsOneSeed()]), progress=False
    )
    assert "on purpose" in swept.failed["seed=3"]
    assert orl.Run(swept.path / "seed=3").record.status == "failed"
    (run,) = swept.runs
    assert_close_runs(run, orl.train(small_job(dataset, "bc", 30, training | {"seed": 4})))


@pytest.mark.parametrize(("together", "sizes"), [(True, [10] * 4), (False, [1] * 40), ("auto", [1] * 40)])
def test_only_trials_that_differ_in_nothing_else_are_grouped(together, sizes):
    sweep = {"seeds": list(range(20)), "grid": {"algorithm.learning_rate": [0.1, 0.2]}, "together": together}
    job = small_job(data(), sweep=sweep, resources={"device": "cpu"})
    groups = seed_groups(job.trials(), job.sweep).values()
    assert [len(group) for group in groups] == sizes
    assert all(len({trial.algorithm.learning_rate for trial in group.values()}) == 1 for group in groups)
