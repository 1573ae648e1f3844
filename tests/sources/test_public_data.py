"""Public datasets are not part of the project. OFFLINE_RL_TEST_DATA names a folder that has them."""

import os
from pathlib import Path

import pytest

import offline_rl as orl
from support.data import warned

FOLDER = Path(os.environ.get("OFFLINE_RL_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data").resolve()
COLUMNS = {"tables/obd_bts_men.csv": {"obs": "user*", "action": "item_id", "reward": "click"}}


@pytest.mark.parametrize(
    ("file", "episodes", "steps", "mean_return"),
    [
        ("d3rlpy/cartpole_v1.1.0.h5", 1582, 99_866, 63.1264),
        ("d3rlpy/cartpole_random_v1.1.0.h5", 4512, 99_999, 22.1629),
        ("d3rlpy/pendulum_random_v1.1.0.h5", 500, 99_500, -1223.6242),
        ("d4rl/hopper-v5-replay.hdf5", 909, 139_019, 443.9443),
        ("d4rl/maze2d-umaze-v1-sparse.hdf5", 137, 10_000, 5.9489),
        ("minari/door-human-v2", 25, 6729, 802.8132),
        ("rllib/recsim.json", 3, 200, 128.0),
        ("npz/sb_expert_cartpole.npz", 100, 49_527, 495.27),
        ("npz/imitation_pendulum.npz", 56, 11_200, -189.4005),
        ("tables/coach_acrobot.csv", 30, 9804, -326.2333),
        ("tables/obd_bts_men.csv", 10_000, 10_000, 0.0069),
        ("tables/reagent_dqn_workflow.zip", 18, 323, 17.9444),
    ],
)
def test_imports_with_its_known_counts_and_can_be_cloned(file, episodes, steps, mean_return):
    if not (FOLDER / file).exists():
        pytest.skip(f"{file} is not in OFFLINE_RL_TEST_DATA")
    dataset = orl.import_dataset(FOLDER / file, name="public", columns=COLUMNS.get(file))
    summary = dataset.summary()
    assert (summary["episodes"], summary["steps"], round(summary["mean_return"], 4)) == (episodes, steps, mean_return)
    assert not warned(dataset, "missed reset")
    job = orl.Job(dataset=dataset, algorithm="bc", training={"updates": 60, "log_every": 5}, evaluation={"episodes": 0})
    losses = [row["loss/policy"] for row in orl.train(job).metrics()]
    assert losses[-1] < losses[0]


def test_a_bench_heaters_runs_are_one_episode_each():
    folder = FOLDER / "tables/tclab"
    if not folder.exists():
        pytest.skip("tclab is not in OFFLINE_RL_TEST_DATA")
    columns = {"obs": "T1,T2", "action": "Q1"}
    summary = orl.import_dataset(folder, name="heater", columns=columns, episode_every="file").summary()
    assert (summary["episodes"], summary["steps"], summary["mean_return"]) == (12, 10_807, None)


@pytest.mark.parametrize(
    ("file", "split", "counts"),
    [
        ("pusht.zarr.zip", None, (206, 25_650, None)),
        ("bridge_rlds", None, (25, 250, 0)),
        ("bridge_rlds", "val", (25, 250, 0)),
    ],
)
def test_robot_demonstrations_import_with_their_known_counts(file, split, counts):
    if not (FOLDER / "robots" / file).exists():
        pytest.skip(f"{file} is not in OFFLINE_RL_TEST_DATA")
    dataset = orl.import_dataset(FOLDER / "robots" / file, name="robot", split=split)
    summary = dataset.summary()
    assert (summary["episodes"], summary["steps"], summary["mean_return"]) == counts
    assert not warned(dataset, "missed reset")


def test_a_bandit_log_goes_from_import_to_a_report_with_estimates(cli, tmp_path):
    file = FOLDER / "tables/obd_bts_men.csv"
    if not file.exists():
        pytest.skip(f"{file.name} is not in OFFLINE_RL_TEST_DATA")
    roles = ["obs=user*", "action=item_id", "reward=click", "action_prob=propensity_score"]
    assert cli("datasets", "import", file, "--name=obd", *(f"--column={role}" for role in roles)).status == 0
    (tmp_path / "job.yaml").write_text("{dataset: obd, algorithm: cql, training: {updates: 200}}")
    result = cli("train", "job.yaml", "--out=run", "--set=evaluation.holdout=0.5", "--json").json
    assert result["evaluation"] is None
    for estimate in result["estimates"].values():
        assert estimate["low"] < estimate["value"] < estimate["high"] < 0.1
    assert "Rewards are rare" in (tmp_path / "run" / "report.html").read_text()
