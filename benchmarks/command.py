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


def run(home, *command, strict=False):
    """With `strict`, a warning is a failure."""
    environment = os.environ | {"OFFLINE_RL_HOME": str(home)}
    done = subprocess.run([str(part) for part in command], env=environment, capture_output=True, text=True)
    if done.returncode or (strict and re.search("^Warning: ", done.stderr, re.MULTILINE)):
        sys.exit(done.stderr)
    return done.stdout


def offline_rl(home, *arguments, strict=False):
    return json.loads(run(home, COMMAND, *arguments, "--json", strict=strict))


def peer(name, *arguments):
    """Runs a script of peers/ in that peer's own environment, or in this one if it is installed here."""
    root = Path(__file__).resolve().parents[1]
    python = sys.executable if find_spec(name) else root / f".venv-{name}/bin/python"
    if not Path(python).exists():
        sys.exit(f"Install the peer first: make .venv-{name}")
    search_path = os.pathsep.join(map(str, [root, root / "benchmarks", os.environ.get("PYTHONPATH", root)]))
    printed = run("", "env", f"PYTHONPATH={search_path}", python, root / f"benchmarks/peers/{name}_side.py", *arguments)
    return json.loads(printed.splitlines()[-1])


def memory_readings(process, every):
    """While it runs, the GB that it and its children hold, with shared pages (Ray's object store) counted once."""
    while process.poll() is None:
        with suppress(psutil.Error):
            yield sum(own.memory_full_info().pss for own in [process, *process.children(recursive=True)]) / 1e9
        time.sleep(every)
