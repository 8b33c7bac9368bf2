"""`losses.<network>.<term>.share`, through real runs."""

from functools import partialmethod

import pytest
import torch
from torch.amp import GradScaler

from tests.gpu.support import SMALL, warnings_in
from tests.recipes import reference
from tests.support import (
    assert_same_training,
    assert_same_updates,
    assert_same_weights,
    initial_weights,
    metrics,
    refusal,
    saved_config,
    succeed,
    summary,
    tiny,
    train,
    weights,
)

G = "losses.generator"
BASE = (*SMALL, "recipe=supervised", "optim.generator.schedule={shape:constant,warmup:0}", "shares_every=3")
MIXED = (*BASE, f"{G}.dssim.share=0.2", f"{G}.identity.share=0.5")
ALL = (*MIXED, f"+{G}.charbonnier.share=0.3")


class ScaledL1(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, prediction, target):
        return self.factor * (prediction - target).abs().mean()


def scaled(factor):
    return f"{G}.identity.loss={{_target_:{__name__}.ScaledL1}}", f"+{G}.identity.loss.factor={factor}"


def measured_shares(row):
    norms = {key.rpartition("/")[2]: value for key, value in row.items() if "/generator/norm/" in key}
    return {name: norm / sum(norms.values()) for name, norm in norms.items()}


def plain_loop(network, batches, asked, due):
    """SGD in float64, with each weight set from a geometric running mean of its term's gradient norm."""
    losses = {
        "charbonnier": lambda a, b: 0.1 * ((a - b) ** 2 + 1e-6).sqrt().mean(),
        "dssim": lambda a, b: 1 - reference.ssim(a, b),
        "identity": reference.l1,
    }
    parameters, norms = list(network.double().parameters()), {}
    for step, (lr, hr) in enumerate(batches):
        grads = {
            name: torch.autograd.grad(loss(network(lr.double()), hr.double()), parameters)
            for name, loss in losses.items()
        }
        for name in losses if step in due else ():
            norm = torch.cat([each.flatten() for each in grads[name]]).norm()
            norms[name] = (norms.get(name, norm) * norm).sqrt()
        total = 1 if len(asked) == 3 else norms["charbonnier"] / (1 - sum(asked.values()))
        for name in losses:
            weight = asked[name] * total / norms[name] if name in asked else 1
            for parameter, grad in zip(parameters, grads[name], strict=True):
                parameter.data -= 0.002 * weight * grad
    return dict(network.named_parameters())


@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        (MIXED, 5e-3),
        ((*ALL, "accumulate=2"), 2e-3),
        ((*ALL, "precision=fp16", *scaled(1000)), 0.05),
    ],
    ids=["beside a weight", "accumulated", "under a loss scale"],
)
def test_a_run_follows_a_plain_float64_loop(tmp_path, photos, monkeypatch, words, tolerance):
    from cycletrain.networks import Compact
    from cycletrain.recipes import Supervised

    batches, step = {}, Supervised.training_step

    def watched(self, batch):
        batches[self.global_step] = [each.clone() for each in batch]
        return step(self, batch)

    monkeypatch.setattr(Supervised, "training_step", watched)
    # The oracle skips no step.
    monkeypatch.setattr(GradScaler, "__init__", partialmethod(GradScaler.__init__, init_scale=1024.0))
    sgd = "optim.generator.optimizer._target_=torch.optim.SGD", "optim.generator.learning_rate=0.002"
    run = train(tmp_path, photos, *words, *sgd, "steps=8", "max_norm=null")
    start, network = initial_weights(run)["generator"], Compact(3, 2, 8, 1)
    network.load_state_dict(start)
    asked = {
        name: term["share"]
        for name, term in saved_config(run)["losses"]["generator"].items()
        if term["share"]
    }
    expected = plain_loop(network, batches.values(), asked, due=(0, 1, 2, 3, 6))
    ours, theirs, first = (
        torch.cat([state[key].detach().flatten().double() for key in start])
        for state in (weights(run)["generator"], expected, start)
    )
    assert summary(run)["skipped_steps"] == 0
    assert (ours - theirs).norm() < tolerance * (theirs - first).norm()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loss_that_is_a_thousand_times_as_large_trains_the_same_model(tmp_path, photos, precision):
    words = *ALL, f"precision={precision}", "steps=8", "gradients_every=8"
    one, thousand = (train(tmp_path / str(each), photos, *words, *scaled(each)) for each in (1, 1000))
    assert_same_updates(one, thousand, 0.01 if precision == "fp32" else 0.1)
    weight = [metrics(run)[0]["train/generator/weight/identity"] for run in (one, thousand)]
    assert weight[0] == pytest.approx(1000 * weight[1], rel=0.01)
    if precision == "fp32":
        asked = {"charbonnier": 0.3, "dssim": 0.2, "identity": 0.5}
        assert measured_shares(metrics(thousand)[0]) == pytest.approx(asked, rel=1e-3)
        assert "share 0.5" in (thousand / "report.html").read_text()


