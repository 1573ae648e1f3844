"""The recipes in datasets/ and the jobs in pipelines/, at a tiny size."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import offline_rl as orl
from offline_rl.jobs import demo

ROOT = Path(__file__).parents[1]
JOBS = [job for job in sorted(ROOT.glob("pipelines/*.yaml")) if job.stem != "pusht"]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_a_job_runs_on_what_its_recipe_records(job, monkeypatch):
    record = orl.record
    monkeypatch.setattr(orl, "record", lambda env, **settings: record(env, **settings | {"episodes": 3}), raising=False)
    monkeypatch.syspath_prepend(ROOT / "datasets")
    monkeypatch.delitem(sys.modules, "recipe", raising=False)
    runpy.run_path(str(ROOT / re.search(r"First: python (\S+)", job.read_text())[1]), run_name="__main__")
    tiny = {"training.updates": 3, "evaluation.episodes": 2, "resources.engine": "local"}
    assert orl.train(orl.load_job(job, tiny)).evaluation.episodes == 2


def test_the_push_t_job_runs_and_its_return_is_the_highest_reward():
    pytest.importorskip("gym_pusht")
    env = "gym_pusht:gym_pusht/PushT-v0"
    orl.record(env, name="pusht", episodes=2, max_steps=10)
    tiny = {"training.updates": 3, "evaluation.episodes": 1, "evaluation.max_steps": 20, "evaluation.seed": 3}
    run = orl.train(orl.load_job(ROOT / "pipelines/pusht.yaml", tiny))
    (played,) = orl.record(env, name="played", episodes=1, policy=run, seed=3, max_steps=20).episodes()
    assert 0 < run.evaluation.mean_return == pytest.approx(played.rewards.max())


@pytest.mark.parametrize("algorithm", demo.UPDATES)
def test_the_demos_jobs_are_those_in_pipelines(algorithm):
    assert orl.load_job(ROOT / "pipelines" / f"demo_{algorithm}.yaml") == demo.demo_job(algorithm)


def test_the_demo_trains_all_three_through_ray_and_prints_a_comparison(cli, monkeypatch):
    monkeypatch.setitem(demo.RECORDING, "episodes", 10)
    monkeypatch.setattr(demo, "UPDATES", dict.fromkeys(demo.UPDATES, 3))
    outcome = cli("demo", "--out", "shown")
    assert outcome.status == 0
    first_words = [line.split()[0] for line in outcome.out.splitlines() if line]
    assert first_words == ["Mean", "the", "bc", "marwil", "cql", "Report:"]
    assert outcome.out.split()[-1] == str(Path("shown/report.html").resolve())
    assert Path("shown/report.json").read_text().count('"pipelines"') == 3
    assert all(orl.Run(path).record.modules["default"]["engine"] == "ray" for path in Path("home/runs").iterdir())


def test_the_python_script_compares_three_algorithms():
    orl.record("CartPole-v1", name="pole", episodes=2)
    page = runpy.run_path(str(ROOT / "pipelines" / "compare_algorithms.py"))["compare"]("pole", "2")
    assert all(text in page.read_text() for text in ("3 runs on pole", "bc", "marwil", "cql"))
