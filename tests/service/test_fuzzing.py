"""schemathesis, on the service's own OpenAPI document."""

import json
import subprocess
from pathlib import Path

import pytest

import offline_rl as orl
from support.data import dataset_of, episode
from support.runs import COMMAND
from support.service import TOKEN, Server, job_of


@pytest.fixture(scope="module")
def shared_server(shared_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    flags = ["--max-running=1", "--max-queued=10000", "--allow-module=support.service"]
    with Server(folder, *flags, database=shared_database, token=TOKEN).running() as running:
        yield running


@pytest.mark.slow
def test_no_request_makes_the_server_fail_or_answer_against_its_schema(server):
    dataset_of(episode(range(5)), episode([0, 1]))
    run = server.wait_until_ended(server.submit("/v1/runs", job_of("data")))["id"]
    orl.promote(run, name="data")
    # This one never ends, so no fuzzed job ever starts. It also keeps the dataset from being deleted.
    server.wait_for_updates(
        server.submit("/v1/runs", job_of("data", callbacks=["support.service:Sleeps"], training={"log_every": 50}))
    )
    # A job that waits to use the run keeps that from being deleted too.
    server.submit(f"/v1/runs/{run}/promote", {"name": "data"})
    real_values = {"path.id": run, "body.algorithm": "bc"}
    real_values |= dict.fromkeys(["path.name", "query.dataset", "body.dataset", "body.against"], "data")
    Path("schemathesis.toml").write_text(
        "".join(
            f"[dictionaries.d{index}]\nvalues = [{json.dumps(value)}]\n"
            for index, value in enumerate(real_values.values())
        )
        + "[parameters]\n"
        + "".join(
            f'"{key}" = {{ dictionary = "d{index}", probability = 0.7 }}\n' for index, key in enumerate(real_values)
        )
    )
    options = {
        "header": f"Authorization: Bearer {TOKEN}",
        "checks": "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        "phases": "coverage,fuzzing",
        "seed": 0,
        "max-examples": 20,
        "generation-database": "none",
        "suppress-health-check": "all",
        "request-timeout": 60,
    }
    command = [COMMAND.with_name("schemathesis"), "run", f"{server.url}/v1/openapi.json"]
    process = subprocess.run(
        [*command, *(f"--{key}={value}" for key, value in options.items())], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert (
        server.get_json("/v1/jobs", status="queued")["items"] + server.get_json("/v1/jobs", status="cancelled")["items"]
    )
    assert "Traceback" not in (server.folder / "server.log").read_text()
