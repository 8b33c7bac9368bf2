"""A converted run's step against BasicSR's own, from the same option file, weights and batch."""

import copy
import importlib
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning import Trainer

import cycletrain
from tests.convert.support import convert, esrgan, merged, real_esrgan
from tests.support import photo, save_image, succeed

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("basicsr"), reason="needs the benchmark extra"),
    pytest.mark.filterwarnings("ignore"),
]
TOLERANCE = 1e-4
THEIR_TERMS = {
    "generator/pixel": ["l_g_pix"],
    "generator/perceptual": ["l_g_percep", "l_g_style"],
    "generator/ldl": ["l_g_ldl"],
    "generator/adversarial": ["l_g_gan"],
    "critic/adversarial": ["l_d_real", "l_d_fake"],
}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """Pairs, and a VGG19 with random weights of a size that keeps its deep features alive."""
    from torchvision.models import vgg

    folder = tmp_path_factory.mktemp("given")
    for name in ("astronaut", "chelsea", "coffee"):
        save_image(folder / f"hr/{name}.png", photo(name)[100:244, 150:294])
    succeed("downscale", "bicubic", folder / "hr", folder / "lr", "--scale", 4)
    torch.manual_seed(0)
    network = torch.nn.ModuleDict({"features": vgg.make_layers(vgg.cfgs["E"])})
    for name, values in network.named_parameters():
        if name.endswith("weight"):
            torch.nn.init.kaiming_normal_(values)
    torch.save(network.state_dict(), folder / "vgg19.pth")
    return SimpleNamespace(hr=folder / "hr", lr=folder / "lr", vgg=network, vgg_file=folder / "vgg19.pth")


def their_model(options, given, monkeypatch):
    # BasicSR imports a module that torchvision has since removed, and moves two helpers to a GPU.
    functional = importlib.import_module("torchvision.transforms.functional")
    sys.modules.setdefault("torchvision.transforms.functional_tensor", functional)
    models = importlib.import_module("basicsr.models")
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda module: module)
    monkeypatch.setattr("basicsr.archs.vgg_arch.vgg", SimpleNamespace(vgg19=lambda **_: given.vgg))
    options = copy.deepcopy(options) | {"is_train": True, "dist": False, "high_order_degradation": False}
    torch.manual_seed(1)
    return models.build_model(options)


def our_step(folder, overrides):
    """Train for one step. Return the recipe, its batch, and the weighted value of each term."""
    recipe, data = cycletrain.build(["experiment=mine", "steps=1", *overrides], config_dir=folder)
    batches, terms, step = [], {}, recipe.training_step

    def recorded(batch):
        batches.append(batch)
        recipe.term_hook = lambda network, name, value: terms.update({f"{network}/{name}": value.item()})
        step(batch)

    recipe.training_step = recorded
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", enable_model_summary=False, **quiet).fit(recipe, datamodule=data)
    (batch,) = batches
    return recipe, batch, terms


def gradient(network, optimizer):
    """After Adam's first step, its first moment is a fixed share of the gradient."""
    weights = sorted(network.named_parameters(), key=lambda item: item[0])
    return torch.cat([optimizer.state[weight]["exp_avg"].flatten() for _, weight in weights])


CASES = {
    "esrgan": lambda given: esrgan(given.hr, given.lr),
    "real_esrgan": lambda given: real_esrgan(given.hr),
    "real_esrgan_x2_with_ldl_and_style": lambda given: merged(
        real_esrgan(given.hr, 2),
        gan_gt_usm=True,
        l1_gt_usm=False,
        train={
            "ldl_opt": {"type": "L1Loss", "loss_weight": 2.0},
            "perceptual_opt": {"style_weight": 3.0},
            "gan_opt": {"gan_type": "lsgan"},
        },
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_step_is_basicsrs(tmp_path, monkeypatch, given, case):
    options = CASES[case](given)
    theirs = their_model(options, given, monkeypatch)
    for side, network in (("g", theirs.net_g), ("d", theirs.net_d)):
        torch.save({"params": network.state_dict()}, tmp_path / f"{side}.pth")
        options["path"] |= {f"pretrain_network_{side}": str(tmp_path / f"{side}.pth")}
    assert convert(tmp_path, options).status == 0

    vgg = "losses.generator.perceptual.loss" + ".loss" * (case != "esrgan")
    overrides = [f"{vgg}.weights={given.vgg_file}", "gradients_every=null", "fast=false"]
    ours, (lr, hr), terms = our_step(tmp_path, overrides)
    theirs.feed_data({"lq": lr.contiguous(), "gt": hr.contiguous()})
    theirs.optimize_parameters(1)

    logged = theirs.get_current_log()
    expected = {
        name: sum(logged.get(key, 0) for key in keys)
        for name, keys in THEIR_TERMS.items()
        if keys[0] in logged
    }
    assert terms == pytest.approx(expected, rel=TOLERANCE, abs=0)
    errors = {"terms": max(abs(terms[name] / expected[name] - 1) for name in terms)}
    for name, network, optimizer in (
        ("generator", theirs.net_g, theirs.optimizer_g),
        ("critic", theirs.net_d, theirs.optimizer_d),
    ):
        wanted = gradient(network, optimizer)
        found = gradient(getattr(ours, name), ours.owned_optimizers[name])
        errors[name] = float((found - wanted).norm() / wanted.norm())
    print(case, errors)
    assert max(errors.values()) < TOLERANCE
