"""Runs programs as a user would, each with a home folder of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

COMMAND = shutil.which("offline-rl", path=Path(sys.executable).parent) or "offline-rl"
# Reported figures use these, so choose defaults with other seeds.
SEEDS = [10, 11, 12]


def run(home, *command, strict=False):
    """With `strict`, a warning is a failure."""
    environment = os.environ | {"OFFLINE_RL_HOME": str(home)}
    process = subprocess.run([str(argument) for argument in command], env=environment, capture_output=True, text=True)
    if process.returncode or (strict and re.search("^Warning: ", process.stderr, re.MULTILINE)):
        sys.exit(process.stderr)
    return process.stdout


def offline_rl(home, *arguments, strict=False):
    return json.loads(run(home, COMMAND, *arguments, "--json", strict=strict))


def run_peer(name, *arguments):
    """Runs a script of peers/ in that peer's own environment, or in this one if it is installed here."""
    root = Path(__file__).resolve().parents[1]
    python = sys.executable if find_spec(name) else root / f".venv-{name}/bin/python"
    if not Path(python).exists():
        sys.exit(f"Install the peer first: make .venv-{name}")
    search_path = os.pathsep.join(map(str, [root, root / "benchmarks", os.environ.get("PYTHONPATH", root)]))
    stdout = run("", "env", f"PYTHONPATH={search_path}", python, root / f"benchmarks/peers/{name}_side.py", *arguments)
    return json.loads(stdout.splitlines()[-1])


def memory_readings(process, interval):
    """Yields the GB that a running process and its children hold. Shared pages (Ray's object store) count once."""
    while process.poll() is None:
        with suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            yield sum(member.memory_full_info().pss for member in process_tree) / 1e9
        time.sleep(interval)
