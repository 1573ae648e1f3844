"""The routes, against a real server on each database."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from prometheus_client.parser import text_string_to_metric_families

import offline_rl as orl
from offline_rl import hosting
from offline_rl.cures import with_flags
from support.data import dataset_of, episode, random_dataset
from support.environments import COUNTDOWN
from support.service import LOG, Server, error_of, job_of, wait_until

ENDLESS = 10**8


@pytest.fixture(scope="module")
def shared_server(shared_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service") / "sources"
    folder.mkdir()
    flags = ["--allow-root", folder, "--allow-module", "support.environments"]
    with Server(folder.parent, *flags, database=shared_database).running() as running:
        yield running


@pytest.mark.slow
def test_from_an_upload_to_a_policy_that_acts(server, cli):
    source = server.upload(iter([LOG[:100].encode(), LOG[100:].encode()]))
    imported = server.wait_until_ended(
        server.submit("/v1/datasets", {"name": "log", "source": source, "engine": "local"})
    )
    assert server.get_json("/v1/datasets/log") == imported["result"] == cli("datasets", "show", "log", "--json").json
    wait_until(lambda: not list(server.home.glob("service/uploads/*")))

    evaluation = {"holdout": 0.5, "estimates": {"fqe_updates": 5}}
    run = server.submit("/v1/runs", job_of("log", 250, evaluation=evaluation))
    evaluation_jobs = [
        server.submit(f"/v1/runs/{run}/estimate", {"discount": 0.5}),
        server.submit(f"/v1/runs/{run}/evaluate", {"env": COUNTDOWN, "episodes": 2}),
    ]
    trained = server.wait_until_ended(run)
    assert (trained["progress"], trained["datasets"]) == ({"done": 250, "total": 250}, ["log@1"])
    assert [row["update"] for row in server.all_items(f"/v1/runs/{run}/metrics", 2)] == [100, 200, 250]
    log = server.get(f"/v1/runs/{run}/logs")
    assert "250/250 updates" in log.text
    assert server.get(f"/v1/runs/{run}/logs", params={"offset": log.headers["Next-Offset"]}).text == ""
    estimated, evaluated = (server.wait_until_ended(job_id)["result"] for job_id in evaluation_jobs)
    assert (estimated["assessment"]["discount"], evaluated["evaluation"]["mean_return"]) == (0.5, 3)
    assert server.get_json(f"/v1/runs/{run}/report.json")["runs"][0]["evaluation"]["mean_return"] == 3
    assert [result["verdict"]["decision"] for result in (trained["result"], estimated, evaluated)] == ["unclear"] * 3
    assert "<h2>Result</h2>" in server.get(f"/v1/runs/{run}/report.html").text

    downloaded = orl.load_policy(server.download_and_unzip(f"/v1/runs/{run}/policy"))
    stored = orl.load_policy(trained["result"]["run"])
    observations = np.linspace(0, 7, 20)[:, None]
    assert (downloaded.updates, *downloaded.act_batch(observations)[0]) == (250, *stored.act_batch(observations)[0])
    assert orl.load_policy(server.download_and_unzip(f"/v1/runs/{run}/policy", best=True)).updates == 250


def test_a_failed_import_says_what_the_command_says_and_keeps_the_upload(server, cli):
    file = server.folder / "sources" / "bad.csv"
    file.write_text("episode,obs,action,reward\n0,1.5,0,oops\n0,2.5,1,1\n")
    source = server.upload(file.read_bytes(), "bad.csv")
    jobs = [server.submit("/v1/datasets", {"name": "bad", "source": location}) for location in (str(file), source)]
    by_path, uploaded = (server.wait_until_ended(job_id, "failed")["error"] for job_id in jobs)
    assert f"Error: {with_flags(by_path)}\n" == cli("datasets", "import", file, "--name", "bad").err
    assert uploaded == by_path.replace(f"{file.parent}/", "")
    assert server.all_items("/v1/uploads", 9) == [
        {"source": source, "filename": "bad.csv", "bytes": file.stat().st_size}
    ]
    assert server.delete(f"/v1/uploads/{source.removeprefix('upload://')}").json() == {"deleted": [source]}
    assert error_of(server.post("/v1/datasets", json={"name": "bad", "source": source}))[0] == 404


def test_datasets_are_searched_paged_traced_downloaded_and_deleted(server):
    for name in ("pump_a", "Pump-b", "pumpXa", "pump_a", "pump_a"):
        dataset_of(episode([0, 1]), episode([0, 1, 2]), name=name)
    matches = server.all_items("/v1/datasets", 2, search="PUMP")
    assert sorted((row["name"], row["version"]) for row in matches) == [("Pump-b", 1), ("pumpXa", 1), ("pump_a", 3)]
    assert [row["name"] for row in server.all_items("/v1/datasets", 9, search="p_a")] == ["pump_a"]
    assert [row["version"] for row in server.all_items("/v1/datasets/pump_a/versions", 2)] == [1, 2, 3]

    orl.merge_datasets(orl.filter_dataset("pump_a@2", name="long", min_length=2), "pumpXa", name="merged")
    assert server.delete("/v1/datasets/pumpXa").json() == {"deleted": ["pumpXa@1"]}
    lineage = [(row["dataset"], row["exists"]) for row in server.all_items("/v1/datasets/merged/lineage", 3)]
    assert lineage == [("merged@1", True), ("long@1", True), ("pumpXa@1", False), ("pump_a@2", True)]

    copy = orl.open_dataset(server.download_and_unzip("/v1/datasets/merged/download"))
    assert orl.verify_dataset(copy) > 1
    assert copy.fingerprint == server.get_json("/v1/datasets/merged@1")["fingerprint"]
    assert server.get_json("/v1/datasets/merged/report.json")["dataset"]["fingerprint"] == copy.fingerprint
    assert error_of(server.delete("/v1/datasets/pump_a"))[0] == 422
    assert len(server.delete("/v1/datasets/pump_a", params={"all": True}).json()["deleted"]) == 3
    assert error_of(server.get("/v1/datasets/pump_a"))[0] == 404


def test_episodes_and_their_steps_are_paged(server, monkeypatch):
    monkeypatch.setattr("offline_rl.storage.writer.ROW_GROUP_BYTES", 400)
    dataset_of(episode([0, 1], tags={"shift": "day"}), episode(range(90), id="long"), episode([5, 6]), name="paged")
    listed = server.all_items("/v1/datasets/paged/episodes", 2)
    assert [(row["number"], row["total_reward"]) for row in listed] == [(0, 1), (1, 89), (2, 1)]
    assert (listed[0]["tags"], listed[1]["episode_id"]) == ({"shift": "day"}, "long")
    steps = server.all_items("/v1/datasets/paged/episodes/1/steps", 25)
    assert [(step["obs"], step["reward"]) for step in steps] == [
        ([index], 1 if index < 89 else None) for index in range(90)
    ]
    assert error_of(server.get("/v1/datasets/paged/episodes/3/steps"))[0] == 404

    pictures = random_dataset(orl.AgentSpaces(Box(0, 255, (4, 4, 3), np.uint8), Discrete(2)), [1], name="pictures")
    first = server.get_json("/v1/datasets/pictures/episodes/0/steps")["items"][0]
    assert base64.b64decode(first["obs"]) == next(pictures.episodes()).observations[0].tobytes()


@pytest.mark.slow
def test_runs_wait_their_turn_hold_their_dataset_and_can_be_cancelled_and_resumed(server, cli):
    dataset_of(episode(range(9)), name="held")
    dataset_of(episode(range(8)), name="awaited")
    first, second, third = (server.submit("/v1/runs", job_of(name, ENDLESS)) for name in ("held", "held", "awaited"))
    server.wait_for_updates(first)
    server.wait_for_updates(second)
    assert [job["id"] for job in server.all_items("/v1/runs", 1, status="running")] == [second, first]
    assert (server.job(third)["status"], len(server.workers())) == ("queued", 2)
    assert (
        error_of(server.delete("/v1/datasets/held@1"))[0] == error_of(server.delete("/v1/datasets/awaited"))[0] == 409
    )
    assert "A run is using held@1" in cli("datasets", "delete", "held").err
    assert error_of(server.get(f"/v1/runs/{first}/policy"))[0] == 409

    for run in (third, second, first):
        server.submit(f"/v1/runs/{run}/cancel")
    assert [server.wait_until_ended(run, "cancelled")["attempts"] for run in (first, second, third)] == [1, 1, 0]
    assert error_of(server.post(f"/v1/runs/{third}/evaluate"))[0] == 409
    saved_updates = orl.load_policy(server.download_and_unzip(f"/v1/runs/{first}/policy")).updates
    server.submit(f"/v1/runs/{first}/resume")
    assert error_of(server.post(f"/v1/runs/{first}/resume"))[0] == 409
    server.wait_for_updates(first, saved_updates + 1)
    server.wait_until_ended(server.submit(f"/v1/jobs/{first}/cancel"), "cancelled")
    assert saved_updates in [row["update"] for row in server.all_items(f"/v1/runs/{first}/metrics", 1000)]
    assert server.delete("/v1/datasets/held").status_code == 200


@pytest.mark.slow
def test_a_sweep_is_one_job_whose_trials_can_be_compared_and_started_from(server):
    dataset_of(episode(range(9)), name="swept")
    sweep = server.submit("/v1/runs", job_of("swept", sweep={"seeds": [0, 1], "at_once": 1}))
    dataset_of(episode(range(5)), name="swept")
    warm = {"dataset": "swept", "algorithm": "bc", "init": f"{sweep}/seed=1", "training": {"updates": 2}}
    later = server.submit("/v1/runs", warm)
    job = server.wait_until_ended(sweep)
    assert job["trials"] == ["seed=0", "seed=1"]
    assert job["progress"] == {"done": 2, "total": 2}
    assert "Name one of its trials" in error_of(server.get(f"/v1/runs/{sweep}/policy"))[1]
    assert error_of(server.get(f"/v1/runs/{sweep}/policy", params={"trial": "../.."}))[0] == 404
    compared = server.get_json("/v1/comparison.json", run=[sweep, server.wait_until_ended(later)["id"]])["runs"]
    assert [run["job"]["dataset"] for run in compared] == ["swept@1", "swept@1", "swept@2"]
    assert compared[1]["run"] in json.dumps(compared[2]["job"])
    assert error_of(server.post(f"/v1/runs/{sweep}/cancel"))[0] == 409


def test_one_idempotency_key_makes_one_job(server):
    body = {"name": "once", "source": server.upload()}
    key = {"Idempotency-Key": "order 17"}
    before = len(server.all_items("/v1/jobs", 100))
    with ThreadPoolExecutor(8) as clients:
        (job,) = set(clients.map(lambda _: server.submit("/v1/datasets", body, headers=key), range(8)))
    server.wait_until_ended(job)
    assert server.submit("/v1/datasets", body, headers=key) == job
    assert error_of(server.post("/v1/datasets", json=body | {"name": "other"}, headers=key))[0] == 409
    assert len(server.all_items("/v1/jobs", 100)) == before + 1


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("runs", '{"dataset": "known", "algorithm": "bc", "trainig": {}}', 422, "Did you mean 'training'"),
        ("runs", '{"dataset": "knwon", "algorithm": "bc"}', 404, "Did you mean 'known'"),
        ("runs", '{"dataset": "known", "algorithm": "bc", "init": "abc"}', 404, "no job or run"),
        ("runs", '{"dataset": "known", "algorithm": "\\ud800"}', 422, "half a character"),
        ("runs", '{"dataset": "known", "algorithm": "bc", "look_back": NaN}', 422, "not a JSON number"),
        ("runs", '{"dataset": ' + "[" * 200 + "]" * 200 + "}", 422, "nested"),
        ("runs", json.dumps(job_of("known", sweep={"seeds": list(range(1001))})), 422, "at most 1,000 trials"),
        ("runs", "{", 400, "not JSON"),
        ("datasets", '{"name": "x", "source": "y", "colums": {}}', 422, "Did you mean 'columns'"),
        ("datasets", '{"name": "x"}', 422, "source"),
        ("nothing", "{}", 404, "Not Found"),
        ("jobs", "{}", 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_error_has_one_shape_and_names_its_cause(server, path, body, status, message):
    dataset_of(episode([0, 1]), name="known")
    response = server.post(f"/v1/{path}", content=body, headers={"Content-Type": "application/json"})
    actual_status, actual_message = error_of(response)
    assert actual_status == status
    assert message in actual_message


def test_json_sent_as_a_form_is_told_the_header(server):
    response = server.post("/v1/runs", content="{}", headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert error_of(response) == (415, "Send JSON, with the header Content-Type: application/json.")


def test_health_checks_answer_and_metrics_count_requests_and_jobs(server):
    def metric_value(name, **labels):
        families = text_string_to_metric_families(server.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    assert (server.get_json("/healthz"), server.get_json("/readyz")) == ({"status": "ok"}, {"status": "ready"})
    assert server.head("/healthz").status_code == 200
    before = metric_value("offline_rl_requests_total", route="/v1/jobs/{id}", status="404")
    server.get("/v1/jobs/unknown")
    assert metric_value("offline_rl_requests_total", route="/v1/jobs/{id}", status="404") == before + 1
    assert metric_value("offline_rl_jobs") == len(server.all_items("/v1/jobs", 100))


def test_the_schema_has_every_import_option_and_job_setting(server):
    schemas = server.get_json("/v1/openapi.json")["components"]["schemas"]
    assert schemas["Registration"]["properties"].keys() > hosting.ImportOptions.model_fields.keys()
    assert schemas["JobFile"]["properties"].keys() == orl.Job.model_fields.keys()
