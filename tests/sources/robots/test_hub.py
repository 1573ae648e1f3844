"""`hf://` sources, from a small imitation of the Hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants

import offline_rl as orl

COMMIT = "a" * 40


@pytest.fixture
def downloads(lerobot, tmp_path, monkeypatch):
    """Serves the datasets `lab/v2.1` and `lab/v3.0`, and lists the files that were downloaded."""
    fetched = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            _, _, rest = unquote(urlparse(self.path).path).partition("/datasets/lab/")
            name, verb, revision, file = [*rest.split("/", 3), "", "", ""][:4]
            root = lerobot / name
            files = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
            if not name or not files:
                return self.answer(404, {"X-Error-Code": "RepoNotFound"})
            if revision not in ("", "main", "stable", COMMIT):
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            if verb == "tree":
                tree = [
                    {"type": "file", "path": key, "size": path.stat().st_size, "oid": etag(path)}
                    for key, path in files.items()
                ]
                return self.answer(200, {}, json.dumps(tree).encode())
            if verb != "resolve":
                info = {"id": f"lab/{name}", "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
                return self.answer(200, {}, json.dumps(info).encode())
            if file not in files:
                return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            if self.command == "GET":
                fetched.append(file)
            return self.answer(
                200, {"ETag": f'"{etag(files[file])}"', "X-Repo-Commit": COMMIT}, files[file].read_bytes()
            )

        do_HEAD = do_GET

        def answer(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield fetched
        server.shutdown()


def etag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


def test_only_the_videos_that_are_read_are_downloaded(lerobot, downloads):
    def videos():
        return sorted(Path(file).stem for file in downloads if file.endswith(".mp4"))

    orl.import_dataset("hf://lab/v2.1", name="arm", video=False)
    assert videos() == []
    dataset = orl.import_dataset("hf://datasets/lab/v2.1@stable", name="arm", split="[1:]")
    assert videos() == ["episode_000001", "episode_000002"]
    assert dataset.fingerprint == orl.import_dataset(lerobot / "v2.1", name="local", split="[1:]").fingerprint


def test_an_address_can_name_one_file_of_any_format(lerobot, downloads):
    (lerobot / "v3.0/log.csv").write_text("episode,obs,action\n0,1,0\n0,2,1\n")
    assert orl.import_dataset("hf://datasets/lab/v3.0/log.csv", name="log").summary()["steps"] == 2
    assert downloads == ["log.csv"]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/lab/v3.0", r"lacks a video: hf://datasets/lab/v3\.0/videos/.* is missing"),
        ("hf://datasets/lab/other", "no dataset at"),
        ("hf://datasets/lab/v3.0@old", "no such revision"),
        ("hf://datasets/lab/v3.0/nothing", "does not exist"),
        ("hf://datasets/lab/v3.0/../..", "no address of a dataset"),
    ],
)
def test_what_is_not_there_is_named(lerobot, downloads, address, message):
    next((lerobot / "v3.0").rglob("*.mp4")).unlink()
    with pytest.raises(orl.InputError, match=message):
        orl.import_dataset(address, name="arm")


def test_a_server_reads_only_the_owners_that_it_allows(downloads, monkeypatch):
    monkeypatch.setenv("OFFLINE_RL_RESTRICTIONS", json.dumps({"roots": ["hf://datasets/lab"], "modules": []}))
    assert orl.import_dataset("hf://datasets/lab/v3.0", name="arm").summary()["steps"] == 16
    with pytest.raises(orl.NotAllowed):
        orl.import_dataset("hf://datasets/laboratory/v3.0", name="arm")
