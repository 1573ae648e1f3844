import http.server
import json
import os
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.sources.d4rl import catalogue
from support.data import column, dataset_of, episode, in_order, write_hdf5

D4RL_PYTHON = Path(__file__).parents[2] / ".venv-d4rl" / "bin" / "python"


def hopper_arrays(rows=12):
    """A terminal on row 2, a timeout on row 5, both on row 8, and no flag at the end."""
    return {
        "observations": np.arange(rows, dtype=np.float32)[:, None].repeat(11, axis=1),
        "actions": np.linspace(-0.5, 0.5, 3 * rows, dtype=np.float32).reshape(rows, 3),
        "rewards": np.arange(rows, dtype=np.float32) / 2,
        "terminals": np.isin(np.arange(rows), [2, 8]),
        "timeouts": np.isin(np.arange(rows), [5, 8]),
    }


@pytest.fixture
def server(tmp_path, monkeypatch):
    content = write_hdf5(tmp_path / "served.hdf5", **hopper_arrays()).read_bytes()
    state = SimpleNamespace(requests=[], fault=None, next_faults=[], cache=tmp_path / "cache")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            state.fault = state.next_faults.pop(0) if state.next_faults else state.fault
            self.send_response(404 if state.fault == "not found" else 200)
            if state.fault in (None, "cut off"):
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if state.fault is None else content[:-100])

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OFFLINE_RL_D4RL_URL", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setenv("D4RL_DATASET_DIR", str(state.cache))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        http_server.shutdown()


