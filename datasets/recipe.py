"""What the recipes share."""

import sys
from pathlib import Path

import offline_rl as orl

# The environments lie beside the jobs that evaluate in them.
sys.path.append(str(Path(__file__).resolve().parents[1] / "pipelines"))


def record(env, **settings):
    summary = orl.record(env, **settings).summary()
    print("{name}@{version}: {episodes:,} episodes, {steps:,} steps, mean return {mean_return:.2f}".format(**summary))
