"""Values and gradients against BasicSR's, and those of LPIPS's and DISTS's authors."""

import importlib
import importlib.util
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from cycletrain.errors import Refusal
from cycletrain.losses import L1, LDL, ColorLoss, DISTSLoss, LPIPSLoss, Sharpened, VGGFeatures
from tests.losses.support import assert_same_loss, assert_sound, pair, term
from tests.support import NARROW, assert_same_weights, metrics, succeed, train

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("basicsr", "lpips", "DISTS_pytorch", "timm"))),
    reason="needs the benchmark and perceptual extras, lpips and DISTS_pytorch",
)
REAL_ESRGAN = {"conv1_2": 0.1, "conv2_2": 0.1, "conv3_4": 1, "conv4_4": 1, "conv5_4": 1}


def basicsr(module):
    # BasicSR imports a module that torchvision has since removed.
    functional = importlib.import_module("torchvision.transforms.functional")
    sys.modules.setdefault("torchvision.transforms.functional_tensor", functional)
    return importlib.import_module(f"basicsr.{module}")


def torchvisions(kind):
    from torchvision.models import vgg

    return torch.nn.ModuleDict({"features": vgg.make_layers(vgg.cfgs[kind])})


@pytest.fixture(scope="module")
def vgg19(tmp_path_factory):
    """Random weights, of a size that keeps the deep features alive."""
    torch.manual_seed(0)
    network, file = torchvisions("E"), tmp_path_factory.mktemp("vgg") / "vgg19.pth"
    for name, values in network.named_parameters():
        if name.endswith("weight"):
            torch.nn.init.kaiming_normal_(values)
    torch.save(network.state_dict(), file)
    return SimpleNamespace(features=network.features, file=str(file))


@pytest.fixture(scope="module")
def vgg16():
    from huggingface_hub import hf_hub_download

    network = torchvisions("D")
    network.load_state_dict(
        load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")), strict=False
    )
    return SimpleNamespace(features=network.features, file=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "layers", "features", "style", "normalize", "range_norm"),
    [
        ("vgg19", {"conv5_4": 1}, 1, 0, True, False),
        ("vgg19", REAL_ESRGAN, 0.5, 30, True, False),
        ("vgg19", {"relu2_2": 2, "conv1_1": 1, "pool1": 3}, 0, 1, False, True),
        ("vgg16", {"conv3_3": 1, "conv5_3": 2}, 1, 1, True, False),
    ],
)
def test_vgg_features_equal_basicsrs(
    request, monkeypatch, network, layers, features, style, normalize, range_norm
):
    vgg = request.getfixturevalue(network)
    monkeypatch.setattr(f"torchvision.models.vgg.{network}", lambda **_: vgg)
    theirs = basicsr("losses.basic_loss").PerceptualLoss(
        layers, network, normalize, range_norm, features, style
    )
    ours = VGGFeatures(layers, network, "l1", style, vgg.file, features, normalize, range_norm)
    assert_same_loss(ours, lambda *both: sum(part for part in theirs(*both) if part is not None), *pair(32))


@pytest.mark.slow
def test_vgg_features_default_to_esrgans_and_refuse_another_networks_file(vgg19):
    loss = VGGFeatures(weights=vgg19.file)
    assert loss.layers == {"conv5_4": 1}
    assert_sound(loss, least=16)
    with pytest.raises(Refusal, match="does not hold VGG16's weights"):
        VGGFeatures({"conv1_1": 1}, "vgg16", weights=vgg19.file)


@pytest.mark.slow
def test_lpips_and_dists_equal_their_authors(vgg16, monkeypatch):
    monkeypatch.setattr("torchvision.models.vgg16", lambda **_: vgg16)
    with warnings.catch_warnings(action="ignore"):
        lpips = importlib.import_module("lpips").LPIPS(net="vgg", verbose=False)
        dists = importlib.import_module("DISTS_pytorch").DISTS()
    for ours, theirs, least in (
        (LPIPSLoss(), lambda *both: lpips(*both, normalize=True).mean(), 16),
        (DISTSLoss(), lambda *both: dists(*both, require_grad=True, batch_average=True), 1),
    ):
        assert_same_loss(ours.train(), theirs, *pair(32), tolerance=1e-3)
        assert_sound(ours, least)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_sharpened_target_equals_basicsrs(channels):
    sharpen, (prediction, target) = basicsr("utils").USMSharp(), pair(64, channels)
    found = Sharpened(lambda _, sharpened: sharpened)(prediction, target)
    assert (found - target).abs().max() > 0.05
    torch.testing.assert_close(found, sharpen(target), atol=1e-5, rtol=0)
    assert_same_loss(Sharpened(L1(), 1, 4), lambda a, b: F.l1_loss(a, sharpen(b, 1, 4)), prediction, target)


@pytest.mark.parametrize("channels", [1, 3])
def test_ldl_equals_basicsrs(channels):
    prediction, target = pair(32, channels)
    average = prediction.roll(1, 3).lerp(target, 0.5)

    def theirs(output, truth):
        weight = basicsr("losses.loss_util").get_refined_artifact_map(truth, output, average, 7)
        assert 0.1 < (weight == 0).float().mean() < 0.9
        return F.l1_loss(weight * output, weight * truth)

    assert_same_loss(lambda *both: LDL()(*both, average), theirs, prediction, target)


def test_the_colour_loss_is_of_basicsrs_chroma():
    def theirs(*both):
        convert = basicsr("utils.color_util").rgb2ycbcr_pt
        return F.mse_loss(*(F.avg_pool2d(convert(images)[:, 1:], 2) for images in both))

    assert_same_loss(ColorLoss("l2", 2), theirs, *(images.double() for images in pair(32)), tolerance=1e-4)


@pytest.mark.slow
def test_a_run_in_luma_and_bf16_resumes_exactly_and_without_trust(tmp_path, photos):
    words = [*NARROW, "recipe=supervised", "scale=2", "patch_size=8", "batch_size=1", "color=luma"]
    words += ["precision=bf16", "optim.generator.schedule.shape=constant", "fast=false"]
    words += [term("lpips", "LPIPSLoss"), term("dists", "DISTSLoss")]
    words += [term("vgg", "VGGFeatures,network:vgg16,layers:{conv2_2:1}")]
    whole = train(tmp_path / "whole", photos, *words, "steps=2")
    broken = train(tmp_path / "broken", photos, *words, "steps=1")
    succeed("train", f"resume={broken}", "steps=2")
    assert_same_weights(whole, broken)
    for name in ("lpips", "dists", "vgg"):
        assert metrics(whole)[0][f"gradients/generator/norm/{name}"] > 0