def test_a_resumed_run_is_the_unbroken_one(tmp_path, photos):
    words = *MIXED, "precision=fp16", "log_every=1"
    whole, broken = (
        train(tmp_path / "whole", photos, *words, "steps=8"),
        train(tmp_path / "broken", photos, *words),
    )
    succeed("train", f"resume={broken}", "steps=8")
    assert_same_weights(whole, broken)
    assert f"{G}.dssim.share cannot change" in refusal("train", f"resume={broken}", f"{G}.dssim.share=0.1")


def test_a_lazy_term_has_its_share_of_the_mean_step(tmp_path, photos):
    row = metrics(train(tmp_path, photos, *ALL, f"+{G}.dssim.every=2"))[0]
    assert row["gradients/generator/norm/dssim"] == pytest.approx(2 * 0.2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("words", [ALL, (*SMALL, "recipe=texture", "critic.width=4", "shares_every=3")])
def test_a_compiled_and_captured_step_follows_the_weights(tmp_path, photos, gpu, traced_only, words):
    words = *words, "precision=fp32", "steps=14", "accumulate=2", "log_every=7"
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    said = succeed(*tiny(tmp_path / "fast", photos, *words, "compile=true")).err
    assert not warnings_in(said) and "The measurement of shares is a CUDA graph" in said
    assert [summary(tmp_path / "fast")[key] for key in ("compiled", "captured")] == [True, True]
    assert_same_training(tmp_path / "fast", plain)


def test_whichever_of_weight_and_share_is_set_last_counts(tmp_path, photos):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults: [texture_cpu]\n"
    text += "losses: {generator: {grid: {weight: 2}, pixel: {share: 0.1}}}"
    (tmp_path / "conf/experiment/mine.yaml").write_text(text)
    words = "experiment=mine", f"{G}.adversarial.weight=0", f"{G}.texture.share=0.4", *SMALL
    succeed(*tiny(tmp_path / "run", photos, *words), f"--config-dir={tmp_path / 'conf'}")
    terms = saved_config(tmp_path / "run")["losses"]["generator"]
    assert {name: (term["weight"], term["share"]) for name, term in terms.items()} == {
        "pixel": (None, 0.1),
        "texture": (None, 0.4),
        "adversarial": (0, None),
        "grid": (2, None),
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*MIXED, f"{G}.dssim.weight=1"), "dssim has both a weight and a share"),
        ((*MIXED, f"{G}.dssim.share=0.5"), "leaves nothing for charbonnier"),
        ((*MIXED, f"{G}.charbonnier.weight=0"), "add up to 0.7, not to 1"),
        ((*BASE, f"{G}.dssim.share=30"), "less than or equal to 1"),
        ((*BASE, f"{G}.dssim.weight=null"), "needs a weight or a share"),
        (("losses.degenerator.dssim.share=0.5", "freeze=[degenerator]"), "a frozen network's gradient"),
        (
            (
                "recipe=dual",
                "recipe._target_=tests.recipes.own.Pasted",
                "losses.degenerator.pixel.share=1",
            ),
            "needs a step that is written with self.updater",
        ),
    ],
)
def test_a_share_that_cannot_be_held_is_refused(tmp_path, photos, words, message):
    assert message in refusal(*tiny(tmp_path / "run", photos, *words))


def test_a_term_with_no_gradient_is_named_and_spoils_nothing(tmp_path, photos):
    said = succeed(*tiny(tmp_path, photos, *MIXED, *scaled(0))).err
    assert "no finite gradient: generator/identity" in said
    assert summary(tmp_path)["skipped_steps"] == 0
