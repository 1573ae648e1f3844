"""Runs programs as a user would, each with a home folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run(home, *command):
    environment = os.environ | {"OFFLINE_RL_HOME": str(home)}
    done = subprocess.run([str(part) for part in command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def offline_rl(home, *arguments):
    return json.loads(run(home, Path(sys.executable).with_name("offline-rl"), *arguments, "--json"))
