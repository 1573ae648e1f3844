"""Two learners on Ray Train."""

import copy
import os
import random
import re
import signal
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.algorithms.catalogue import ALGORITHMS
from offline_rl.connectors.batch import unstack_batch
from offline_rl.learning.hardware import Hardware
from offline_rl.learning.remote_group import RemoteLearnerGroup
from offline_rl.learning.worker import LearnerWorker
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.read_plan import RankInfo, ReadPosition
from offline_rl.runs.writer import RunWriter
from offline_rl.training.setup import TrainingSetup
from support.data import column, dataset_of, episode, small_job
from support.environments import COME_AND_GO, TURNS
from support.learning import CONTINUOUS_ONLY
from support.runs import (
    STREAMING,
    Signals,
    assert_all_end,
    assert_identical,
    data,
    job_for_two,
    learner_states,
    start_training,
    wait_for_rows,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("jobs_use_the_pair")]

CPU = torch.device("cpu")
LAGRANGE = {"name": "cql", "lagrange_threshold": 1}


def worker_of(state):
    return state.learner_group.workers[0]


def next_batches(state):
    return {name: feed.take_one() for name, feed in worker_of(state).feeds.items()}


def update_on(worker, batches):
    results = {}
    for name, learner in worker.learners.items():
        learner.update(batches[name])
        gradients = {
            key: parameter.grad for key, parameter in learner.objective.named_parameters() if parameter.requires_grad
        }
        results[name] = {"gradients": gradients, "metrics": learner.drain_metrics()[0]}
    return results


def one_update(state):
    batches = next_batches(state)
    return batches, update_on(worker_of(state), batches)


def states_after_more_updates(state):
    for _ in range(4):
        one_update(state)
    return learner_states(state)


def concatenate(first, second):
    if isinstance(first, dict):
        return {key: concatenate(value, second[key]) for key, value in first.items()}
    if isinstance(first, orl.History):
        return orl.History(**concatenate(vars(first), vars(second)))
    return torch.cat([first, second])


def start_job(pair, job):
    """Starts the job on the pair, and returns a single local learner with the same data and weights."""
    setup = TrainingSetup(job, orl.open_dataset(job.dataset), ["support"], Hardware(job.resources, True, CPU))
    spec = setup.learner_spec(setup.fit(checkpoint=None, state=None))
    RemoteLearnerGroup(pair, spec, None)
    spec = copy.deepcopy(spec)
    loaders = {name: DataLoader(module.data, CPU) for name, module in spec.trainable_modules.items()}
    return LearnerWorker(spec, loaders, RankInfo(), CPU, None)


@pytest.mark.parametrize(
    ("algorithm", "agents", "memory"),
    [
        (name, agents, memory)
        for name in ALGORITHMS
        for agents, memory in [
            ("continuous", None),
            ("continuous", "attention"),
            ("discrete", None),
            ("several", "lstm"),
        ]
        if agents == "continuous" or name not in CONTINUOUS_ONLY
    ],
)
def test_two_learners_take_the_step_of_one_and_stay_identical(pair, algorithm, agents, memory):
    if agents == "several":
        dataset = orl.record(COME_AND_GO, name="data", episodes=9)
    else:
        dataset = data(Discrete(3) if agents == "discrete" else Box(0, 5, (2,)), lengths=(30, 7, 3, 11, 1))
    model = {"hidden": [16], "memory": {"type": memory, "sequence_length": 5} if memory else None}
    algorithm = LAGRANGE if (algorithm, agents) == ("cql", "continuous") else algorithm
    # 25 rows, or 5 sequences, cannot be shared evenly.
    job = job_for_two(dataset, algorithm, training={"batch_size": 25}, model=model, resources={"engine": "local"})
    with start_job(pair, job) as single_learner:
        (first, left), (second, right) = pair.call(one_update)
        expected = update_on(single_learner, concatenate(first, second))
    torch.testing.assert_close(left, right, rtol=0, atol=0)
    torch.testing.assert_close(left, expected, rtol=1e-5, atol=1e-5)
    for module in left.values():
        assert any(gradient.abs().max() > 1e-3 for gradient in module["gradients"].values())
    torch.testing.assert_close(*pair.call(states_after_more_updates), rtol=0, atol=0)


@pytest.mark.parametrize("resources", [{}, STREAMING], ids=["resident", "streaming"])
def test_each_learner_reads_its_own_share_through_ray(pair, resources):
    dataset = data(lengths=(20,) * 16)
    job = job_for_two(dataset, training={"batch_size": 2}, connectors={"env_to_module": []}, resources=resources)
    start_job(pair, job).close()

    def read_epoch(state):
        worker = worker_of(state)
        loader = DataLoader(worker._spec.trainable_modules["default"].data, worker.device, worker.rank_info, 2)
        chunks = loader.chunks(2, seed=0, start=ReadPosition(), epochs=1)
        seen = {float(batch["obs"]) for chunk in chunks for batch in unstack_batch(chunk.batches)}
        return os.getpid(), loader.spec.engine, loader.resident, seen

    (first_pid, engine, resident, left), (second_pid, *_, right) = pair.call(read_epoch)
    assert len({first_pid, second_pid, os.getpid()}) == 3
    assert (engine, resident) == ("ray", not resources)
    assert (len(left), len(right)) == (160, 160)
    assert left | right == {value for stored in dataset.episodes() for value in column(stored.observations[:-1])}


