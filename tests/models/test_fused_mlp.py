"""The fused MLP, the critics' batched scoring and Adam, each against a plain torch reference."""

import copy

import pytest
import torch
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.learning.adam import Adam
from offline_rl.models import fused_mlp
from offline_rl.models.mlp import MLP
from offline_rl.models.settings import ModelSettings

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def plain_and_fused(monkeypatch):
    """Calls a function on the plain path and on the fused one, whatever this CPU would choose."""

    def call(function):
        results = []
        for use_fused in (False, True):
            monkeypatch.setattr(fused_mlp, "_is_faster", lambda dtype, use_fused=use_fused: use_fused)
            results.append(function())
        return results

    torch.manual_seed(0)
    return call


@pytest.mark.parametrize("rows", [64, 2500])
@pytest.mark.parametrize(("sizes", "outputs"), [([5, 32], 3), ([5, 32, 16, 24], 1)])
@pytest.mark.parametrize("trained", [True, False])
def test_outputs_and_gradients_are_those_of_torchs_layers(plain_and_fused, rows, sizes, outputs, trained):
    network = MLP(sizes, outputs).requires_grad_(trained)
    values = torch.randn(rows, 5, requires_grad=True)
    backward_names = []

    def run():
        result = network(values)
        backward_names.append(type(result.grad_fn).__name__)
        sources = [values, *network.parameters()] if trained else [values]
        return result, torch.autograd.grad(result.sin().sum(), sources)

    torch.testing.assert_close(*plain_and_fused(run), rtol=1e-4, atol=1e-4)
    assert backward_names == ["AddmmBackward0", "_FusedMLPBackward"]


def test_in_bfloat16_it_is_close_and_its_outputs_and_gradients_are_float32(plain_and_fused):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    network, values = MLP([5, 32, 32], 1), torch.randn(2500, 5)

    def run():
        with torch.autocast("cpu", torch.bfloat16):
            result = network(values)
        return result, torch.autograd.grad(result.square().mean(), [*network.parameters()])

    plain, fast = plain_and_fused(run)
    torch.testing.assert_close(fast, plain, rtol=0.02, atol=0.003)
    assert fast[0].dtype == torch.float32
    assert not torch.equal(fast[0], fast[0].bfloat16().float())
    assert not torch.equal(fast[0], network(values))


def test_a_gradient_penalty_can_be_trained(plain_and_fused):
    network, values = MLP([5, 16, 16], 1), torch.randn(100, 5, requires_grad=True)

    def run():
        (slopes,) = torch.autograd.grad(network(values).square().sum(), values, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), [*network.parameters()])

    torch.testing.assert_close(*plain_and_fused(run), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("features", [5, 100])
@pytest.mark.parametrize("hidden", [[16], [16, 16]])
@pytest.mark.parametrize("normalised", [False, True])
def test_critics_score_several_actions_at_once_as_they_do_one_by_one(plain_and_fused, features, hidden, normalised):
    networks = orl.Networks(Box(-1, 1, (features,)), ActionLayout(Box(-1, 1, (2,))), ModelSettings(hidden=hidden))
    critics = networks.critics(normalised=normalised)
    states, actions = torch.randn(40, features), torch.randn(40, 3, 2)

    def with_gradients(scores):
        return scores, torch.autograd.grad(scores.sin().sum(), [*critics.parameters()])

    separately = with_gradients(torch.stack([critics(states, action) for action in actions.unbind(1)], dim=2))
    for together in plain_and_fused(lambda: with_gradients(critics(states, actions))):
        torch.testing.assert_close(together, separately, rtol=1e-4, atol=1e-4)


def test_adam_matches_torch_also_when_a_parameter_sometimes_has_no_gradient():
    torch.manual_seed(0)
    our_parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in ((3, 4), ())]
    torch_parameters = copy.deepcopy(our_parameters)
    rates = [0.1, 0.01]
    adam = Adam(our_parameters, rates)
    reference = torch.optim.Adam(
        [{"params": [parameter], "lr": rate / 2} for parameter, rate in zip(torch_parameters, rates, strict=True)]
    )
    for step in range(7):
        adam.clear_gradients()
        reference.zero_grad()
        for parameters in (our_parameters, torch_parameters):
            sum(parameter.sin().sum() for parameter in parameters[: 1 + step % 2]).backward()
        with torch.no_grad():
            adam.step(0.5)
        reference.step()
    torch.testing.assert_close(our_parameters, torch_parameters)
