"""Jobs that draw from several datasets."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import offline_rl as orl
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.loading.data_spec import MixedDataset, describe_data
from offline_rl.loading.mixed_loader import loader_for
from offline_rl.loading.read_plan import RankInfo, ReadPosition
from offline_rl.training import setup
from support.data import dataset_of, episode, small_job
from support.runs import STREAMING, Signals, assert_identical, data, job_for_two


def constant_log(name, action, episodes):
    """Its observations tell nothing, so a clone's probabilities are the shares of the batch."""
    frame = pd.DataFrame({"obs": 0.5, "sky": name, "action": [action] * 4 * episodes, "reward": 1.0})
    return orl.import_dataset(frame.assign(sky="dry"), name=name, columns={"obs": "obs,sky"}, episode_length=4)


def test_weights_and_not_sizes_decide_what_is_learned():
    constant_log("large", "open", 200), constant_log("small", "shut", 2)
    run = orl.train(small_job("large", {"name": "bc", "learning_rate": 0.03}, 150, mix={"small": 3}), progress=False)
    details = orl.load_policy(run.path).act_detailed(
        [{"obs": 0.5, "sky": "dry"}] * 400, sample=True, rng=np.random.default_rng(0)
    )
    assert Counter(details.actions)["shut"] == pytest.approx(300, abs=30)
    assert run.record.job["mix"] == {"small@1": 3}
    assert [version["name"] for version in orl.list_datasets()] == ["large", "small"]
    with pytest.warns(orl.OfflineRLWarning, match=run.name):
        orl.delete_dataset("small")


@pytest.mark.parametrize("world_size", [1, 3])
def test_every_batch_has_each_datasets_share_and_every_step_has_its_turn(world_size):
    first, second = dataset_of(episode(range(61))), dataset_of(episode(range(100, 113)), name="other")
    settings = {
        "agents": "*",
        "discount": 1,
        "sequences": None,
        "look_back": 0,
        "one_hot_up_to": None,
        "engine": "local",
    }
    mixed = [MixedDataset(second, 0.6, np.ones(1, bool))]
    spec = describe_data(first, connectors=None, memory=10**6, mixed=mixed, **settings)
    by_rank = []
    for rank_info in (RankInfo(rank, world_size) for rank in range(world_size)):
        chunk = next(loader_for(spec, torch.device("cpu"), rank_info, 16).chunks(16, 0, ReadPosition()))
        assert chunk.batches["obs"].shape[1] == len(rank_info.share_of(16))
        by_rank.append(chunk.batches["obs"].flatten(1))
    steps = torch.cat(by_rank, 1)
    assert set((steps >= 100).sum(1).tolist()) == {6}
    assert set(steps[:6].flatten().tolist()) == {*range(60), *range(100, 112)}


@pytest.mark.parametrize("resources", [{}, {"memory": 2 * STREAMING["memory"]}], ids=["in memory", "streamed"])
def test_a_mixed_run_resumes_exactly(resources):
    data(), data(name="other", lengths=(7, 30, 11) * 4)
    job = small_job("data", "marwil", 90, {"log_every": 10}, mix={"other": 0.5}, resources=resources)
    orl.train(job, out="whole", progress=False)
    with pytest.raises(KeyboardInterrupt):
        orl.train(job.model_copy(update={"callbacks": [Signals(70)]}), out="stopped", progress=False)
    orl.train(job, out="stopped", resume=True, progress=False)
    assert_identical("whole", "stopped")


def test_the_order_of_the_mix_does_not_change_what_is_learned():
    data(), data(name="b", lengths=(7, 30, 11)), data(name="c", lengths=(5, 9))
    orl.train(small_job("data", mix={"b": 1, "c": 2}), out="sorted", progress=False)
    orl.train(small_job("data", mix={"c": 2, "b": 1}), out="reversed", progress=False)
    assert_identical("sorted", "reversed")


def log_and_its_best(categorical=False):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"obs": rng.normal(size=600), "action": rng.integers(2, size=600), "action_prob": 0.5})
    frame["reward"] = rng.normal(size=600)
    if categorical:
        frame = frame.assign(obs=np.where(frame.obs > 0, "up", "down"), reward=frame.reward.round())
    log = orl.import_dataset(frame, name="log")
    return frame, log, orl.filter_dataset(log, name="best", top=0.2)


