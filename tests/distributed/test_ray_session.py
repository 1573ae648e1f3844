import os
import subprocess
import sys

import psutil
import pytest

import offline_rl as orl
from offline_rl.distributed.ray_session import ensure_ray
from support.s3 import free_ports

SCRIPT = """
import psutil, ray
import offline_rl as orl
from offline_rl.distributed.ray_session import ensure_ray, ray_session, release_ray

# Neither of these uses Ray, so they must not keep it up.
batches = orl.OfflineData(orl.record("CartPole-v1", name="data", episodes=1, progress=False)).batches(1)
next(batches)
writer = orl.DatasetWriter("other", spaces=orl.open_dataset("data").spaces)

with ray_session():
    assert not ray.is_initialized()
    with ray_session():
        ensure_ray()
        release_ray()
    assert ray.get(ray.put(7)) == 7
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert not any("dashboard.py" in " ".join(child.cmdline()) for child in processes[1:])
    connections = [connection for process in processes for connection in process.net_connections()]
    listening = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
assert not ray.is_initialized()
writer.discard()
print(*sorted({address.removeprefix("::ffff:") for address in listening} - {"::1"}))
print(*(child.pid for child in processes[1:]))
"""


def test_an_embedded_ray_starts_quietly_listens_on_loopback_alone_and_stops(tmp_path):
    # In a new home folder Ray has no token yet, and would announce the one that it makes.
    environment = os.environ | {"HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    addresses, children = result.stdout.splitlines()
    assert addresses == "127.0.0.1"
    assert children
    remaining = [process for process in psutil.process_iter() if str(process.pid) in children.split()]
    assert psutil.wait_procs(remaining, 20)[1] == []


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{}", "No Ray cluster answers"),
        ("ray://127.0.0.1:{}", "Run on a node"),
        ("head", "neither HOST:PORT"),
    ],
)
def test_an_address_without_a_cluster_is_refused_at_once(address, message, no_shared_ray, monkeypatch):
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    monkeypatch.setenv("RAY_ADDRESS", address.format(free_ports(1)[0]))
    with pytest.raises(orl.InputError, match=message):
        ensure_ray()
