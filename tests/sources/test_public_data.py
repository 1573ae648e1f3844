"""Public datasets are not part of the project. OFFLINE_RL_TEST_DATA names a folder that has them."""

import os
from pathlib import Path

import pytest

import offline_rl as orl

FOLDER = Path(os.environ.get("OFFLINE_RL_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data").resolve()


@pytest.mark.parametrize(
    ("file", "episodes", "steps", "mean_return"),
    [
        ("d3rlpy/cartpole_v1.1.0.h5", 1582, 99_866, 63.1264),
        ("d3rlpy/cartpole_random_v1.1.0.h5", 4512, 99_999, 22.1629),
        ("d3rlpy/pendulum_random_v1.1.0.h5", 500, 99_500, -1223.6242),
        ("d4rl/hopper-v5-replay.hdf5", 909, 139_019, 443.9443),
        ("d4rl/maze2d-umaze-v1-sparse.hdf5", 137, 10_000, 5.9489),
    ],
)
def test_imports_with_its_known_counts(file, episodes, steps, mean_return):
    if not (FOLDER / file).is_file():
        pytest.skip(f"{file} is not in OFFLINE_RL_TEST_DATA")
    summary = orl.import_dataset(FOLDER / file, name="public").summary()
    assert (summary["episodes"], summary["steps"], round(summary["mean_return"], 4)) == (episodes, steps, mean_return)
