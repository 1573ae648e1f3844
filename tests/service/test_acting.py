"""Promoted policies, served by a real server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import offline_rl as orl
from support.data import NUMBER, dataset_of, episode, random_dataset, small_job, valve_run
from support.service import Server, error_of, job_of

WET, DRY = {"sky": "wet", "level": 1}, {"sky": "dry", "level": 9, "note": "not an observation"}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("acting")).running() as running:
        yield running


def act(server, name, **body):
    response = server.post(f"/v1/policies/{name}/act", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_rows_in_the_logs_columns_get_actions_from_the_version_that_the_name_means_now(server):
    orl.promote(valve_run("open"), name="valve")
    details = {"probability": 1, "outside": False, "unknown": False, "state": None, "restarted": False}
    assert act(server, "valve", observation=WET) == {"name": "valve", "version": 1, "action": "open"} | details
    many = act(server, "valve", observations=[WET, DRY | {"level": 2}, DRY], explore=0)
    assert (many["actions"][:2], many["outside"]) == (["open", "shut"], [False, False, True])
    assert act(server, "valve", observations=[WET, WET | {"sky": "hail"}])["unknown"] == [False, True]
    explored = act(server, "valve", observations=[WET] * 200, explore=0.5)
    assert dict(zip(explored["actions"], explored["probabilities"], strict=True)) == pytest.approx(
        {"open": 0.75, "shut": 0.25}
    )

    orl.promote(valve_run("shut"), name="valve")
    assert [act(server, name, observation=WET)["action"] for name in ("valve", "valve@1")] == ["shut", "open"]
    orl.rollback("valve")
    assert act(server, "valve", observation=WET)["version"] == server.get_json("/v1/policies/valve")["version"] == 1
    assert "valve" in [policy["name"] for policy in server.all_items("/v1/policies", 1)]
    assert str(server.home) not in server.get("/v1/policies").text
    job = server.wait_until_ended(server.submit("/v1/runs", job_of("valves", init="valve", model={"hidden": [16]})))
    assert orl.Run(job["result"]["run"]).record.job["init"] == str(orl.find_policy("valve@1").path)


def test_a_damaged_policy_is_the_servers_fault_and_shows_no_path(server):
    (orl.promote(valve_run(), name="damaged").path / "weights.safetensors").unlink()
    status, message = error_of(server.post("/v1/policies/damaged/act", json={"observation": WET}))
    assert (status, "damaged@1" in message, str(server.home) in message) == (503, True, False)


def test_concurrent_clients_each_get_their_own_answer_or_error(server):
    orl.promote(valve_run(), name="shared")
    skies = ["wet", "dry", ["not", "a", "word"], "dry", "wet"] * 20

    def ask(sky):
        return server.post("/v1/policies/shared/act", json={"observation": WET | {"sky": sky}}).json().get("action")

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, skies)) == ["open", "shut", None, "shut", "open"] * 20


def test_the_state_carries_a_policys_memory_and_starts_again_with_another_version(server):
    dataset = random_dataset(orl.AgentSpaces(NUMBER, Dict(pedal=Box(0, 5, (2,)))), name="remembered")
    run = orl.train(small_job(dataset, model={"hidden": [8], "memory": "lstm"}, connectors=[orl.FrameStacking(2)]))
    orl.promote(run, name="memory")
    policy, state, answer = orl.load_policy(run.path), None, {"state": None}
    for observation in ([0.5], [-1], [2]):
        action, state = policy.act(observation, state)
        answer = act(server, "memory", observation=observation, state=answer["state"])
        assert answer["action"]["pedal"] == pytest.approx(action["pedal"], abs=1e-5)
    assert (answer["probability"], answer["restarted"]) == (None, False)
    assert not np.allclose(action["pedal"], policy.act([2])[0]["pedal"], atol=1e-4)
    for damaged in (answer["state"][:-9], answer["state"][:-8] + "AAAAAAA=", "text"):
        status, message = error_of(server.post("/v1/policies/memory/act", json={"observation": [0], "state": damaged}))
        assert (status, "as it was returned" in message) == (422, True)

    orl.promote(run, name="memory")
    answer = act(server, "memory", observation=[2], state=answer["state"])
    assert answer["restarted"]
    assert answer["action"]["pedal"] == pytest.approx(policy.act([2])[0]["pedal"], abs=1e-5)


def test_a_policy_that_was_trained_with_masks_obeys_one_and_needs_one(server):
    dataset = dataset_of(episode([0, 1], [1], action_masks=[[1, 1], [1, 1]]), name="masked")
    orl.promote(orl.train(small_job(dataset)), name="masked")
    answer = act(server, "masked", observations=[[0], [0]], action_masks=[[1, 0], [0, 1]], explore=1)
    assert (answer["actions"], answer["probabilities"]) == ([0, 1], [1, 1])
    assert "needs one" in error_of(server.post("/v1/policies/masked/act", json={"observation": [0]}))[1]


def test_a_bad_request_is_refused_with_its_cause(server):
    orl.promote(valve_run(), name="strict")
    for body, cause in [
        ({}, "either observation or observations"),
        ({"observation": WET, "states": [None]}, "give state and not states"),
        ({"observations": [WET], "rewards": [1, 2]}, "1 observations, but 2 rewards"),
        ({"observation": WET, "explore": 2}, "explore"),
        ({"observation": {"sky": "wet"}}, "no 'level'"),
        ({"observation": WET | {"sky": None}}, "needs one category"),
        ({"observation": WET | {"level": None}}, "level"),
        ({"observation": WET, "action_mask": [0, 0]}, "allows no action"),
        ({"observation": WET, "agent": "other", "state": "x"}, "state"),
        *(({"observation": junk}, "") for junk in (3, "wet", [], [[1], [2, 3]], WET | {"level": {"a": 1}})),
        *(({"observation": WET | {"level": junk}}, "") for junk in (10**400, [1, 2], "high")),
        *(
            ({"observation": WET, "action_mask": junk}, "")
            for junk in (
                "ab",
                {"a": None},
                [[1], [1, 1]],
                5,
                ["true", "false"],
                ["false", None],
                {"open": 0, "shut": 1},
            )
        ),
    ]:
        status, message = error_of(server.post("/v1/policies/strict/act", json=body))
        assert (status, cause in message) == (422, True), (body, message)
    for name in ("stric", "strict@9", "%00", "a b"):
        assert error_of(server.post(f"/v1/policies/{name}/act", json={"observation": WET}))[0] == 404
