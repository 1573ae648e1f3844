"""The routes on the registry's runs, and the wording of their errors."""

import re

import onnxruntime
import pytest

import offline_rl as orl
from support.data import small_job, valve_run
from support.runs import data
from support.service import Server, error_of, job_of


@pytest.fixture(scope="module")
def shared_server(shared_database, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("runs"), database=shared_database).running() as running:
        yield running


def test_a_run_of_the_command_is_listed_served_and_deleted(server, cli):
    data(name="listed")
    runs = [orl.train(small_job("listed"), name=f"mine {n}", out=f"elsewhere/{n}", progress=False) for n in range(3)]
    listed = server.all_items("/v1/runs", 2, dataset="listed", status="succeeded")
    assert [(run["id"], run["name"]) for run in listed] == [
        (run["id"], run["name"]) for run in orl.list_runs(dataset="listed")
    ]
    run_id = listed[0]["id"]
    assert server.get_json(f"/v1/runs/{run_id}")["result"] == runs[-1].summary()
    assert orl.load_policy(server.download_and_unzip(f"/v1/runs/{run_id}/policy")).updates == 5
    assert error_of(server.post(f"/v1/runs/{run_id}/cancel"))[0] == 409
    assert server.delete(f"/v1/runs/{run_id}").json() == {"deleted": [run_id]}
    assert (server.get(f"/v1/runs/{run_id}").status_code, runs[-1].path.exists()) == (404, False)


def test_a_run_of_the_service_is_in_the_commands_list_from_the_start(server, cli):
    data(name="queued")
    run_id = server.submit("/v1/runs", job_of("queued", 10**8, name="endless"))
    shown = cli("runs", "show", "endless", "--json").json
    assert (shown["id"], shown["dataset"], shown["status"] in ("queued", "running")) == (run_id, "queued@1", True)
    assert error_of(server.delete(f"/v1/runs/{run_id}"))[0] == 409
    data(name="queued", lengths=[3])
    assert list(server.post("/v1/datasets/queued/prune", json={"force": True}).json()["spared"]) == ["queued@1"]
    server.wait_until_ended(server.submit(f"/v1/runs/{run_id}/cancel"), "cancelled")
    assert orl.delete_run("endless") == [run_id]
    assert "has been deleted" in error_of(server.post(f"/v1/runs/{run_id}/resume"))[1]
    assert server.post("/v1/datasets/queued/prune").json() == {"deleted": ["queued@1"], "spared": {}}


def test_no_answer_repeats_a_credential(server):
    data(name="keyed")
    evaluation = {"env": "CartPole-v1", "env_args": {"api_key": "hunter2"}}
    run_id = server.submit("/v1/runs", job_of("keyed", evaluation=evaluation))
    server.submit(f"/v1/runs/{run_id}/cancel")
    for path in (f"/v1/runs/{run_id}", f"/v1/jobs/{run_id}", f"/runs/{run_id}"):
        assert ("api_key" in (text := server.get(path).text), "hunter2" in text) == (True, False)


def test_errors_carry_their_cures_and_no_flag_pattern_or_path(server):
    log = "time,obs,action,reward\n01/02/2024,0.5,0,1\n02/02/2024,1.5,1,0\n"
    body = {"name": "dated", "source": server.upload(log), "episode_every": "1d"}
    failed = server.wait_until_ended(server.submit("/v1/datasets", body), "failed")
    assert failed["cures"] == [{"time_format": "%d/%m/%Y"}, {"time_format": "%m/%d/%Y"}]
    previewed = server.wait_until_ended(server.submit("/v1/datasets/preview", body | failed["cures"][0]))["result"]
    assert (previewed["preview"]["episodes"], previewed["columns"]["obs"]) == (2, ["0.5", "1.5"])
    refused = [
        server.get("/v1/datasets/dated"),
        server.get("/v1/datasets/a b"),
        server.post("/v1/datasets", json=body | {"name": "a b"}),
        server.post("/v1/datasets", json=body | {"missing": "fill"}),
        server.post("/v1/datasets", json=body | {"max_expansion": 201}),
        server.post("/v1/runs", json=job_of("dated", resources={"device": "gpu"})),
    ]
    for message in (failed["error"], *(error_of(response)[1] for response in refused)):
        assert not re.search(rf"--[a-z]|\^|\[A-Z|{server.folder.parent}", message), message
    for text in ("`a=1j`", "`force=True`"):
        assert server.get(f"/v1/policies/{text}").json()["error"].keys() == {"code", "message"}
    assert refused[4].json()["error"]["cures"] == [{"max_expansion": None}]


@pytest.mark.slow
@pytest.mark.parametrize("shared_database", ["sqlite"], indirect=True)
def test_a_run_is_compared_promoted_rolled_back_and_exported(server):
    orl.promote(valve_run("shut"), name="valves")
    run = valve_run("open", dataset="newer")
    run_id = orl.describe_run(run)["id"]
    compared = server.submit(f"/v1/runs/{run_id}/compare", {"against": "valves", "dataset": "newer"})
    promoted = server.submit(f"/v1/runs/{run_id}/promote", {"name": "valves"})
    assert server.wait_until_ended(compared)["result"]["verdict"]["against"] == "valves@1"
    assert server.wait_until_ended(promoted)["result"]["version"] == 2
    assert server.get_json("/v1/policies/valves")["run_id"] == run_id
    assert server.post("/v1/policies/valves/rollback").json()["version"] == 1
    session = onnxruntime.InferenceSession(server.get(f"/v1/runs/{run_id}/policy.onnx").raise_for_status().content)
    assert {"sky", "level"} == {tensor.name.rpartition(".")[2] for tensor in session.get_inputs()}
    assert error_of(server.get(f"/v1/runs/{run_id}/policy.onnx", params={"module": "other"}))[0] == 422
