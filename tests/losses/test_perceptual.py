"""On a network that is really downloaded. CI runs these where timm is installed."""

import importlib.util
import shutil

import pytest
import torch
import torch.nn.functional as F

from cycletrain.errors import Refusal
from cycletrain.losses import Perceptual
from tests.support import (
    assert_same_updates,
    assert_same_weights,
    metrics,
    photo_tensor,
    refusal,
    succeed,
    summary,
    tiny,
    train,
)

HAS_TIMM = importlib.util.find_spec("timm") is not None
needs_timm = pytest.mark.skipif(not HAS_TIMM, reason="needs the perceptual extra")
WORDS = ("recipe=adversarial", "losses.generator.perceptual.weight=0.1", "critic.width=4", "scale=2")


@pytest.mark.skipif(HAS_TIMM, reason="timm is installed")
def test_without_the_extra_the_refusal_says_how_to_get_it(tmp_path, photos):
    assert "pip install '.[perceptual]'" in refusal(*tiny(tmp_path, photos, *WORDS))


@needs_timm
def test_it_equals_the_distance_in_torchvisions_resnet_with_the_hubs_weights():
    import torchvision
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    net = torchvision.models.resnet18().eval()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    def features(images):
        stem = net.relu(net.bn1(net.conv1(normalise(images))))
        first = net.layer1(net.maxpool(stem))
        return stem, first, net.layer2(first)

    sharp = photo_tensor(side=64)
    blurred = F.avg_pool2d(sharp, 3, 1, 1, count_include_pad=False).requires_grad_()
    pairs = zip(features(blurred), features(sharp), strict=True)
    expected = sum((2 - 2 * F.cosine_similarity(a, b)).mean() for a, b in pairs) / 3
    with torch.autocast("cpu", torch.bfloat16):
        found = Perceptual(layers=[0, 1, 2]).train()(blurred, sharp)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each, blurred) for each in (found, expected)))


@needs_timm
def test_a_local_file_stands_in_for_the_hub(tmp_path):
    from huggingface_hub import hf_hub_download

    file = shutil.copy(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), tmp_path)
    images = photo_tensor()[:, :1], photo_tensor("chelsea")[:, :1]
    assert Perceptual(weights=file)(*images) == Perceptual()(*images) > 0


@needs_timm
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "local-dir:folder"}, "timm's own names"),
        ({"weights": "model.pth"}, "must be a .safetensors file"),
        ({"weights": "missing.safetensors"}, "cannot be loaded"),
        ({"layers": [9]}, "cannot be loaded"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(Refusal, match=message):
        Perceptual(**arguments)


@needs_timm
def test_a_run_with_it_resumes_exactly_and_without_trust(tmp_path, photos):
    words = (*WORDS, *(f"optim.{role}.schedule.shape=constant" for role in ("generator", "critic")))
    whole, broken = (
        train(tmp_path / "whole", photos, *words),
        train(tmp_path / "broken", photos, *words, "steps=2"),
    )
    succeed("train", f"resume={broken}", "steps=4")
    assert_same_weights(whole, broken)
    assert metrics(whole)[0]["gradients/generator/norm/perceptual"] > 0


@needs_timm
def test_on_vgg_it_equals_the_distance_in_torchvisions_layers():
    import torchvision
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    net = torch.nn.ModuleDict(
        {"features": torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])}
    )
    net.load_state_dict(load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")), strict=False)
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    sharp = photo_tensor(side=32)
    blurred = F.avg_pool2d(sharp, 3, 1, 1, count_include_pad=False).requires_grad_()
    # Up to the last ReLU before each pooling.
    pairs = [[net.features[:end](normalise(each)) for each in (blurred, sharp)] for end in (4, 9, 16, 23, 30)]
    expected = sum((2 - 2 * F.cosine_similarity(a, b)).mean() for a, b in pairs) / 5
    loss = Perceptual("vgg16.tv_in1k", layers=[0, 1, 2, 3, 4])
    torch.testing.assert_close(found := loss(blurred, sharp), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each, blurred) for each in (found, expected)))
    assert sum(each.numel() for each in loss.parameters()) < 15e6  # Checkpoints need no classifier.


@needs_timm
def test_the_gpu_preset_trains_at_a_tiny_size_on_the_cpu_and_captured(tmp_path, photos, request):
    words = ["experiment=texture_gpu", "generator={width:8,depth:1,growth:4}", "critic={width:4,depth:1}"]
    words += ["batch_size=2", "patch_size=8", "steps=5", "precision=fp32", "shares_every=4", "log_every=1"]
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    first = metrics(plain)[0]
    norms = [first[f"gradients/generator/norm/{term}"] for term in ("pixel", "perceptual", "adversarial")]
    assert [norm / sum(norms) for norm in norms] == pytest.approx([0.3, 0.5, 0.2], rel=0.1)
    request.getfixturevalue("gpu")
    captured = train(tmp_path / "captured", photos, *words)
    assert summary(captured)["captured"]
    assert_same_updates(captured, plain, 0.05)