def test_an_id_is_downloaded_once_and_brings_its_scores_environment_and_bounds(server):
    first, again = (orl.import_dataset("d4rl://hopper-medium-replay-v2", name=name) for name in "ab")
    assert server.requests == ["/gym_mujoco_v2/hopper_medium_replay-v2.hdf5"]
    assert (first.fingerprint, first.summary()["steps"]) == (again.fingerprint, 12)
    assert first.summary()["reference_scores"] == {"random": -20.272305, "expert": 3234.3}
    assert (first.summary()["environment"]["id"], first.spaces["agent"].action) == ("Hopper-v4", Box(-1, 1, (3,)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut off", "cut off after"), ("no length", "is cut off, or is not HDF5"), ("not found", "404")],
)
def test_a_failed_download_is_not_cached_and_can_be_tried_again(server, fault, message):
    server.fault = fault
    with pytest.raises(orl.InputError, match=message):
        orl.import_dataset("d4rl://hopper-medium-v2", name="data")
    assert orl.list_datasets() == list(server.cache.iterdir()) == []
    server.fault = None
    assert orl.import_dataset("d4rl://hopper-medium-v2", name="data").summary()["steps"] == 12


def test_a_flat_mirror_is_found_and_a_broken_transfer_is_tried_again(server):
    server.next_faults = ["not found", "cut off", None]
    assert orl.import_dataset("d4rl://hopper-medium-v2", name="data").summary()["steps"] == 12
    assert server.requests == ["/gym_mujoco_v2/hopper_medium-v2.hdf5", *["/hopper_medium-v2.hdf5"] * 2]


def test_the_pen_has_d4rls_step_limit():
    limits = [catalogue.CATALOGUE[f"{task}-human-v1"].environment.args["max_episode_steps"] for task in ("pen", "door")]
    assert limits == [100, 200]


def test_an_unknown_id_suggests_the_nearest(server):
    with pytest.raises(orl.InputError, match="Did you mean 'hopper-medium-v2'"):
        orl.import_dataset("d4rl://hoper-medium-v2", name="data")


def test_any_object_with_get_dataset_is_a_source():
    env = SimpleNamespace(get_dataset=hopper_arrays, action_space=Box(-2, 2, (3,)), ref_min_score=0, ref_max_score=5)
    dataset = orl.import_dataset(env, name="data")
    assert [len(episode) for episode in dataset.episodes()] == [3, 3, 3, 3]
    assert (dataset.spaces["agent"].action, dataset.manifest.reference_scores.expert) == (env.action_space, 5)


def test_an_export_round_trips_and_warns_about_what_it_changes():
    spaces = orl.AgentSpaces(Box(-np.inf, np.inf, (1,)), Box(0, 1, (1,)))
    logps = {"action_logps": [-1.0, -2.0]}
    episodes = [episode([0, 1, 2], [[0.0], [1.0]], end=end, **logps) for end in ("terminated", "truncated")]
    dataset = dataset_of(*episodes, spaces=spaces)
    assert orl.import_dataset(orl.export_dataset(dataset, "out.hdf5"), name="back").fingerprint == dataset.fingerprint
    with pytest.warns(orl.OfflineRLWarning, match="no 'next_observations' array|1 unfinished episodes") as warnings:
        orl.export_dataset(dataset_of(episode([0, 1], [0, 1], end="unfinished")), "open.hdf5")
    assert len(warnings) == 2


@pytest.mark.skipif(not D4RL_PYTHON.exists(), reason="d4rl is not installed: make .venv-d4rl")
class TestAgainstTheRealPackage:
    def run_in_d4rl(self, program):
        environment = os.environ | {"D4RL_DATASET_DIR": "cache", "D4RL_SUPPRESS_IMPORT_ERROR": "1"}
        command = [D4RL_PYTHON, "-c", f"import d4rl, d4rl.infos, d4rl.offline_env, json\n{program}"]
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])

    def test_files_and_scores(self):
        urls, lows, highs = self.run_in_d4rl(
            "infos = d4rl.infos; print(json.dumps([infos.DATASET_URLS, infos.REF_MIN_SCORE, infos.REF_MAX_SCORE]))"
        )
        assert len(catalogue.CATALOGUE) > 100
        for name, entry in catalogue.CATALOGUE.items():
            assert urls[name].endswith(f"/offline_rl/{entry.file}.hdf5")
            assert (entry.scores.random, entry.scores.expert) == (lows[name], highs[name])

    def test_transitions_differ_only_as_the_manual_says(self):
        dataset = orl.import_dataset(write_hdf5("hopper.hdf5", **hopper_arrays()), name="data")
        with pytest.warns(orl.OfflineRLWarning):
            orl.export_dataset(dataset, "exported.hdf5")
        batch = in_order(orl.OfflineData(dataset))
        rows, successors = (column(batch[key][:, 0]) for key in ("obs", "next_obs"))
        ours = {
            row: (batch["reward"][index].item(), batch["discount"][index].item() == 0, successors[index])
            for index, row in enumerate(rows)
            if batch["has_target"][index]
        }
        theirs = self.transitions("hopper.hdf5")
        # Row 8 has both flags: we keep it as terminal, and d4rl drops it as a timeout.
        assert (ours.keys() - theirs.keys(), theirs.keys() - ours.keys()) == ({8}, set())
        assert ours.keys() == set(range(12)) - {5, 11}
        # After the terminal on row 2, d4rl's next observation is the following episode's first.
        assert [row for row in theirs if theirs[row] != ours[row]] == [2]
        assert (theirs[2], ours[2][:2]) == ((1, True, 3), (1, True))
        assert self.transitions("exported.hdf5").keys() == ours.keys()

    def transitions(self, path):
        arrays = self.run_in_d4rl(
            "env = d4rl.offline_env.OfflineEnv()\n"
            "env.observation_space, env.action_space = (type('Box', (), {'shape': (size,)}) for size in (11, 3))\n"
            f"arrays = d4rl.qlearning_dataset(env, h5path={path!r})\n"
            "print(json.dumps({key: array.tolist() for key, array in arrays.items()}))"
        )
        columns = (arrays[key] for key in ("observations", "rewards", "terminals", "next_observations"))
        return {
            obs[0]: (reward, terminal, next_obs[0]) for obs, reward, terminal, next_obs in zip(*columns, strict=True)
        }
