import pytest
import torch
from torch.nn.utils import parameters_to_vector

import offline_rl as orl
from support.data import dataset_of, episode
from support.learning import learner_for, update


class CustomLosses(orl.Algorithm):
    """An algorithm with one weight, whose losses come from the function `losses(batch, weight)`."""

    losses: object

    def build(self, networks):
        settings = self

        class Objective(orl.Objective):
            def losses(self, batch, step):
                return settings.losses(batch, self.weight)

        objective = Objective()
        objective.weight = torch.nn.Parameter(torch.ones(()))
        return objective


@pytest.fixture
def dataset():
    return dataset_of(episode([0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 1]))


def test_padding_does_not_count_in_the_mean(dataset):
    two = CustomLosses(losses=lambda batch, weight: {"two": orl.Loss(2 * weight.expand(len(batch["mask"])))})
    learner, batch = learner_for(dataset, two, memory={"type": "lstm", "sequence_length": 4})
    assert (len(batch["mask"]), batch["mask"].sum()) == (8, 5)
    assert update(learner, batch) == {"loss/two": 2}


def test_a_mask_chooses_the_rows_of_a_loss_and_may_choose_none(dataset):
    def losses(batch, weight):
        steps = batch["step"]
        return {"late": orl.Loss(weight * steps, steps > 2), "never": orl.Loss(weight * steps, steps > 9)}

    assert update(*learner_for(dataset, CustomLosses(losses=losses))) == {"loss/late": 3.5, "loss/never": 0}


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (lambda batch, weight: {"mean": orl.Loss(weight)}, "one number per row"),
        (lambda batch, weight: weight, r"must return a dict of offline_rl\.Loss"),
    ],
)
def test_losses_of_the_wrong_form_are_explained(dataset, losses, message):
    with pytest.raises(orl.InputError, match=message):
        update(*learner_for(dataset, CustomLosses(losses=losses)))


@pytest.mark.parametrize(("schedule", "steps"), [("constant", [0.1] * 3), ("cosine", [0.1, 0.075, 0.025])])
def test_the_schedule_sets_the_size_of_each_step(dataset, schedule, steps):
    slope = CustomLosses(
        losses=lambda _, weight: {"w": orl.Loss(weight.expand(5))}, learning_rate=0.1, schedule=schedule
    )
    learner, batch = learner_for(dataset, slope, planned_updates=3)
    weights = torch.tensor([update(learner, batch)["loss/w"] for _ in range(4)])
    assert (-weights.diff()).tolist() == pytest.approx(steps, abs=1e-6)


def test_gradients_are_clipped(dataset):
    steep = CustomLosses(losses=lambda _, weight: {"w": orl.Loss(50 * weight.expand(5))}, max_gradient_norm=2)
    learner, batch = learner_for(dataset, steep)
    update(learner, batch)
    assert learner.objective.weight.grad.item() == pytest.approx(2)


def test_a_target_network_moves_at_every_update(dataset):
    learner, batch = learner_for(dataset, orl.CQL(target_rate=0.25, learning_rate=0.1))
    for _ in range(2):
        before = parameters_to_vector(learner.objective.target.parameters())
        update(learner, batch)
        expected = before.lerp(parameters_to_vector(learner.objective.policy.parameters()), 0.25)
        torch.testing.assert_close(parameters_to_vector(learner.objective.target.parameters()), expected)
        assert not torch.allclose(before, expected)


def test_bfloat16_is_close_to_float32_but_not_it(dataset):
    exact, rough = (
        update(*learner_for(dataset, orl.BC(), precision=precision)) for precision in ("float32", "bfloat16")
    )
    assert exact != rough
    assert rough == pytest.approx(exact, rel=0.02)


def test_a_weight_whose_gradient_died_leaves_no_subnormal_moments(dataset):
    def losses(batch, weight):
        return {"once": orl.Loss((weight * (learner.updates == 0)).expand(len(batch["mask"])))}

    learner, batch = learner_for(dataset, CustomLosses(losses=losses), planned_updates=1000)
    means = []
    for _ in range(1000):
        learner.update(batch)
        means.append(learner.state()["optimizer/0/exp_avg"].item())
    assert means[:400] == pytest.approx([0.1 * 0.9**step for step in range(400)], rel=1e-3, abs=0)
    assert not [mean for mean in means if 0 < mean < torch.finfo(torch.float32).tiny]
    assert learner.state()["optimizer/0/exp_avg_sq"].item() == pytest.approx(0.001 * 0.999**999, rel=1e-3)
