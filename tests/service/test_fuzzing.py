"""schemathesis on the service's own OpenAPI document, and odd values in the pages' forms."""

import json
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest

import offline_rl as orl
from support.data import dataset_of, episode, small_job
from support.runs import COMMAND
from support.service import TOKEN, Server, job_of


@pytest.fixture(scope="module")
def shared_server(shared_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    flags = ["--max-running=1", "--max-queued=10000", "--allow-module=support.service"]
    with Server(folder, *flags, database=shared_database, token=TOKEN).running() as running:
        yield running


@pytest.mark.slow
def test_no_request_makes_the_server_fail_or_answer_against_its_schema(server, shared_database):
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
        # Each database gets other requests.
        "seed": int(bool(shared_database)),
        "max-examples": 10,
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


ODD_VALUES = [
    "",
    "-1",
    "1e999",
    "nan",
    "9" * 40,
    "%s{0}'\"<`a=1j`",
    "\0",
    "é/../@",
    "[&a 1, *a]",
    "{a: {b: 1}}",
    "x" * 300,
]


@pytest.mark.slow
def test_no_odd_value_makes_a_page_or_a_form_fail(server):
    dataset_of(episode(range(5)), episode([0, 1]), name="paged")
    run = orl.describe_run(orl.train(small_job("paged"), progress=False))["id"]
    source = server.upload()
    forms = {
        "/runs": {"dataset": "paged", "algorithm": "bc", "name": "a", "seed": "0", "holdout": "0.5", "settings": ""},
        "/register": {"name": "a", "source": source, "previewed": "", "cure": "", "columns": "", "header": ""},
        f"/runs/{run}/jobs/estimate": {"dataset": "paged", "behaviour": ""},
        f"/runs/{run}/jobs/evaluate": {"env": "", "episodes": ""},
        f"/runs/{run}/jobs/compare": {"against": "a", "dataset": "paged"},
        f"/runs/{run}/jobs/promote": {"name": "a", "force": ""},
        "/datasets/paged/prune": {"versions": ""},
        "/policies/paged/rollback": {"version": ""},
    }
    addresses = [f"/runs?{key}=" for key in ("search", "dataset", "status", "sort", "ascending", "cursor")]
    addresses += [f"/runs/{run}?again=", "/comparison?run=", "/datasets/paged/prune?keep=", "/register/", "/policies/"]
    addresses += ["/runs/", "/jobs/", "/datasets/", "/static/"]
    as_browser = {"Accept": "text/html"}
    for value in ODD_VALUES:
        for address in addresses:
            assert server.get(address + quote(value, safe=""), headers=as_browser).status_code < 500, (address, value)
        for path, fields in forms.items():
            for field in fields:
                form = fields | {"form_key": "0", field: value}
                assert server.post(path, data=form, headers=as_browser).status_code < 500, (path, field, value)
