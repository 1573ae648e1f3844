"""Runs programs as a user would, each with a home folder of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def run(home, *command):
    environment = os.environ | {"OFFLINE_RL_HOME": str(home)}
    done = subprocess.run([str(part) for part in command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def offline_rl(home, *arguments):
    return json.loads(run(home, Path(sys.executable).with_name("offline-rl"), *arguments, "--json"))


def peer(name, *arguments):
    """Runs a script of peers/ in that peer's own environment."""
    root = Path(__file__).resolve().parents[1]
    if not (python := root / f".venv-{name}/bin/python").exists():
        sys.exit(f"Install the peer first: make .venv-{name}")
    search_path = f"PYTHONPATH={root}{os.pathsep}{root / 'benchmarks'}"
    printed = run("", "env", search_path, python, root / f"benchmarks/peers/{name}_side.py", *arguments)
    return json.loads(printed.splitlines()[-1])


def memory_readings(process, every):
    """While it runs, the GB that it and its children hold, with shared pages (Ray's object store) counted once."""
    while process.poll() is None:
        with suppress(psutil.Error):
            yield sum(own.memory_full_info().pss for own in [process, *process.children(recursive=True)]) / 1e9
        time.sleep(every)
