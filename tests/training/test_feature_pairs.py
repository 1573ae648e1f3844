"""Every pair of features works, or is refused at once with a reason."""

from operator import itemgetter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import offline_rl as orl
from offline_rl.episodes.spaces import map_values
from offline_rl.loading.episode_pool import ROW_OVERHEAD_BYTES
from offline_rl.storage import writer
from offline_rl.training import setup
from support.data import NUMBER, dataset_of, random_episode, small_job
from support.pairs import FEATURES, PARTLY, REFUSED, covering_jobs, table
from support.runs import assert_identical

SPACES = {
    "bounded": Box(0, 5, (2,)),
    "discrete": MultiDiscrete([3, 2]),
    "unbounded": NUMBER,
    "mixed": Dict(pick=Discrete(3), force=Box(-2, 2, (1,))),
    "vector": Box(-1, 1, (3,)),
    "nested": Dict(place=NUMBER, more=Tuple([Discrete(3), NUMBER])),
    "image": Box(0, 255, (8, 8, 1), np.uint8),
}
MEMORIES = {
    None: None,
    "lstm": {"type": "lstm", "size": 4, "sequence_length": 3, "burn_in": 2},
    "attention": {"type": "attention", "size": 4, "sequence_length": 3, "layers": 1, "heads": 2, "context": 2},
}
SETTINGS = {"flow_bc": {"flow_steps": 2}, "fql": {"flow_steps": 2}}
CHUNKS = {"flow_bc": {"length": 3, "execute": 2}}


def dataset_for(features):
    spaces = orl.AgentSpaces(SPACES[features["observations"]], SPACES[features["actions"]])
    ends = ["terminated", "truncated"]
    log_probs = np.full(6, -1.0)
    episodes = [random_episode(spaces, 6, 2 * seed, ends[seed % 2], action_logps=log_probs) for seed in range(48)]
    if features["agents"]:
        episodes = [
            orl.MultiAgentEpisode(agents={"a": a, "b": b}) for a, b in zip(episodes, episodes[::-1], strict=True)
        ]
        spaces = {"a": spaces, "b": spaces}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "ROW_GROUP_BYTES", 400)
        return dataset_of(*episodes, spaces=spaces)


def job_for(features, dataset, updates):
    resources = {"learners": 2 if features["learners"] else 1, "engine": features["engine"] or "local", "device": "cpu"}
    if features["streamed"]:
        # Just too little for one of two learners, since every window is a read of its own.
        resources["memory"] = int(0.3 * (dataset.decoded_bytes + ROW_OVERHEAD_BYTES * dataset.summary()["steps"]))
    modules = {name: {"agents": name} for name in "ab"} if features["agents"] else {}
    return small_job(
        dataset,
        {"name": features["algorithm"], "schedule": "constant"} | SETTINGS.get(features["algorithm"], {}),
        updates,
        model={"hidden": [8], "memory": MEMORIES[features["memory"]]},
        action_chunk=CHUNKS.get(features["algorithm"]),
        modules=modules,
        resources=resources,
        evaluation={"holdout": 0.2, "estimates": {"fqe_updates": 2}} if features["estimates"] else {},
    )


@pytest.fixture
def loaders(monkeypatch):
    """The loader of each module whose pieces were fitted, which shows how its data is read."""
    fitted_loaders = []
    fit_pieces = setup.fit_pieces

    def fit_and_record(*arguments):
        fitted_loaders.append(fit_pieces(*arguments))
        return fitted_loaders[-1]

    monkeypatch.setattr(setup, "fit_pieces", fit_and_record)
    return fitted_loaders


def as_case(features):
    marks = [pytest.mark.slow] if features["learners"] or features["engine"] else []
    return pytest.param(features, marks=marks, id="-".join(filter(None, features.values())))


@pytest.mark.usefixtures("jobs_use_the_pair")
@pytest.mark.parametrize("features", [as_case(features) for features in covering_jobs()])
def test_features_work_together(features, loaders):
    dataset = dataset_for(features)
    run = orl.train(job_for(features, dataset, 4), out="whole")
    assert (run.summary()["status"], run.summary()["updates"]) == ("finished", 4)
    assert (loaders[0].spec.engine, loaders[0].resident) == (features["engine"] or "local", not features["streamed"])

    agent = "a" if features["agents"] else "agent"
    episode = next(dataset.episodes())
    observations = getattr(episode, "agents", {agent: episode})[agent].observations
    policy = orl.load_policy("whole")
    state = None
    for step in range(3):
        action, state = policy.act(map_values(itemgetter(step), observations), state, agent=agent)
        assert SPACES[features["actions"]].contains(action)

    if features["resume"]:
        for updates in (2, 4):
            orl.train(job_for(features, dataset, updates), out="parts", resume=True)
        assert_identical("whole", "parts")
    if features["estimates"]:
        assert all(np.isfinite(fit.loss) for fit in run.assessment.modules.values())
        for name, estimate in run.assessment.estimates.items():
            if features["agents"]:
                assert PARTLY["agents", "estimates"] in estimate.unavailable
            elif isinstance(estimate, orl.Estimate):
                assert np.isfinite(estimate.value), name
            elif name == "fqe" and features["algorithm"] in CHUNKS:
                assert "plays 2 actions at a time" in estimate.unavailable
            elif name != "fqe" and features["algorithm"] in ("flow_bc", "fql"):
                assert "a flow policy has no density" in estimate.unavailable
            else:
                # A few random episodes may never make a greedy policy's choices.
                assert name != "fqe"
                assert features["actions"] in ("discrete", "mixed")
                assert "No logged episode did what the policy does" in estimate.unavailable
    if features["export"]:
        # Exporting compares the file with the policy.
        orl.export_policy(run, "policy.onnx", module="a" if features["agents"] else None)
        outputs = [output.name for output in onnxruntime.InferenceSession("policy.onnx").get_outputs()]
        has_state = bool(features["memory"]) or features["algorithm"] in CHUNKS
        assert any(name.startswith("next_state") for name in outputs) == has_state


@pytest.mark.parametrize(("algorithm", "actions"), REFUSED)
def test_the_other_pairs_are_refused_before_anything_is_read_or_written(algorithm, actions, loaders):
    features = {name: levels[0] for name, levels in FEATURES.items()} | {"algorithm": algorithm, "actions": actions}
    with pytest.raises(orl.InputError, match=REFUSED[algorithm, actions]):
        orl.train(job_for(features, dataset_for(features), 4), out="run")
    assert not loaders
    assert not Path("run").exists()


def test_the_manual_has_the_table():
    assert table() in (Path(__file__).parents[2] / "docs/combinations.md").read_text()
