"""A real S3 server on loopback: SeaweedFS."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from pyarrow import fs

KEY, SECRET, BUCKET = "tester", "not-a-real-secret", "bucket"
_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def s3_server(program, folder):
    """Yields the environment variables that reach it. It has one empty bucket."""
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    options = ports | {
        "-dir": folder,
        "-ip": "127.0.0.1",
        "-ip.bind": "127.0.0.1",
        "-s3.config": folder / "s3.json",
        "-s3.port.iceberg": 0,
        "-master.telemetry": "false",
        "-master.electionTimeout": "1s",
        "-master.volumeSizeLimitMB": 256,
        "-volume.max": 32,
        "-volume.minFreeSpace": "100MiB",
    }
    command = [program, "server", "-s3", *(f"{key}={value}" for key, value in options.items())]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    with (folder / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server:
        try:
            _make_bucket(endpoint, server, folder / "log")
            yield {
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_ENDPOINT_URL_S3": endpoint,
                "AWS_REGION": "us-east-1",
            }
        finally:
            server.kill()


def _make_bucket(endpoint, server, log):
    store = fs.S3FileSystem(
        access_key=KEY, secret_key=SECRET, endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
    )
    deadline = time.monotonic() + 90
    while True:
        try:
            store.create_dir(BUCKET)
            with store.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"ready")
            return
        except OSError:
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