@pytest.fixture
def trained_ids(monkeypatch):
    """For each module that is built, the episodes of its own dataset and of the first in its mix."""
    ids = []

    def spy(dataset, *, selection, mixed, **options):
        sources = [(dataset, selection.mask), (mixed[0].dataset, mixed[0].rows)]
        ids.append([set(source.index["episode_id"].filter(rows).to_pylist()) for source, rows in sources])
        return describe_data(dataset, selection=selection, mixed=mixed, **options)

    monkeypatch.setattr(setup, "describe_data", spy)
    return ids


HELD_OUT = {"holdout": 0.3, "estimates": {"fqe_updates": 1}}


@pytest.mark.parametrize("categorical", [False, True])
def test_the_holdout_stays_whole_and_out_of_the_mix(categorical, trained_ids):
    _, log, best = log_and_its_best(categorical)
    run = orl.train(small_job(log, mix={"best": 1}, evaluation=HELD_OUT), progress=False)
    ((own, mixed),) = trained_ids
    assert mixed == own & set(best.index["episode_id"].to_pylist())
    whole = (len(log.index) - len(own), 0, False)
    assert (run.assessment.episodes, run.assessment.left_out, run.assessment.trained_on) == whole
    orl.promote(run, name="live", force=True)
    assert orl.compare(lambda row: 0, "live", log, fqe_updates=1, progress=False).new.episodes == whole[0]
    with pytest.warns(orl.OfflineRLWarning, match="need best@1"):
        orl.delete_dataset("best")
    assert orl.estimate(run, progress=False).gains["dr"].doubts == run.assessment.gains["dr"].doubts


def test_held_out_episodes_are_recognised_in_a_mix_with_other_ids(trained_ids):
    frame, log, _ = log_and_its_best()
    picked = frame.nlargest(100, "reward")
    orl.import_dataset(picked, name="picked")
    run = orl.train(small_job(log, mix={"picked": 1}, evaluation=HELD_OUT), progress=False)
    assert len(trained_ids[0][1]) == split_holdout(log, 0.3)[0][picked.index].sum()
    assert run.assessment.left_out == 0


def test_candidates_of_auto_do_not_get_their_validation_episodes_through_the_mix(trained_ids):
    _, log, _ = log_and_its_best()
    algorithm = {"name": "auto", "among": ["constant"]}
    run = orl.train(small_job(log, algorithm, 20, mix={"best": 1}, evaluation=HELD_OUT), progress=False)
    assert len({len(own) for own, _ in trained_ids}) == 2
    assert all(mixed < own for own, mixed in trained_ids)
    assert run.assessment.left_out == 0


def test_a_mix_of_nothing_but_held_out_episodes_is_refused():
    _, log, _ = log_and_its_best()
    orl.filter_dataset(log, name="held", ids=log.index["episode_id"].filter(~split_holdout(log, 0.3)[0]).to_pylist())
    with pytest.raises(orl.InputError, match="Every episode of held@1 of `mix` is held out"):
        orl.train(small_job(log, mix={"held": 1}, evaluation=HELD_OUT))


def test_episodes_that_were_mixed_in_stay_out_of_the_verdict():
    whole = data(lengths=(20,) * 40)
    orl.split_dataset(whole, fraction=0.5)
    evaluation = {"holdout": "data", "estimates": {"fqe_updates": 1}}
    run = orl.train(
        small_job(data(name="own", lengths=(9,) * 4), mix={"data-train": 1}, evaluation=evaluation), progress=False
    )
    assert run.assessment.left_out >= 20


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ({"data": 1}, "names data@1 twice"),
        ({"wide": 1}, "wide@1 of `mix` does not fit data@1"),
        ({"unrewarded": 1}, "unrewarded@1 has none"),
        ({"other": 0.001}, "Raise training.batch_size"),
    ],
)
def test_a_mix_that_cannot_work_is_refused(mix, message):
    data(), data(name="other")
    orl.import_dataset({"obs": np.zeros((4, 3)), "actions": [0, 1, 0, 1]}, name="wide")
    orl.create_dataset(
        [orl.Episode(observations=np.zeros((3, 1)), actions=[0, 1])], name="unrewarded", spaces=data().spaces
    )
    with pytest.raises(orl.InputError, match=message):
        orl.train(
            small_job(
                "data@1", "marwil", mix={name if name != "data" else "data@1": weight for name, weight in mix.items()}
            )
        )


@pytest.mark.slow
def test_two_learners_share_a_mix():
    constant_log("large", "open", 50), constant_log("small", "shut", 2)
    run = orl.train(job_for_two("large", {"name": "bc", "learning_rate": 0.05}, 60, mix={"small": 3}), progress=False)
    assert orl.load_policy(run.path).act({"obs": 0.5, "sky": "dry"})[0] == "shut"