@pytest.mark.parametrize("algorithm", ["marwil", "cql"])
@pytest.mark.parametrize(
    ("steps", "batch_size", "memory"), [(1, 8, None), (3, 64, "lstm"), (3, 64, "attention"), (9, 1, None)]
)
def test_a_rank_without_data_runs_a_masked_batch_that_changes_nothing(pair, algorithm, steps, batch_size, memory):
    dataset = dataset_of(episode(range(steps + 1), end="truncated"))
    model = {"hidden": [8], "memory": memory}
    job = job_for_two(dataset, algorithm, 5, {"batch_size": batch_size}, {"engine": "local"}, model=model)
    with start_job(pair, job) as single_learner:
        results = pair.call(one_update)
        assert sorted(bool(batches["default"]["mask"].any()) for batches, _ in results) == [False, True]
        real_batches = next(batches for batches, _ in results if batches["default"]["mask"].any())
        torch.testing.assert_close(results[0][1], update_on(single_learner, real_batches), rtol=1e-5, atol=1e-5)
    assert orl.train(job).record.status == "finished"


def test_a_module_with_one_row_and_masks_never_hangs(pair):
    dataset = orl.record(TURNS, name="data", episodes=1)
    modules = {name: {"agents": name} for name in ("first", "second")}
    job = job_for_two(
        dataset, "cql", modules=modules, model={"hidden": [8], "memory": "lstm"}, evaluation={"env": TURNS}
    )
    assert orl.train(job).evaluation.updates == 5
    torch.testing.assert_close(*pair.call(learner_states), rtol=0, atol=0)


class Normalising(torch.nn.Sequential):
    """Keeps statistics of its own, and draws random numbers."""

    def __init__(self, space):
        super().__init__(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5))


@pytest.mark.parametrize("resources", [{}, STREAMING], ids=["resident", "streaming"])
def test_two_learners_stop_on_a_signal_and_resume_exactly(pair, resources):
    dataset = data(lengths=(20,) * 11 + (150,))
    model = {"hidden": [8], "encoder": f"{__name__}:Normalising"}

    def job(*callbacks):
        return job_for_two(
            dataset, "marwil", 30, {"log_every": 10}, resources | {"engine": "local"}, model=model, callbacks=callbacks
        )

    orl.train(job(), out="whole")
    left, right = pair.call(learner_states)
    torch.testing.assert_close(left, right, rtol=0, atol=0)
    assert any("running_mean" in key and tensor.any() for key, tensor in left["default"].items())
    with pytest.raises(KeyboardInterrupt):
        orl.train(job(Signals(10)), out="parts")
    assert 10 < orl.load_policy("parts", allow=[__name__]).updates <= 20
    orl.train(job(), out="parts", resume=True)
    assert_identical("whole", "parts")


def test_the_learners_listen_on_loopback_only(pair):
    def addresses(state):
        return {
            connection.laddr.ip
            for connection in psutil.Process().net_connections()
            if connection.status == psutil.CONN_LISTEN
        }

    assert {
        address.removeprefix("::ffff:") for rank_addresses in pair.call(addresses) for address in rank_addresses
    } == {"127.0.0.1"}


def children_of(process):
    """The process's descendants, each with its command line."""
    children = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            children[child] = " ".join(child.cmdline())
    assert sum("RayTrainWorker" in line for line in children.values()) == 2
    return children


def test_kills_and_signals_change_nothing_and_leave_no_process():
    """The command starts its own learners, and does not use the shared pair."""
    training = {"log_every": 5, "checkpoint_every": 10, "batch_size": 4}
    job = job_for_two(data(), "marwil", 120, training, STREAMING)
    rng = random.Random(1)
    with start_training(job, "parts") as process:
        wait_for_rows(process, "parts", rng.randint(3, 6))
        children = children_of(process)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    # Ray's two agents spend a minute on telling the dead cluster of its death.
    for child, command_line in children.items():
        if "Agent" in command_line:
            child.kill()
    assert_all_end(children)

    with start_training(job, "parts", stderr=subprocess.PIPE, text=True) as process:
        wait_for_rows(process, "parts", len(orl.Run("parts").metrics()) + 1)
        children = children_of(process)
        # To the whole group, as a terminal or `timeout` sends it.
        os.killpg(process.pid, signal.SIGTERM)
        assert re.fullmatch(r"(marwil: .* left\n)*Error: Training was stopped\..*\n", process.communicate()[1])
    assert_all_end(children)
    stopped = orl.Run("parts")
    assert stopped.record.status == "interrupted"
    assert int(RunWriter(stopped.path).newest_checkpoint().name) == stopped.record.updates

    orl.train(job, out="parts", resume=True)
    orl.train(job, out="whole")
    assert_identical("whole", "parts")


def test_what_the_pieces_learn_does_not_depend_on_the_learners():
    class Local(orl.MeanStdFilter):
        """No other process could import this."""

    dataset = data()
    fitted = [
        orl.load_policy(orl.train(job).path, allow=[__name__]).modules["default"].connectors.state_dict()
        for job in (small_job(dataset, connectors=[Local()]), job_for_two(dataset, connectors=[Local()]))
    ]
    torch.testing.assert_close(*fitted, rtol=0, atol=0)
    assert np.any([tensor.any() for tensor in fitted[0].values()])


def test_a_loss_that_diverges_on_the_learners_is_named():
    with pytest.raises(orl.TrainingDiverged, match="loss/policy stopped being finite at update 3"):
        orl.train(job_for_two(data(), {"name": "support.user_code:Explodes", "at": 3}))
