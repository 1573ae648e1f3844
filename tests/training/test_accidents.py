"""Ordinary accidents with runs, none of which may lose work, mix it up or give a secret away."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import offline_rl as orl
from offline_rl.fs.paths import locate
from offline_rl.secret_redaction import HIDDEN, hide_arguments
from support.data import small_job
from support.runs import data

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"left": RANDOM.normal(size=300), "right": RANDOM.normal(50, 9, 300), "episode": np.arange(300)})
FRAME = FRAME.assign(
    push=np.tanh(FRAME["left"]), turn=FRAME["right"] / 2, sky=RANDOM.choice(["dry", "fog", "wet"], 300)
)
NO_STEP = {"name": "bc", "learning_rate": 1e-12}


def imported(name, obs, action="push,turn", frame=FRAME):
    bounds = {"action_space": "box:-1:1"} if action == "push" else {}
    return orl.import_dataset(frame, name=name, columns={"obs": obs, "action": action}, **bounds)


def first_loss(dataset, init):
    return orl.train(small_job(dataset, NO_STEP, 1, init=init.path)).metrics()[0]["loss/policy"]


def test_init_matches_columns_by_name():
    run = orl.train(small_job(imported("first", "left,right"), updates=50))
    swapped = imported("swapped", "right,left", "turn,push")
    assert first_loss(swapped, run) == pytest.approx(first_loss("first", run), rel=1e-6)
    second = orl.load_policy(orl.train(small_job(swapped, NO_STEP, 1, init=run.path)).path)
    np.testing.assert_allclose(second.act_batch(FRAME)[0], orl.load_policy(run.path).act_batch(FRAME)[0], rtol=1e-5)
    renamed = imported("other", "left,depth", frame=FRAME.rename(columns={"right": "depth"}))
    with pytest.raises(orl.InputError, match=r"other columns.*right.*depth"):
        first_loss(renamed, run)


def test_a_run_whose_init_was_matched_by_position_resumes(monkeypatch):
    init = orl.train(small_job(imported("first", "left,right"))).path
    renamed = imported("other", "left,depth", frame=FRAME.rename(columns={"right": "depth"}))
    # Format 1 did not match columns by name.
    with monkeypatch.context() as patch:
        patch.setattr("offline_rl.training.module_spaces.matched_by_name", lambda policy, logged, source: logged)
        orl.train(small_job(renamed, init=init), out="run")
    assert orl.train(small_job(renamed, updates=8, init=init), out="run", resume=True).record.updates == 8


def test_init_matches_categories_by_name():
    not_dry = FRAME[FRAME["sky"] != "dry"]
    whole = imported("whole", "left,sky", "push")
    run = orl.train(small_job(whole, updates=50))
    filtered = orl.filter_dataset(whole, name="part", ids=not_dry["episode"].tolist())
    reimported = imported("apart", "left,sky", "push", not_dry)
    assert first_loss(reimported, run) == pytest.approx(first_loss(filtered, run), rel=1e-6)
    with pytest.raises(orl.InputError, match=r"other categories of obs\.sky"):
        first_loss(imported("numbers", "left,sky", "push", FRAME.assign(sky=FRAME["left"])), run)


def test_datasets_with_their_columns_in_another_order_merge_by_name():
    merged = orl.merge_datasets(
        imported("first", "left,right"), imported("second", "right,left", "turn,push"), name="all"
    )
    episodes = list(merged.episodes())
    for field in ("observations", "actions"):
        np.testing.assert_array_equal(*np.split(np.stack([getattr(episode, field) for episode in episodes]), 2))


def test_a_finished_run_without_its_checkpoints_is_not_trained_over():
    job = small_job(data())
    weights = (orl.train(job, out="run").path / "policy/weights.safetensors").read_bytes()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(orl.InputError, match="checkpoints are gone"):
        orl.train(job, out="run", resume=True)
    assert (Path("run/policy/weights.safetensors").read_bytes(), orl.Run("run").record.status) == (weights, "finished")


@pytest.mark.parametrize("killed_between_renames", [False, True])
def test_resuming_keeps_the_users_own_files(killed_between_renames):
    dataset = data()
    orl.train(small_job(dataset), out="run")
    user_files = [Path("run/policy/notes.txt"), Path("run/policy/plots/loss.txt"), Path("run/report.html")]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    if killed_between_renames:
        Path("run/policy").rename("run/.policy.0123abcd.replaced")
    with pytest.warns(orl.OfflineRLWarning, match="report was not written"):
        orl.train(small_job(dataset, updates=8), out="run", resume=True)
    assert ([path.read_text() for path in user_files], orl.load_policy("run").updates) == (["mine"] * 3, 8)


@pytest.mark.parametrize(
    ("command", "out"),
    [(["report", "run"], "report.html"), (["datasets", "report", "data"], "a.html"), (["export", "run"], "a.onnx")],
)
def test_a_file_that_we_did_not_write_is_overwritten_only_by_force(command, out, cli):
    orl.train(small_job(data()), out="run")
    Path(out).write_text("<!doctype html>\nmine")
    refused = cli(*command, "--out", out)
    assert (refused.status, "--force" in refused.err, Path(out).read_text()) == (2, True, "<!doctype html>\nmine")
    assert [cli(*command, "--out", out, *flag).status for flag in (["--force"], [])] == [0, 0]
    assert b"mine" not in Path(out).read_bytes()[:30]


def test_the_demo_refuses_before_it_trains(cli):
    Path("report.html").write_text("mine")
    assert "--force" in cli("demo", "--out", ".").err
    assert orl.list_datasets() == []


@pytest.mark.parametrize("file", ["policy/weights.safetensors", "checkpoints/000000005/training.safetensors"])
def test_zeroed_weights_are_refused_by_their_checksum(file):
    job = small_job(data())
    path = orl.train(job, out="run").path / file
    content = path.read_bytes()
    path.write_bytes(content[:-200] + bytes(200) if "policy" in file else content[:-5000] + bytes(5000))
    load = partial(orl.load_policy, "run") if "policy" in file else partial(orl.train, job, out="run", resume=True)
    with pytest.raises(orl.InputError, match="does not match its checksum"):
        load()


SECRET = "hunter2-secret"


class Licensed(CartPoleEnv):
    def __init__(self, api_key, gravity):
        if api_key != SECRET:
            raise ValueError(f"{api_key} is no key")
        super().__init__()


def test_an_environments_key_reaches_no_file_or_message(tmp_path, cli):
    env = f"{__name__}:Licensed"
    arguments = {"api_key": SECRET, "gravity": "usual"}
    dataset = orl.record(env, name="data", episodes=6, env_args=arguments)
    evaluation = {"env": env, "env_args": {"api_key": SECRET}, "episodes": 6}
    run = orl.train(small_job(dataset, evaluation=evaluation), out="run")
    assert run.evaluation.env_args == {"api_key": HIDDEN, "gravity": "usual"}
    assert "own environment" not in json.dumps(run.summary()["verdict"])
    outcomes = [
        cli("evaluate", "run", "--env", env, "--json", *flags)
        for flags in ([], ["--env-arg", f"api_key={SECRET}"], ["--env-arg", f"api_key={SECRET}!"])
    ]
    assert [outcome.status for outcome in outcomes] == [2, 0, 2]
    assert "Give it again, as --env-arg api_key=" in outcomes[0].err
    orl.report_dataset(dataset)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in text for text in [*written, repr(outcomes).encode()])


def test_only_what_is_named_as_a_credential_is_hidden():
    plain = {"max_tokens": "9", "key_position": "left", "token": 3, "server": "http://localhost:80/a@b?page=2"}
    assert hide_arguments(plain) == plain
    assert SECRET not in repr(hide_arguments({"a": [{"Auth-Token": SECRET}], "url": f"amqp://me:x@{SECRET}@host/"}))


AZURE = "abfs://logs@account.dfs.core.windows.net"


def test_a_signed_address_is_shown_without_its_signature_and_gets_it_back_from_the_environment(monkeypatch):
    path = locate(f"{AZURE}/data?sv=1&sig={SECRET}&sp=r")
    assert (SECRET in path.query, str(path)) == (True, f"{AZURE}/data?sv=1&sig={HIDDEN}&sp=r")
    with pytest.raises(orl.InputError, match="were not stored"):
        locate(str(path)).exists()
    monkeypatch.setenv("OFFLINE_RL_STORAGE", f"{AZURE}/?sv=1&sig={SECRET}&sp=r")
    assert locate(str(path)) == path


def test_a_run_is_refused_where_writes_are_not_atomic():
    with pytest.raises(orl.InputError, match="A run cannot be kept in abfs://"):
        orl.train(small_job(data()), out=f"{AZURE}/run")


def test_a_database_password_with_an_at_sign_is_not_printed(monkeypatch, cli):
    monkeypatch.setenv("OFFLINE_RL_DATABASE_URL", f"postgresql://me:x@{SECRET}@localhost/registry")
    outcome = cli("datasets", "list")
    assert (outcome.status, "%40" in outcome.err, SECRET in outcome.err) == (2, True, False)
