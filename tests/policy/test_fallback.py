"""In states outside a running log's distribution, a policy falls back on a clone of the behaviour policy."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import offline_rl as orl
from offline_rl.models.seen_states import SeenStates
from offline_rl.storage.continuing_task_detection import is_running_log
from support import reservoir
from support.data import small_job
from support.runs import Signals, assert_identical

SHORT_SIGHTED = {"name": "iql", "discount": 0.5, "learning_rate": 0.01, "actor_learning_rate": 0.01}


def test_the_fallback_keeps_a_policy_from_draining_the_reservoir_also_in_onnx():
    dataset = reservoir.log()
    runs = [
        orl.train(small_job(dataset, SHORT_SIGHTED, 200, {"batch_size": 64}, **settings))
        for settings in ({}, {"fallback": False})
    ]
    lowest_with_fallback, lowest_without = (
        reservoir.frame(reservoir.played(orl.load_policy(run.path)), days=4).level.min() for run in runs
    )
    assert lowest_with_fallback > 30 > 10 > lowest_without
    assert [run.record.job["fallback"] for run in runs] == [True, False]

    states = np.array([[level, 1] for level in (25.0, 33, 40, 41, 55)])
    actions = orl.load_policy(runs[0].path).act_batch(states)[0]
    assert actions[0] > 4 > 2.7 > actions[2]
    session = onnxruntime.InferenceSession(str(orl.export_policy(runs[0].path, "policy.onnx").path))
    dtype = np.float64 if "double" in session.get_inputs()[0].type else np.float32
    np.testing.assert_allclose(session.run(None, {"obs": states.astype(dtype)})[0], actions, atol=1e-4)


@pytest.mark.parametrize("connectors", [[], ["frame_stacking"]])
def test_columns_that_only_grow_change_nothing_after_the_logs_end(connectors):
    log = reservoir.frame(days=6)
    hours = (log["at"] - log["at"].min()) / pd.Timedelta(hours=1)
    log = log.assign(meter=hours + 20 * log.site, day=hours // 24, hour=hours % 24)
    columns = reservoir.COLUMNS | {"obs": ["level", "meter", "day", "hour"]}
    dataset = orl.import_dataset(log, name="log", columns=columns, episode_every="1d", action_space="box:0:6")
    policy = orl.load_policy(orl.train(small_job(dataset, "marwil", 1, connectors=connectors)).path)

    def action(meter, day, hour):
        return policy.act({"level": 40, "meter": meter, "day": day, "hour": hour})[0].tolist()

    assert action(9000, 365, hour=8) == action(80, 3, hour=8) != action(80, 3, hour=12)


def test_the_fallback_survives_a_resume():
    job = small_job(reservoir.log(days=2), "marwil", 8, {"log_every": 4})
    orl.train(job, out="whole")
    with pytest.raises(KeyboardInterrupt):
        orl.train(job.model_copy(update={"callbacks": [Signals(4)]}), out="stopped")
    orl.train(job, out="stopped", resume=True)
    assert_identical("whole", "stopped")


def test_a_combination_that_never_occurred_is_outside_though_each_value_did():
    diagonal = torch.linspace(-1, 1, 5000)
    seen = SeenStates(2)
    seen.fit(torch.stack([diagonal, diagonal], dim=1), 0.01, torch.Generator().manual_seed(0))
    assert seen.outside(torch.tensor([[0.3, 0.3], [0.5, -0.5], [1.2, 1.2]])).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("change", "columns", "options", "running"),
    [
        ({}, {}, {"episode_every": "1d"}, True),
        ({}, {}, {}, True),
        ({"day": lambda rows: rows.site.astype(str) + rows["at"].dt.date.astype(str)}, {"episode": "day"}, {}, True),
        (
            {
                "shift": lambda rows: rows.site * 100 + rows["at"].dt.day,
                "at": lambda rows: rows["at"] + pd.to_timedelta(rows["at"].dt.day * 7, "D"),
            },
            {"episode": "shift"},
            {},
            False,
        ),
        ({"done": lambda rows: rows["at"].dt.hour == 23}, {"terminated": "done"}, {"episode_every": "1d"}, False),
        ({}, {}, {"episode_every": "row"}, False),
    ],
    ids=[
        "cut by time",
        "one stretch each",
        "days that follow on",
        "shifts with pauses",
        "days that end",
        "single rows",
    ],
)
def test_a_running_log_is_recognised(change, columns, options, running):
    rows = reservoir.frame(days=3).assign(**change)
    dataset = orl.import_dataset(rows, name="log", columns=reservoir.COLUMNS | columns, **options)
    assert is_running_log(dataset) == running
