"""What the service refuses."""

import io
import json
import subprocess
import sys
import zipfile

import h5py
import httpx
import pytest

import offline_rl as orl
from support.data import dataset_of, episode, flat_file
from support.runs import COMMAND
from support.service import LOG, TOKEN, Server, error_of, job_of, wait_until

TRAP = "from pathlib import Path\nPath(__file__).with_name('sprung').touch()\n"
HOOKS = """
import os
from os import system
import offline_rl as orl
class Quiet(orl.Callback): ...
"""


@pytest.fixture(scope="module")
def shared_server(shared_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    for name in ("allowed", "allowed-not", "secret"):
        (folder / name).mkdir()
        (folder / name / "log.csv").write_text(LOG)
    (folder / "allowed" / "link.csv").symlink_to(folder / "secret" / "log.csv")
    (folder / "allowed" / "door").symlink_to(folder / "secret")
    (folder / "trap.py").write_text(TRAP)
    (folder / "hooks.py").write_text(HOOKS)
    flags = ["--allow-root", folder / "allowed", "--allow-root=s3://bucket/open", "--allow-module=hooks"]
    limits = ["--max-body=5kB", "--max-upload=20kB", "--upload-room=50kB", "--max-queued=2", "--max-running=1"]
    with Server(folder, *flags, *limits, database=shared_database, token=TOKEN).running() as running:
        yield running
        assert not (folder / "sprung").exists()


@pytest.fixture
def anonymous(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        yield client


def register(server, source, **options):
    return server.post("/v1/datasets", json={"name": "data", "source": str(source), **options})


class TestStarting:
    @pytest.mark.parametrize(
        ("flags", "token", "message"),
        [
            (["--host", "0.0.0.0"], "", "Set OFFLINE_RL_TOKEN"),
            (["--host", "::"], " ", "Set OFFLINE_RL_TOKEN"),
            (["--host", ""], "", "Set OFFLINE_RL_TOKEN"),
            ([], "short", "at least 16"),
            (["--allow-root", "missing"], "", "not a folder"),
            (["--allow-root", "s3://"], "", "with a bucket"),
            (["--max-upload", "plenty"], "", "--max-upload is 'plenty'"),
        ],
    )
    def test_unsafe_or_wrong_flags_are_refused(self, cli, monkeypatch, flags, token, message):
        monkeypatch.setenv("OFFLINE_RL_TOKEN", token)
        outcome = cli("serve", *flags)
        assert outcome.status == 2
        assert message in outcome.err

    def test_it_listens_on_loopback_and_a_home_folder_takes_one_server(self, server):
        assert server.url.startswith("http://127.0.0.1:")
        second = subprocess.run([COMMAND, "serve", "--port=0"], capture_output=True, text=True, timeout=60)
        assert (second.returncode, "Another server" in second.stderr) == (2, True)


class TestToken:
    def test_every_route_but_the_health_check_needs_the_token(self, server, anonymous):
        paths = server.get_json("/v1/openapi.json")["paths"]
        routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/v1/openapi.json")]
        routes += [("get", path) for path in ("/", "/datasets", "/runs", "/healthz/../metrics")] + [
            ("post", "/register")
        ]
        for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Cookie": "offline_rl_session=signed-in.AAAA.BB"}):
            answered = [
                path for method, path in routes if anonymous.request(method, path, headers=headers).status_code != 401
            ]
            assert answered == ["/healthz"]

    def test_signing_in_admits_a_browser_and_redirects_only_to_this_server(self, anonymous):
        assert anonymous.post("/sign-in", data={"token": "wrong"}).status_code == 401
        assert anonymous.get("/runs", headers={"Accept": "text/html"}).headers["location"] == "/sign-in?to=/runs"
        for requested, expected in (("/runs", "/runs"), ("//elsewhere.invalid", "/"), ("/\\elsewhere.invalid", "/")):
            signed = anonymous.post("/sign-in", data={"token": TOKEN, "to": requested})
            assert signed.headers["location"] == expected
        assert "HttpOnly" in signed.headers["set-cookie"]
        assert TOKEN not in signed.headers["set-cookie"]
        assert anonymous.get("/v1/jobs").status_code == 200
        anonymous.post("/sign-out")
        assert anonymous.get("/v1/jobs").status_code == 401


class TestOtherSites:
    @pytest.mark.parametrize(
        "headers",
        [
            {"Origin": "http://elsewhere.invalid"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
            {"Sec-Fetch-Site": "same-site"},
        ],
    )
    def test_other_sites_cannot_post(self, server, headers):
        assert error_of(server.post("/v1/uploads", content=LOG, headers=headers))[0] == 403

    def test_other_sites_can_link_but_not_embed(self, server):
        for kind, status in (("document", 200), ("iframe", 403), ("script", 403)):
            headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": kind}
            assert server.get("/datasets", headers=headers).status_code == status

    def test_without_a_token_a_name_that_was_pointed_at_loopback_is_refused(self, tmp_path):
        with Server(tmp_path).running() as tokenless:
            hosts = ["localhost:1", "[::1]:1", "127.0.0.1", "elsewhere.invalid", "127.0.0.1.elsewhere.invalid:1", ""]
            assert [tokenless.get("/v1/jobs", headers={"Host": host}).status_code for host in hosts] == [200] * 3 + [
                403
            ] * 3
            assert error_of(register(tokenless, tmp_path / "log.csv"))[0] == 403


class TestSources:
    @pytest.mark.parametrize(
        "source",
        [
            *("{}/secret/log.csv", "{}/secret/absent.csv", "{}/allowed-not/log.csv", "{}/allowed/../secret/log.csv"),
            *("{}/allowed/link.csv", "{}/allowed/door/*.csv", "{}/allowed/*/../log.csv", "{}/*/log.csv"),
            *("file://{}/secret/log.csv", "secret/log.csv", "~", "~nobody-at-all/log.csv", "file://[/a"),
            *("file://{}/allowed/**/%2e%2e/secret/l*", "{}/secret/../allowed/log.csv", "file://{}/allowed/%00"),
            *("s3://bucket/closed/log.csv", "s3://bucket/opener/log.csv", "s3://bucket/open/../closed/log.csv"),
            *("s3://bucket/open/log.csv?endpoint_override=127.0.0.1:1", "http://127.0.0.1:1/log.csv"),
            *("d4rl://hopper-medium-v2", "minari://D4RL/door/human-v2"),
        ],
    )
    def test_outside_the_roots_nothing_is_read_or_fetched(self, server, source):
        status, message = error_of(register(server, source.format(server.folder)))
        assert (status, "may not read" in message) == (403, True)

    def test_a_link_within_an_allowed_folder_fails_the_job(self, server):
        job = server.wait_until_ended(register(server, server.folder / "allowed").json()["id"], "failed")
        assert "holds a link to a place that this server may not read" in job["error"]
        assert not orl.list_datasets(search="data")

    def test_what_an_allowed_file_points_to_is_not_read(self, server):
        root, secret = server.folder / "allowed", flat_file(server.folder / "secret" / "flat.h5")
        with h5py.File(flat_file(root / "outer.h5"), "a") as file:
            file["infos/stolen"] = h5py.ExternalLink(str(secret), "observations")
        minari = orl.export_dataset(dataset_of(episode([0, 1]), name="kept"), server.folder / "secret" / "kept-v0")
        (root / "minari" / "data").mkdir(parents=True)
        for file in (minari / "data").iterdir():
            (root / "minari" / "data" / file.name).symlink_to(file)
        with zipfile.ZipFile(root / "members.zip", "w") as archive:
            link = zipfile.ZipInfo("log.csv")
            link.external_attr = 0o120777 << 16
            archive.writestr(link, str(server.folder / "secret" / "log.csv"))
        program = """
import json, sys, offline_rl as orl
from offline_rl.hosting import restrict
restrict(roots=["."])
for name in sys.argv[1:]:
    try:
        print(orl.import_dataset(name, name="data"))
    except orl.InputError as error:
        print(json.dumps(str(error)))
"""
        names = ["outer.h5", "minari", "*/log.csv", "members.zip"]
        process = subprocess.run([sys.executable, "-c", program, *names], cwd=root, capture_output=True, check=True)
        external, *linked, _ = map(json.loads, process.stdout.splitlines())
        assert "is a link to another file" in external
        assert all("may not read" in message for message in linked)

    def test_an_archives_members_are_not_written_where_they_say(self, server):
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("../../../escaped.csv", LOG)
            archive.writestr(f"{server.folder}/escaped.csv", LOG)
        job = register(server, server.upload(content.getvalue(), "log.zip"), name="zipped").json()["id"]
        assert server.wait_until_ended(job)["result"]["steps"] == 160
        assert not list(server.folder.rglob("escaped.csv"))

    @pytest.mark.parametrize("name", ["../up", "a/b", "/tmp/a", "..", ""])
    def test_names_cannot_leave_the_home_folder(self, server, name):
        assert error_of(register(server, server.folder / "allowed/log.csv", name=name))[0] == 422
        assert error_of(server.post("/v1/uploads", params={"filename": name}, content=LOG))[0] == 422
        assert error_of(register(server, f"upload://{name}"))[0] == 404

    def test_a_job_cannot_name_a_path(self, server):
        path = str(dataset_of(episode([0, 1]), name="named").path)
        settings = {"dataset": path, "evaluation": {"holdout": path}, "init": path}
        settings["modules"] = {"a": {"agents": "*", "init": "../runs/a"}}
        changes = [{key: value} for key, value in settings.items()]
        changes += [{"sweep": {"grid": {key: [value]}}} for key, value in settings.items()]
        assert {error_of(server.post("/v1/runs", json=job_of("named") | change))[0] for change in changes} == {403}


class TestCode:
    @pytest.mark.parametrize(
        "change",
        [
            {"algorithm": "trap:Algorithm"},
            {"callbacks": [{"type": "trap:Hook"}]},
            {"connectors": ["trap:Piece"]},
            {"connectors": "trap:function"},
            {"connectors": {"learner": [{"type": "trap:Piece"}]}},
            {"model": {"encoder": "trap:Encoder"}},
            {"modules": {"a": {"agents": "*", "model": {"encoder": "trap:Encoder"}}}},
            {"evaluation": {"env": "trap:Env-v0"}},
            {"evaluation": {"env": "CartPole-v1", "env_args": {"env_id": "trap:Env-v0"}}},
            {"evaluation": {"env": "Hopper-v5", "env_args": {"xml_file": "../secret/model.xml"}}},
            {"sweep": {"grid": {"algorithm": ["bc", "trap:Algorithm"]}}},
            {"evaluation": {"env": "hooks:os.system", "env_args": {"command": "touch sprung"}}},
            {"connectors": "hooks:system"},
            {"callbacks": ["hooksmith:Hook"]},
        ],
        ids=json.dumps,
    )
    def test_a_job_cannot_name_code_outside_the_allow_list(self, server, change):
        dataset_of(episode([0, 1]), name="named")
        assert error_of(server.post("/v1/runs", json=job_of("named") | change))[0] == 403
        assert not (server.folder / "sprung").exists()

    def test_imports_datasets_and_evaluations_cannot_name_code_outside_the_allow_list(self, server):
        assert error_of(register(server, server.folder / "allowed/log.csv", env="trap:Env-v0"))[0] == 403
        dataset = dataset_of(episode([0, 1]), name="baited")
        manifest = json.loads((dataset.path / "manifest.json").read_text()) | {"environment": {"id": "trap:Env-v0"}}
        (dataset.path / "manifest.json").write_text(json.dumps(manifest))
        run = server.wait_until_ended(server.submit("/v1/runs", job_of("baited", callbacks=["hooks:Quiet"])))
        assert "Training without rollouts" in run["warnings"][0]
        for body in ({"env": "trap:Env-v0"}, {"callbacks": ["trap:Hook"]}):
            assert error_of(server.post(f"/v1/runs/{run['id']}/evaluate", json=body))[0] == 403
        borrowed = {"env": "hooks:system", "env_args": {"command": "touch sprung"}}
        assert (
            "allow-list"
            in server.wait_until_ended(server.submit(f"/v1/runs/{run['id']}/evaluate", borrowed), "failed")["error"]
        )
        assert not (server.folder / "sprung").exists()


class TestLimits:
    @pytest.mark.parametrize("has_content_length", [True, False])
    @pytest.mark.parametrize(("path", "size"), [("/v1/uploads", 20_001), ("/v1/runs", 5001), ("/register", 20_001)])
    def test_too_large_a_body_gets_413_and_is_not_kept(self, server, path, size, has_content_length):
        before = sorted(server.home.glob("service/uploads/*"))
        content_type = "application/json"
        content = b" " * size
        if path == "/register":
            content_type = "multipart/form-data; boundary=b"
            content = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n' + content
        response = server.post(
            path, content=content if has_content_length else iter([content]), headers={"Content-Type": content_type}
        )
        assert error_of(response)[0] == 413
        assert sorted(server.home.glob("service/uploads/*")) == before

    def test_a_request_cannot_lift_the_limit_on_unpacking(self, server):
        assert error_of(register(server, server.folder / "allowed/log.csv", max_expansion=201))[0] == 403

    def test_uploads_share_one_disk_quota(self, server):
        sources = [server.upload(b"x" * 20_000) for _ in range(2)]
        assert error_of(server.post("/v1/uploads", content=b"x" * 20_000))[0] == 429
        for source in sources:
            server.delete(f"/v1/uploads/{source.removeprefix('upload://')}")
        server.upload(b"x" * 20_000)

    def test_a_full_queue_gets_429(self, server):
        job = job_of(dataset_of(episode([0, 1]), name="named").reference, 10**8)
        jobs = [server.submit("/v1/runs", job)]
        wait_until(lambda: server.job(jobs[0])["status"] == "running")
        assert "OFFLINE_RL_TOKEN" not in wait_until(server.workers)[0].environ()
        jobs += [server.submit("/v1/runs", job) for _ in range(2)]
        full = server.post("/v1/runs", json=job)
        assert (error_of(full)[0], "Retry-After" in full.headers) == (429, True)
        for job_id in reversed(jobs):
            server.wait_until_ended(server.submit(f"/v1/jobs/{job_id}/cancel"), "cancelled")
