import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest

import offline_rl as orl
from support.data import small_job
from support.environments import COUNTDOWN, Countdown
from support.user_code import Sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("embedded_ray")]


class TagsProcess(orl.Callback):
    def on_episode_end(self, context):
        context.episode.tags["process"] = os.getpid()
        context.log("updates seen", context.updates)


def test_each_evaluation_has_its_own_weights_and_the_same_returns_on_any_number_of_runners():
    dataset = orl.record("Pendulum-v1", name="data", episodes=2)

    class Doubling(orl.InputPiece):
        """No other process could import this."""

        def forward(self, window):
            window["obs"] = 2 * window["obs"]

    def evaluations(runners):
        evaluation = {"episodes": 5, "envs": 2, "every": 4, "runners": runners, "max_steps": 30}
        job = small_job(dataset, "bc", 12, evaluation=evaluation, callbacks=[TagsProcess()], connectors=[Doubling()])
        return orl.train(job).evaluations()

    local, remote = evaluations(0), evaluations(2)
    assert [(result.updates, result.episodes, result.metrics) for result in remote] == [
        (updates, 5, {"updates seen": updates}) for updates in (4, 8, 12)
    ]
    local_returns = [result.returns for result in local]
    assert [result.returns for result in remote] == local_returns == [result.returns for result in evaluations(1)]
    assert len({result.mean_return for result in remote}) == 3
    assert all(len({score.value for score in result.tags["process"]} - {os.getpid()}) == 2 for result in remote)


class WaitsForTraining(orl.Callback):
    """The first evaluation can end only after training has reached its end."""

    def on_episode_end(self, context):
        deadline = time.monotonic() + 60
        while not Path("trained").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def on_checkpoint_saved(self, context):
        Path("trained").touch()


def test_training_goes_on_during_an_evaluation_also_in_an_environment_that_a_script_registered(monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", "__main__:mine"))
    monkeypatch.setattr(sys.modules["__main__"], "mine", lambda: Countdown(4), raising=False)
    dataset = orl.record(COUNTDOWN, name="data", episodes=2)
    evaluation = {"env": "Mine", "episodes": 2, "every": 10, "runners": 1}
    run = orl.train(small_job(dataset, "bc", 20, {"log_every": 5}, evaluation=evaluation, callbacks=[WaitsForTraining]))
    rows = [(row["update"], row.get("evaluation/mean_return")) for row in run.metrics()]
    assert rows == [(5, None), (10, None), (15, None), (10, 4), (20, 4)]


class Dies(orl.Callback):
    def on_episode_step(self, context):
        if context.episode.index == 1 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Fails(orl.Callback):
    def on_episode_start(self, context):
        raise KeyError("lost")


@pytest.fixture
def run():
    return orl.train(small_job(orl.record(COUNTDOWN, name="data", episodes=2), evaluation={"env": COUNTDOWN}))


def test_a_runner_that_dies_is_replaced(run, monkeypatch):
    Path("bulky.py").write_text("#" * 500_000)
    monkeypatch.setitem(sys.modules, "bulky", SimpleNamespace(__file__=str(Path("bulky.py").resolve())))
    evaluation = orl.evaluate(run, env=COUNTDOWN, episodes=4, runners=1, callbacks=[Sweep([2, 5]), Dies()])
    assert Path("died").exists()
    assert (evaluation.returns, evaluation.metrics) == ([2, 5, 2, 5], {"steps": 3.5})


def test_an_exception_on_a_runner_is_raised_with_its_origin(run):
    with pytest.raises(KeyError, match=r"(?s)Fails.on_episode_start.*Raised in a runner"):
        orl.evaluate(run, env=COUNTDOWN, runners=1, callbacks=[Fails()])


def test_a_callback_that_cannot_be_pickled_is_refused_only_if_runners_need_it(run):
    logger = orl.Callback()
    logger.lock = threading.Lock()
    assert orl.evaluate(run, env=COUNTDOWN, runners=1, callbacks=[logger]).mean_return == 3
    callback = TagsProcess()
    callback.lock = threading.Lock()
    with pytest.raises(orl.InputError, match="A callback cannot be sent to another process"):
        orl.evaluate(run, env=COUNTDOWN, runners=1, callbacks=[callback])
