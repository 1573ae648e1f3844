"""docker/, as far as it can be tested without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

import offline_rl as orl
from support.databases import new_database
from support.runs import COMMAND
from support.s3 import free_ports
from support.service import LOG, TOKEN, Server, job_of, wait_until

DOCKER = Path(__file__).parents[2] / "docker"
# Ray's own command, kept to loopback and from asking cloud providers where it runs.
RAY = f"""#!{sys.executable}
import os, types
from unittest import mock
from offline_rl.distributed.ray_session import private_start
errors = os.dup(2)
with private_start(), mock.patch("ray._private.node.Node.start_ray_client_server"):
    os.dup2(errors, 2)
    from ray.scripts import scripts
    # The command would refuse to join a cluster that is on loopback.
    scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | dict(ENABLE_RAY_CLUSTER=True))
    scripts.main()
"""


def compose(**secrets):
    program = shutil.which("docker-compose")
    if program is None:
        pytest.skip("Compose is not installed: put `docker-compose` on the PATH")
    command = [program, "--file", DOCKER / "compose.yaml", "config", "--format=json"]
    return subprocess.run(command, env={"PATH": os.environ["PATH"], **secrets}, capture_output=True, text=True)


def test_hadolint_finds_nothing():
    process = subprocess.run([COMMAND.with_name("hadolint"), DOCKER / "Dockerfile"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_compose_has_no_default_secrets():
    assert "Set OFFLINE_RL_TOKEN" in compose(POSTGRES_PASSWORD="set").stderr
    assert "Set POSTGRES_PASSWORD" in compose(OFFLINE_RL_TOKEN=TOKEN).stderr


def test_the_kuberay_example_asks_for_the_gpus_that_its_job_needs():
    files, ray_job = yaml.safe_load_all((DOCKER / "rayjob.yaml").read_text())
    (group,) = ray_job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert orl.Job(**yaml.safe_load(files["data"]["job.yaml"])).resources.learners == group["replicas"] * gpus


@pytest.fixture
def ray_folder():
    """A path short enough for Ray's sockets. Ray's processes outlive their command, and are found by this folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield folder
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("RAY_TMPDIR") == folder:
                    process.kill()


@pytest.mark.slow
def test_the_compose_files_commands_run_a_job_on_their_cluster(tmp_path, ray_folder):
    services = json.loads(compose(OFFLINE_RL_TOKEN=TOKEN, POSTGRES_PASSWORD="unused").stdout)["services"]
    head, port = free_ports(2)
    local_equivalents = {
        "postgresql://offline_rl@database/offline_rl": new_database("postgresql"),
        **{"ray-head": "127.0.0.1", "0.0.0.0": "127.0.0.1", "6379": str(head), "8000": str(port)},
        **{"/data": str(tmp_path / "home"), "/sources": str(tmp_path)},
    }

    def localise(value):
        return json.loads(
            re.sub(
                "|".join(map(re.escape, local_equivalents)),
                lambda match: local_equivalents[match[0]],
                json.dumps(value),
            )
        )

    (tmp_path / "ray").write_text(RAY)
    (tmp_path / "ray").chmod(0o755)
    (tmp_path / "log.csv").write_text(LOG)
    path = os.pathsep.join([str(tmp_path), str(COMMAND.parent), os.environ["PATH"]])
    machine = {
        "PATH": path,
        "RAY_TMPDIR": ray_folder,
        "PYTHONUNBUFFERED": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }

    def start(name, command, **options):
        variables = os.environ | machine | localise(services[name]["environment"])
        return subprocess.Popen(localise(command), env=variables, **options)

    nodes = [start("ray-head", services["ray-head"]["command"])]
    wait_until(lambda: start("ray-head", services["ray-head"]["healthcheck"]["test"][1:]).wait() == 0)
    # On one machine, two nodes that start at once would take the same socket.
    with Path("worker.log").open("wb") as log:
        nodes.append(start("ray-worker", services["ray-worker"]["command"], stdout=log))
    wait_until(lambda: "Ray runtime started" in Path("worker.log").read_text())
    server = Server(tmp_path, token=TOKEN, **machine | localise(services["service"]["environment"]))
    with server.running(localise(services["service"]["command"])):
        health_check = json.loads(re.search(r"HEALTHCHECK.*\n\s+CMD (.*)", (DOCKER / "Dockerfile").read_text())[1])
        assert start("service", health_check).wait() == 0
        server.wait_until_ended(server.submit("/v1/datasets", {"name": "log", "source": str(tmp_path / "log.csv")}))
        run = server.wait_until_ended(server.submit("/v1/runs", job_of("log", resources={"wait": 60})))["id"]
        assert server.get_json(f"/v1/runs/{run}/report.json")["runs"][0]["modules"]["default"]["engine"] == "ray"
        assert [node.poll() for node in nodes] == [None, None]
