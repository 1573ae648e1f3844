import json
import os
import time
from pathlib import Path

import pytest

import offline_rl as orl
from support import tabular
from support.data import small_job
from support.runs import assert_identical, data

JOB = """
dataset: log
algorithm: {name: cql, learning_rate: 0.02}
model: {hidden: [16]}
training: {updates: 60, batch_size: 64}
evaluation: {holdout: 0.5, rank_by: wis, estimates: {fqe_updates: 5}}
sweep: {seeds: [0, 1], at_once: 1, grid: {algorithm.name: [bc, cql], algorithm.learning_rate: [0.02, 1e-9]}}
"""


@pytest.mark.usefixtures("without_replay")
def test_a_sweep_ranks_its_jobs_by_an_estimate_and_skips_what_has_finished(cli):
    tabular.log(600, 0)
    Path("job.yaml").write_text(JOB)
    first = cli("train", "job.yaml", "--json").json
    groups = first["comparison"]["groups"]
    assert (len(first["runs"]), first["comparison"]["measure"]) == (8, "wis")
    assert [group["seeds"] for group in groups] == [[0, 1]] * 4
    assert [group["settings"]["algorithm.learning_rate"] for group in groups] == [0.02, 0.02, 1e-9, 1e-9]
    assert json.loads(Path(first["report"]).with_suffix(".json").read_text())["comparison"] == first["comparison"]

    written = {path: path.stat().st_mtime_ns for path in Path(first["sweep"]).glob("*/run.json")}
    second = cli("train", "job.yaml", "--set", "sweep.seeds=[0, 1, 2]", "--json").json
    assert (second["sweep"], len(second["skipped"]), len(second["runs"])) == (first["sweep"], 8, 12)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    changed = cli("train", "job.yaml", "--set", "training.batch_size=8", "--out", first["sweep"])
    assert (changed.status, changed.err.count("training.batch_size was 64")) == (1, 16)


class WaitsForAnotherTrial(orl.Callback):
    """Passes only if two trials are under way at once."""

    def on_checkpoint_saved(self, context):
        Path(f"here-{os.getpid()}").touch()
        deadline = time.monotonic() + 90
        while len(list(Path().glob("here-*"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="it needs two CPUs")
def test_trials_run_in_parallel_on_ray_as_ordinary_runs_and_one_may_fail():
    dataset = data()
    grid = {"algorithm": ["marwil", "bc", {"name": "support.user_code:Explodes", "at": 2}]}
    result = orl.sweep(small_job(dataset, callbacks=[WaitsForAnotherTrial], sweep={"grid": grid}), out="sweep")
    assert [run.path.name for run in result.runs] == ["algorithm=marwil", "algorithm=bc"]
    ((name, problem),) = result.failed.items()
    assert "stopped being finite" in problem
    assert name in (result.path / "report.html").read_text()
    assert_identical(result.runs[0].path, orl.train(small_job(dataset, "marwil")).path)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({}, "give seeds, a grid or both"),
        ({"grid": {"algorithm.learning_rat": [1]}}, "learning_rat=1.*Did you mean 'learning_rate'"),
        ({"grid": {"training.updates": []}}, "at least 1 item"),
        ({"seeds": [0], "grid": {"training.seed": [1]}}, "both set training.seed"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(sweep, message):
    with pytest.raises(orl.InputError, match=message):
        orl.sweep(small_job(data(), sweep=sweep), out="sweep")
    assert not Path("sweep").exists()


def test_a_sweep_neither_passes_for_one_run_nor_takes_over_a_folder():
    job = small_job(data(), sweep={"seeds": [0]})
    with pytest.raises(orl.InputError, match=r"Use offline_rl\.sweep"):
        orl.train(job)
    with pytest.raises(orl.InputError, match="neither empty nor a sweep's"):
        orl.sweep(job, out=orl.train(small_job("data")).path)
