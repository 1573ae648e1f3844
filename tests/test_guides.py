"""Follows each guide as its reader would, and checks that the policy does its job.

The blocks run in this interpreter's environment. To try another, such as one with a built wheel, set
OFFLINE_RL_GUIDES_PYTHON to its `python`. With `pytest -s`, each block's output is shown.
"""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[1] / "docs"
# Not resolved, since a virtual environment's python is a link to another.
PYTHON = Path(os.environ.get("OFFLINE_RL_GUIDES_PYTHON", sys.executable)).absolute()
TIMEOUT_SECONDS = 600


def blocks_of(page):
    """Each block's language and code, and the file name if the paragraph above says "Save this as `NAME`"."""
    for prose, language, code in re.findall(r"(?ms)(.*?)^```(\w+)\n(.*?)^```\n", (DOCS / page).read_text()):
        saved = re.search(r"[Ss]ave\s+this\s+as\s+`(\S+)`", prose.strip().split("\n\n")[-1])
        yield language, code, saved and saved[1]


def readers_environment():
    environment = os.environ | {"PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    for name in ("PYTHONPATH", "OFFLINE_RL_TOKEN"):
        environment.pop(name, None)
    return environment | {"no_proxy": "127.0.0.1"}


@contextmanager
def started(command, environment, **streams):
    """A process that is killed at the end, with all of its children."""
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(command, environment):
    with started(command, environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    print(errors, output, sep="")
    assert process.returncode == 0, errors
    return output


@contextmanager
def serving(code, environment):
    """Yields the address that the server prints, and then stops it as Ctrl-C would."""
    log, deadline = Path("server.log"), time.monotonic() + TIMEOUT_SECONDS
    with log.open("w") as stream, started(["bash", "-c", f"exec {code}"], environment, stderr=stream) as server:
        while not (address := re.search(r"(http://127\.0\.0\.1:\d+)\n", log.read_text())):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield address[1]
        server.send_signal(signal.SIGINT)
        assert server.wait(TIMEOUT_SECONDS) == 0, log.read_text()


def follow(page):
    """Runs the page's blocks in the current folder, and returns all that they printed to standard output."""
    environment, outputs = readers_environment(), []
    with ExitStack() as servers:
        for language, code, file_name in blocks_of(page):
            if file_name:
                Path(file_name).write_text(code)
            elif code.startswith("offline-rl serve"):
                environment["SERVER"] = servers.enter_context(serving(code, environment))
            elif language == "sh":
                outputs.append(output_of(["bash", "-euo", "pipefail", "-c", code], environment))
            elif language == "python":
                Path("example.py").write_text(code)
                outputs.append(output_of([PYTHON, "example.py"], environment))
            else:
                assert language == "text", f"The page does not say what to do with this block:\n{code}"
    return "\n".join(outputs)


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"{program} is not installed")


def cost_and_cold_share(policy):
    """The true means per hour, over the last ten of twelve days in the guide's own plant."""
    plant, rng, hours = runpy.run_path("plant.py"), np.random.default_rng(1), []
    degrees = np.full(50, 55.0)
    for hour in range(12 * 24):
        price = plant["power_price"](hour % 24, rng)
        heater, _ = policy.act_batch(pd.DataFrame({"degrees": degrees, "price": price}))
        degrees, cost, too_cold = plant["one_hour"](degrees, price, np.asarray(heater), rng)
        hours.append((cost.mean(), too_cold.mean()))
    return np.mean(hours[2 * 24 :], axis=0)


@needs("jq")
def test_the_plant_guide_promotes_two_policies_that_save_within_the_limit_and_rolls_one_back():
    follow("guide-plant.md")
    first, second = (orl.find_policy(f"heating@{version}").summary() for version in (1, 2))
    assert (first["dataset"], second["dataset"]) == ("tanks@1", "tanks@2")
    assert first["verdict"]["decision"] == second["verdict"]["decision"] == "better"
    assert first["verdict"]["measure"] == "reward_per_step"
    assert second["rolled_back"]
    assert orl.find_policy("heating").version == 1

    log = pd.read_csv("logs/january.csv")
    first_cost, first_cold = cost_and_cold_share(orl.load_policy("heating@1"))
    second_cost, second_cold = cost_and_cold_share(orl.load_policy("heating@2"))
    assert first["verdict"]["gain"]["low"] < log.cost.mean() - first_cost < first["verdict"]["gain"]["high"]
    assert second_cost < 0.9 * first_cost
    assert max(first_cold, second_cold) < log.too_cold.mean()


@needs("jq")
@pytest.mark.parametrize(("compare_status", "script_status"), [(3, 0), (2, 2)], ids=["not better", "an error"])
def test_the_nightly_script_promotes_nothing_unless_the_comparison_succeeds(compare_status, script_status):
    (script,) = (code for _, code, file_name in blocks_of("guide-plant.md") if file_name == "nightly.sh")
    runs = json.dumps([{"id": f"age-{age}"} for age in range(9)])
    stand_in = f"""
        offline-rl() {{
          echo "$*" >> calls
          case "$1 $2" in compare*) return {compare_status} ;; "runs list") echo '{runs}' ;; esac
        }}
    """
    Path("nightly.sh").write_text(stand_in + script)
    assert subprocess.run(["bash", "nightly.sh"], timeout=TIMEOUT_SECONDS).returncode == script_status
    calls = Path("calls").read_text()
    assert "promote" not in calls
    assert re.findall(r"runs delete (.*)", calls) == ([] if script_status else ["age-7", "age-8"])


@needs("curl")
def test_the_marketing_guide_serves_a_policy_that_earns_more_and_logs_true_propensities():
    output = follow("guide-marketing.md")
    assert orl.find_policy("offers").summary()["verdict"]["decision"] == "better"
    (answer,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert (answer["name"], answer["version"]) == ("offers", 1)
    assert "Better than shop:always_coupon" in output

    before, served = pd.read_csv("week-1.csv"), pd.read_csv("week-2.csv")
    assert served.margin.mean() > 1.2 * before.margin.mean()
    greedy, _ = orl.load_policy("offers").act_batch(served[["days_away", "basket", "channel"]])
    is_greedy = served.offer == np.asarray(greedy)
    assert served.propensity.to_numpy() == pytest.approx(np.where(is_greedy, 0.9, 0.05))
    assert is_greedy.mean() == pytest.approx(0.9, abs=0.03)
    assert orl.open_dataset("emails").summary()["episodes"] == len(before) + len(served)


def test_the_robot_guide_exports_a_policy_that_passes_the_obstacle_on_both_sides():
    output = follow("guide-robot.md")
    counts = re.search(r"Arrived in (\d+) of 100 attempts: (\d+) on the left, (\d+) on the right", output)
    arrivals, left, right = map(int, counts.groups())
    assert arrivals >= 90
    assert min(left, right) >= 20
