"""A real server process, and a client for it."""

import io
import os
import re
import subprocess
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

import offline_rl as orl
from support.runs import COMMAND

TOKEN = "a-token-for-the-tests"
LOG = "episode,obs_0,action,reward,action_prob\n" + "".join(
    f"{row // 4},{row % 7}.5,{row % 3 % 2},{row % 2},0.5\n" for row in range(160)
)


class Sleeps(orl.Callback):
    def on_train_result(self, context):
        time.sleep(3600)


def job_of(dataset, updates=5, **overrides):
    return {
        "dataset": dataset,
        "algorithm": "bc",
        "model": {"hidden": [8]},
        "training": {"updates": updates},
    } | overrides


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


class Server(httpx.Client):
    def __init__(self, folder, *flags, database="", token=None, **variables):
        super().__init__(timeout=120, trust_env=False, headers={"Authorization": f"Bearer {token}"} if token else {})
        self.folder = folder
        self.home = folder / "home"
        self.flags = [str(flag) for flag in flags]
        self.registry = {"OFFLINE_RL_HOME": str(self.home), "OFFLINE_RL_DATABASE_URL": database}
        inherited = {
            key: value for key, value in os.environ.items() if key not in ("RAY_ADDRESS", "OFFLINE_RL_STORAGE")
        }
        search_path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
        test_variables = {"OFFLINE_RL_TOKEN": token or "", "OMP_NUM_THREADS": "1", "PYTHONPATH": search_path}
        self.variables = inherited | self.registry | test_variables | variables
        self.orphans = []

    def start(self, command=None):
        log = self.folder / "server.log"
        with log.open("wb") as file:
            command = command or [COMMAND, "serve", "--port=0", *self.flags]
            self.process = subprocess.Popen(command, env=self.variables, cwd=self.folder, stdout=file, stderr=file)
        wait_until(lambda: "Serving" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()
        self.base_url = self.url = re.search(r"Serving .* at (\S+)", log.read_text())[1]

    def restart(self):
        """Kills the server, and starts another at the same address."""
        self.kill()
        self.start([COMMAND, "serve", f"--port={self.base_url.port}", *self.flags])

    def workers(self):
        workers = []
        for child in psutil.Process(self.process.pid).children():
            # A child may have ended since it was listed.
            with suppress(psutil.NoSuchProcess):
                if "jobs.worker" in " ".join(child.cmdline()):
                    workers.append(child)
        return workers

    def kill(self):
        """Kills the server, and leaves its workers running."""
        if self.process.poll() is None:
            self.orphans += psutil.Process(self.process.pid).children()
        self.process.kill()
        self.process.wait()

    @contextmanager
    def running(self, command=None):
        self.start(command)
        try:
            yield self
        finally:
            self.kill()
            for orphan in self.orphans:
                with suppress(psutil.NoSuchProcess):
                    orphan.kill()
            self.close()

    def get_json(self, path, **parameters):
        response = self.get(path, params=parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def submit(self, path, body=None, **options):
        response = self.post(path, json=body, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.get_json(f"/v1/jobs/{job_id}")

    def wait_until_ended(self, job_id, status="succeeded"):
        wait_until(lambda: self.job(job_id)["status"] not in ("queued", "running"))
        job = self.job(job_id)
        assert job["status"] == status, self.get(f"/v1/jobs/{job_id}/logs").text
        return job

    def wait_for_updates(self, job_id, updates=1):
        wait_until(lambda: (self.job(job_id)["progress"] or {"done": 0})["done"] >= updates)

    def upload(self, content=LOG, filename="log.csv"):
        response = self.post("/v1/uploads", params={"filename": filename}, content=content)
        assert response.status_code == 201, response.text
        return response.json()["source"]

    def all_items(self, path, limit, **parameters):
        page = self.get_json(path, limit=limit, **parameters)
        items = page["items"]
        while page["next"] is not None:
            page = self.get_json(path, limit=limit, **parameters | {"cursor": page["next"]})
            items += page["items"]
        return items

    def download_and_unzip(self, path, **parameters):
        with zipfile.ZipFile(io.BytesIO(self.get(path, params=parameters).raise_for_status().content)) as archive:
            archive.extractall()
            return Path(archive.namelist()[0].partition("/")[0]).resolve()


def error_of(response):
    """The status and message of an error response, whose body must have the standard shape."""
    ((key, error),) = response.json().items()
    assert (key, error.keys() - {"cures"}) == ("error", {"code", "message"})
    return response.status_code, error["message"]
