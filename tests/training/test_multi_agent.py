import pytest
import torch

import offline_rl as orl
from support.data import small_job
from support.environments import COME_AND_GO, TURNS

PIECES = [orl.FrameStacking(2), orl.PreviousActionsAndRewards()]


def train(env, algorithm="bc", **settings):
    dataset = orl.record(env, name="data", episodes=3)
    return orl.train(small_job(dataset, algorithm, evaluation={"env": env, "episodes": 2}, **settings))


def same_weights(left, right):
    pairs = zip(left.state_dict().values(), right.state_dict().values(), strict=True)
    return all(torch.equal(left_tensor, right_tensor) for left_tensor, right_tensor in pairs)


@pytest.mark.parametrize("memory", [None, "lstm", "attention"])
@pytest.mark.parametrize("algorithm", ["bc", "marwil", "cql"])
def test_agents_with_differing_spaces_get_a_module_for_each_kind(algorithm, memory):
    run = train(COME_AND_GO, algorithm, connectors=PIECES, model={"hidden": [8], "memory": memory})
    returns = {
        tuple(module["agents"]): run.evaluation.modules[name].mean_return for name, module in run.record.modules.items()
    }
    assert returns == {("early", "steady"): 6, ("late",): 2}
    for name in run.record.modules:
        assert any(key.startswith(f"{name}/loss/") for key in run.metrics()[-1])


@pytest.mark.parametrize("algorithm", ["bc", "marwil", "cql"])
def test_turn_based_agents_can_have_separate_modules_with_their_own_settings(algorithm):
    modules = {"opener": {"agents": "f*", "model": {"memory": "lstm"}, "connectors": PIECES}, "rest": {"agents": "*"}}
    run = train(TURNS, algorithm, modules=modules)
    assert {name: module.mean_return for name, module in run.evaluation.modules.items()} == {"opener": 64, "rest": 46}
    policy = orl.load_policy(run.path)
    assert [policy.mapping.module_of(agent) for agent in ("first", "second")] == ["opener", "rest"]
    assert [len(module.connectors.env_to_module) for module in policy.modules.values()] == [5, 2]
    assert [module.model.memory is None for module in policy.modules.values()] == [False, True]
    with pytest.raises(orl.InputError, match="pass agent=, one of: first, second"):
        policy.act([0])


def test_each_module_learns_from_its_own_agents_alone():
    def opposing_policy(observation, agent, info):
        return {"first": 1, "second": 2}[agent]

    dataset = orl.record(TURNS, name="data", episodes=2, policy=opposing_policy)
    modules = {"one": {"agents": "first"}, "two": {"agents": "second"}}
    algorithm = orl.BC(learning_rate=0.05)
    policy = orl.load_policy(
        orl.train(small_job(dataset, algorithm, 40, modules=modules, evaluation={"episodes": 0})).path
    )
    for observation in range(4):
        assert [policy.act([observation], agent=agent, info={})[0] for agent in ("first", "second")] == [1, 2]


def test_a_frozen_module_acts_with_the_weights_that_it_was_given():
    source_run = train(TURNS, connectors=PIECES)
    modules = {
        "kept": {"agents": "first", "init": source_run, "frozen": True},
        "tuned": {"agents": "second", "init": source_run},
    }
    run = train(TURNS, "cql", modules=modules)
    before, after = orl.load_policy(source_run.path).modules["default"], orl.load_policy(run.path).modules
    assert same_weights(before, after["kept"])
    assert same_weights(before.connectors, after["tuned"].connectors)
    for old, new in zip(before.network.parameters(), after["tuned"].network.parameters(), strict=True):
        assert 0 < (old - new).abs().max() < 0.01
    assert not any(key.startswith("kept/loss") for key in run.metrics()[-1])
    assert run.evaluation.modules["kept"].mean_return == 64


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"all": {"agents": "*"}}, "'early' and 'late' have different spaces"),
        ({"some": {"agents": ["early", "steady"]}}, "No module acts for the agent 'late'"),
        ({"a": {"agents": "late"}, "b": {"agents": "*"}, "c": {"agents": "ghost"}}, r"modules\.c gets no agent"),
        ({"all": {"agents": "*", "frozen": True}}, "nothing to train"),
    ],
)
def test_a_mapping_that_cannot_work_is_refused(modules, message):
    with pytest.raises(orl.InputError, match=message):
        train(COME_AND_GO, modules=modules)


@pytest.mark.parametrize("env", ["pettingzoo.classic.tictactoe_v3:env", "mpe2.simple_speaker_listener_v4:parallel_env"])
def test_public_pettingzoo_environments_go_from_recording_to_evaluation(env):
    run = train(env, "cql", connectors=PIECES)
    assert run.evaluation.episodes == 2
    # An illegal move would end tic-tac-toe before anyone has three marks.
    assert run.evaluation.mean_length >= 5


def test_an_agent_that_the_data_lacks_matters_only_once_it_acts():
    assert train("support.environments:WithAReserve").evaluation.mean_return == 8
    source_run = train(COME_AND_GO)
    teams = [
        orl.MultiAgentEpisode(agents={"early": episode.agents["early"]})
        for episode in orl.open_dataset("data").episodes()
    ]
    partial = orl.create_dataset(teams, name="partial", spaces=orl.open_dataset("data").spaces)
    with pytest.raises(orl.InputError, match="differ from the dataset's for the agent 'late'"):
        orl.train(small_job(partial, evaluation={"env": COME_AND_GO}))
    modules = {"guest": {"agents": "late", "init": source_run, "frozen": True}, "rest": {"agents": "*"}}
    assert orl.train(small_job(partial, evaluation={"env": COME_AND_GO}, modules=modules)).evaluation.mean_return == 8


def test_a_saved_job_can_change_its_algorithm_and_says_when_a_setting_reaches_no_module():
    saved = train(TURNS, modules={"both": {"agents": "*"}}).path / "job.yaml"
    with pytest.warns(orl.OfflineRLWarning, match="The job's `connectors` is not used"):
        run = orl.train(orl.load_job(saved, {"algorithm.name": "cql", "connectors": ["frame_stacking"]}))
    assert "loss/td" in run.metrics()[-1]
