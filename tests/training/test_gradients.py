"""Each term's gradient norm, and the cosines between terms."""

import copy

import pytest
import torch
from torch.amp import GradScaler

from cycletrain.training.step.measuring import TermGradients
from tests.recipes import reference
from tests.recipes.test_recipes import ADAM, attach, batches_of, make_recipe, networks_of
from tests.support import metrics, succeed, summary, tiny, train

pytestmark = pytest.mark.filterwarnings("ignore")


def measured(recipe, batch, how):
    attach(recipe, "cpu", GradScaler("cpu", init_scale=512.0))
    gradients = TermGradients(recipe, lambda: recipe.training_step(batch), 1)
    if how == "rehearse":
        gradients.rehearse()
    else:
        with gradients.measuring():
            recipe.training_step(batch)
    counts = recipe.tally.take().items()
    return {name.removeprefix("gradients/"): count.mean for name, count in counts if "gradients/" in name}


def gradient(loss, network):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [*network.parameters()], retain_graph=True)]
    )


@pytest.mark.parametrize("how", ["step", "rehearse"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_norms_and_cosines_are_those_of_plain_autograd(how, accumulate):
    recipe, batch = (
        make_recipe("round_trip", ADAM, f"accumulate={accumulate}").double(),
        batches_of("cycle", torch.float64)[0],
    )
    (G, D), (lr, hr) = copy.deepcopy(networks_of(recipe)).values(), batch
    identity = gradient(0.5 * reference.l1(D(hr), lr), D)
    cycle = gradient(reference.l1(G(D(hr)), hr), D)
    found = measured(recipe, batch, how)
    assert len(found) == 2 * (4 + 6)
    assert found["degenerator/norm/identity"] == pytest.approx(float(identity.norm()), rel=1e-5)
    assert found["degenerator/cosine/cycle/identity"] == pytest.approx(
        float(torch.cosine_similarity(cycle, identity, 0)), rel=1e-5
    )
    dssim = gradient(0.9 * (1 - reference.ssim(G(D(hr)), hr)), G)
    assert found["generator/norm/dssim"] == pytest.approx(float(dssim.norm()), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dual", {"generator": ["pixel", "degenerator.pixel"], "degenerator": ["pixel"]}),
        ("adversarial", {"critic": ["adversarial", "r1"], "generator": ["pixel", "dssim", "adversarial"]}),
        (
            "unpaired",
            {
                "critic": ["adversarial"],
                "degenerator": ["spectrum", "adversarial"],
                "noise": ["degenerator.spectrum", "degenerator.adversarial"],
                "generator": ["charbonnier", "cycle"],
            },
        ),
    ],
)
def test_a_term_is_measured_on_just_the_networks_that_it_trains(name, expected):
    found = measured(make_recipe(name, ADAM), batches_of(name)[0], "step")
    norms = {key for key in found if "/norm/" in key}
    assert norms == {f"{owner}/norm/{term}" for owner, terms in expected.items() for term in terms}


def test_they_are_logged_at_the_first_step_and_at_their_interval(tmp_path, photos):
    rows = metrics(train(tmp_path, photos, "steps=7", "gradients_every=3", "log_every=2"))
    assert [row["step"] for row in rows if "gradients/generator/cosine/dssim/cycle" in row] == [1, 3, 6]


def test_a_loss_that_cannot_be_measured_still_trains(tmp_path, photos):
    words = ("recipe=supervised", "+losses.generator.own.loss._target_=tests.plugins.not_retainable")
    said = succeed(*tiny(tmp_path, photos, *words, "gradients_every=1")).err
    assert said.count("cannot be measured, so training goes on without: this kernel frees") == 1
    assert (summary(tmp_path)["steps"], summary(tmp_path)["skipped_steps"]) == (4, 0)
