"""A cluster of two nodes on loopback. Its nodes have no settings for the S3 server."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
from ray.cluster_utils import Cluster

import offline_rl as orl
from offline_rl.distributed.engine import find_placement
from offline_rl.distributed.ray_session import private_start, release_ray
from support.data import small_job
from support.environments import COUNTDOWN
from support.runs import STREAMING, assert_identical, data

pytestmark = pytest.mark.slow

NODE = {"num_cpus": 1, "object_store_memory": 100 * 2**20}


class TwoNodes:
    def __init__(self):
        with private_start():
            self.cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
        self.grow()
        # A node dies with the thread that started it.
        self.autoscaler = ThreadPoolExecutor(1)

    def grow(self):
        # A node sets a signal handler, which only the main thread may do.
        with private_start(), mock.patch("ray._private.utils.set_sigterm_handler"):
            self.worker = self.cluster.add_node(**NODE)

    def replace_worker(self):
        """As when a machine is switched off, and an autoscaler brings another a little later."""
        raylet = psutil.Process(self.worker.all_processes["raylet"][0].process.pid)
        processes = raylet.children(recursive=True)
        assert any("RayTrainW" in process.name() for process in processes)
        self.cluster.remove_node(self.worker, allow_graceful=False)
        self.replaced = self.autoscaler.submit(self.grow_after_a_delay)

    def grow_after_a_delay(self):
        time.sleep(10)
        self.grow()


@pytest.fixture(scope="module")
def nodes():
    release_ray()
    started = TwoNodes()
    yield started
    started.cluster.shutdown()
    started.autoscaler.shutdown()


@pytest.fixture(autouse=True)
def address(home, nodes, no_shared_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.cluster.address)
    # Or Ray would take 127.0.0.1 to mean this machine's outer address.
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


class LosesANode(orl.Callback):
    def __init__(self, lose):
        self.lose = lose

    def on_train_result(self, context):
        if context.updates == 25 and self.lose:
            lose = self.lose
            self.lose = None
            lose()


def test_a_job_reads_from_s3_and_survives_the_loss_of_a_node(s3, nodes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OFFLINE_RL_STORAGE", str(s3))
        dataset = data()
    training = {"log_every": 5, "checkpoint_every": 10}
    resources = STREAMING | {"learners": 2, "wait": 90}
    job = small_job(dataset, "cql", 40, training, resources=resources, evaluation={"env": COUNTDOWN, "episodes": 2})
    orl.train(job, out="whole")

    callback = LosesANode(nodes.replace_worker)
    with pytest.warns(orl.OfflineRLWarning, match="Restarting the learners from update 20"):
        run = orl.train(job.model_copy(update={"callbacks": [callback]}), out=s3 / "run")
    nodes.replaced.result()
    assert_identical("whole", run.path)
    assert [row["update"] for row in run.metrics()] == list(range(5, 41, 5))
    assert (run.record.modules["default"]["engine"], run.evaluation.updates) == ("ray", 40)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it needs a path that only one process sees")
def test_local_files_are_read_only_by_the_nodes_that_see_them(tmp_path):
    assert len(find_placement("ray", [tmp_path]).nodes) == 2
    assert len(find_placement("ray", [Path(f"/proc/self/task/{os.getpid()}")]).nodes) == 1


def test_the_address_alone_moves_one_learner_and_the_runners_to_the_cluster():
    evaluation = {"env": COUNTDOWN, "episodes": 2, "runners": 1}
    dataset = data()
    run = orl.train(small_job(dataset, evaluation=evaluation))
    assert (run.record.modules["default"]["engine"], run.evaluation.mean_return) == ("ray", 3)
    assert_identical(run.path, orl.train(small_job(dataset, resources={"engine": "local"})).path)
