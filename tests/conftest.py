import gc
import json
import os
import shutil
import sys
import uuid
from dataclasses import dataclass
from types import SimpleNamespace

import pyarrow as pa
import pytest
import torch
from hypothesis import HealthCheck, settings

from offline_rl.cli.main import main
from offline_rl.distributed.ray_session import ensure_ray, ray_session, release_ray
from offline_rl.fs.paths import locate
from support.databases import KINDS, new_database
from support.s3 import BUCKET, s3_server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Or the AWS library would look for credentials at the cloud's metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_collection_finish():
    # The libraries are loaded by now, and need not be searched for cycles again and again.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLINE_RL_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv("OFFLINE_RL_STORAGE", raising=False)
    monkeypatch.delenv("OFFLINE_RL_DATABASE_URL", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(params=KINDS)
def database(request, home, monkeypatch):
    """Puts the registry on each kind of database in turn."""
    monkeypatch.setenv("OFFLINE_RL_DATABASE_URL", url := new_database(request.param))
    return url


@pytest.fixture
def without_replay(monkeypatch):
    """For tests of the other estimators. Fitting the replay's model would take most of their time."""
    monkeypatch.setattr("offline_rl.evaluation.off_policy.evaluator.obstacle_to_replay", lambda *_: "It is left out.")


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture(scope="session", autouse=True)
def _one_ray_per_worker():
    """The Ray that the first test to need one starts stays up for the others."""
    with ray_session():
        yield


@pytest.fixture(scope="module")
def embedded_ray():
    """For tests that use Ray directly, and not through a verb."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        ensure_ray()


@pytest.fixture
def no_shared_ray():
    """For tests that connect to a cluster, or whose Ray must inherit their environment."""
    release_ray()
    yield
    release_ray()


@pytest.fixture(scope="session")
def s3_variables(tmp_path_factory):
    if (program := shutil.which("weed")) is None:
        pytest.skip("SeaweedFS is not installed: put its `weed` on the PATH")
    with s3_server(program, tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def s3(s3_variables, monkeypatch):
    """An empty folder in a bucket."""
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    return locate(f"s3://{BUCKET}/{uuid.uuid4().hex}")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["offline-rl", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def watched():
    """A column of an extension type, and a list that grows whenever Arrow runs the type's code."""
    ran = []

    class Watched(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.int64(), "tests.watched")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            ran.append(True)
            return cls()

    pa.register_extension_type(Watched())
    yield SimpleNamespace(ran=ran, column=pa.ExtensionArray.from_storage(Watched(), pa.array([1])))
    pa.unregister_extension_type("tests.watched")
