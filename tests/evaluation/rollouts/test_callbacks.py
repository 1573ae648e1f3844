import json

import pytest

import offline_rl as orl
from support.data import small_job
from support.environments import COME_AND_GO, COUNTDOWN, TURNS
from support.user_code import Events, Sweep


class HookLog(orl.Callback):
    """Records each sub-environment's hook calls and resets, in order."""

    def __init__(self):
        self.entries = {}

    def on_environment_created(self, context):
        entries = self.entries[context.env_index] = ["environment"]
        reset = context.env.reset

        def logged_reset(**arguments):
            entries.append("reset")
            return reset(**arguments)

        context.env.reset = logged_reset

    def on_episode_created(self, context):
        self.entries[context.env_index].append("created")

    def on_episode_start(self, context):
        self.entries[context.env_index].append("start")

    def on_episode_step(self, context):
        self.entries[context.env_index].append("step")

    def on_episode_end(self, context):
        self.entries[context.env_index].append("end")


@pytest.mark.parametrize(("env", "steps"), [(COUNTDOWN, 3), (COME_AND_GO, 4), (TURNS, 4)])
def test_each_sub_environment_goes_created_reset_start_steps_end(env, steps):
    hook_log = HookLog()
    orl.record(env, name="data", episodes=7, envs=3, callbacks=[hook_log])
    episode = ["created", "reset", "start", *["step"] * steps, "end"]
    assert hook_log.entries == {
        env_index: ["environment", *episode * count] for env_index, count in enumerate([3, 2, 2])
    }


class SetsOptions(orl.Callback):
    def on_episode_created(self, context):
        context.episode.reset_options = {"level": context.episode.index}


@pytest.mark.parametrize("envs", [1, 3])
def test_on_episode_created_reconfigures_tags_and_sets_options_alike_in_any_number_of_environments(envs):
    events = Events()
    callbacks = [Sweep([5, 1, 2]), SetsOptions(), events]
    dataset = orl.record(COUNTDOWN, name="data", episodes=5, seed=10, envs=envs, callbacks=callbacks)
    assert [(len(episode), episode.tags) for episode in dataset.episodes()] == [
        (length, {"length": length}) for length in (5, 1, 2, 5, 1)
    ]
    resets = sorted(reset for context in events.contexts("environment_created") for reset in context.env.resets)
    assert resets == [(10 + index, {"level": index}) for index in range(5)]


def job(*callbacks):
    dataset = orl.record(COUNTDOWN, name="data", episodes=2)
    evaluation = {"env": COUNTDOWN, "episodes": 4, "every": 2}
    return small_job(dataset, "bc", 4, {"checkpoint_every": 4}, evaluation=evaluation, callbacks=list(callbacks))


def test_hooks_know_the_update_count_and_the_last_evaluation():
    events = Events()
    run = orl.train(job(events))
    calls = [
        (name, context.updates, context.last_evaluation.updates if context.last_evaluation else None)
        for name, context in events.calls
        if not name.startswith(("episode", "environment"))
    ]
    assert calls == [
        ("evaluate_start", 2, None),
        ("evaluate_end", 2, 2),
        ("train_result", 2, 2),
        ("checkpoint_saved", 4, 2),
        ("evaluate_start", 4, 2),
        ("evaluate_end", 4, 4),
        ("train_result", 4, 4),
    ]
    created = events.contexts("episode_created")
    assert [(context.updates, context.episode.index) for context in created] == [
        (updates, index) for updates in (2, 4) for index in range(4)
    ]
    assert orl.load_policy(events.contexts("checkpoint_saved")[0].checkpoint).updates == 4
    assert events.contexts("train_result")[-1].metrics == run.metrics()[-1]


def test_tags_and_logged_metrics_reach_the_report():
    run = orl.train(job({"type": "support.user_code:Sweep", "lengths": [2, 6]}))
    (content,) = json.loads((run.path / "report.json").read_text())["runs"]
    scores = content["evaluation"]["tags"]["length"]
    by_length = [(score["value"], score["mean_return"], score["episodes"]) for score in scores]
    assert by_length == [(2, 2, 2), (6, 6, 2)]
    assert content["curves"]["callback/steps"] == {"updates": [2, 4], "values": [4, 4]}


class Fails(orl.Callback):
    def on_episode_step(self, context):
        raise KeyError("no such level")


def test_an_exception_stops_the_run_and_is_shown(tmp_path):
    with pytest.raises(KeyError, match="no such level"):
        orl.train(job(Fails), out="run")
    record = orl.Run("run").record
    assert (record.status, record.updates) == ("failed", 2)
    assert "Raised in the callback Fails.on_episode_step" in (tmp_path / "run" / "report.html").read_text()


class Misspelt(orl.Callback):
    def on_episode_create(self, context):
        pass


def test_a_misspelt_hook_is_refused():
    with pytest.raises(orl.InputError, match="Did you mean 'on_episode_created'"):
        job(Misspelt)
