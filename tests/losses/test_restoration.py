"""The losses of other trainers' runs, as far as they need no pretrained network."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from skimage.color import rgb2ycbcr
from torchmetrics.functional.image import multiscale_structural_similarity_index_measure

from cycletrain.errors import Refusal
from cycletrain.losses import L1, LDL, ColorLoss, FocalFrequency, MSSSIMLoss, Sharpened, VGGFeatures
from tests.losses.support import assert_same_loss, assert_sound, pair, term, value_and_gradient
from tests.support import NARROW, assert_same_updates, metrics, refusal, summary, tiny, train

GAN = (*NARROW, "recipe=adversarial", "critic.width=4", "scale=2", "patch_size=14", "log_every=1")
TERMS = {
    "ms_ssim": ("MSSSIMLoss,padded:true",),
    "frequency": ("FocalFrequency",),
    "colour": ("ColorLoss",),
    "sharp": ("Sharpened,loss:{_target_:cycletrain.losses.L1}",),
    "ldl": ("LDL", "with_average"),
}
EXPONENTS = torch.tensor([0.0448, 0.2856, 0.3001, 0.2363, 0.1333], dtype=torch.float64)


def plain_ms_ssim(a, b, exponents, padding):
    bell = torch.signal.windows.gaussian(11, std=1.5, dtype=torch.float64)
    window = torch.outer(bell, bell)[None, None] / bell.sum() ** 2
    a, b, result = a.flatten(0, 1)[:, None], b.flatten(0, 1)[:, None], 1
    for level, exponent in enumerate(exponents):
        x, y, xx, yy, xy = (F.conv2d(image, window, padding=padding) for image in (a, b, a * a, b * b, a * b))
        similarity = (2 * (xy - x * y) + 9e-4) / (xx - x * x + yy - y * y + 9e-4)
        if level == len(exponents) - 1:
            similarity = similarity * (2 * x * y + 1e-4) / (x * x + y * y + 1e-4)
        else:
            a, b = F.avg_pool2d(a, 2), F.avg_pool2d(b, 2)
        result = result * similarity.mean((1, 2, 3)) ** exponent
    return 1 - result.mean()


@pytest.mark.parametrize(("levels", "padded", "side"), [(5, False, 176), (5, True, 37), (2, False, 23)])
def test_ms_ssim_equals_the_papers_formula(levels, padded, side):
    exponents = EXPONENTS[:levels] * EXPONENTS.sum() / EXPONENTS[:levels].sum()
    assert_same_loss(
        MSSSIMLoss(levels, padded),
        lambda a, b: plain_ms_ssim(a, b, exponents, 5 * padded),
        *(images.double() for images in pair(side, 1 if side > 100 else 3)),
        tolerance=1e-9,
    )


def test_ms_ssim_equals_torchmetrics():
    images = pair(176, 1)
    expected = multiscale_structural_similarity_index_measure(*images, data_range=1.0)
    assert 1 - float(MSSSIMLoss()(*images)) == pytest.approx(float(expected), abs=1e-4)


def test_ms_ssim_leads_out_of_negative_similarity():
    _, target = pair(44)
    loss = MSSSIMLoss(levels=3)
    value, gradient = value_and_gradient(loss, 1 - target, target)
    assert 0.99 < value < 1
    assert loss(1 - target - gradient / gradient.norm(), target) < value


@pytest.mark.parametrize(("alpha", "pieces", "logarithm"), [(1, 1, False), (2, 2, True), (0, 3, False)])
def test_focal_frequency_equals_numpys_transform(alpha, pieces, logarithm):
    prediction, target = (images[..., :12].double() for images in pair(18))
    errors = (prediction - target).flatten(0, 1).numpy()
    values, slopes = [], np.zeros_like(errors)
    height, width = 18 // pieces, 12 // pieces
    for plane, row, column in np.ndindex(len(errors), pieces, pieces):
        place = np.s_[plane, row * height : (row + 1) * height, column * width : (column + 1) * width]
        spectrum = np.fft.fft2(errors[place], norm="ortho")
        weight = np.log(abs(spectrum) ** alpha + 1) if logarithm else abs(spectrum) ** alpha
        weight /= weight.max()
        values.append(weight * abs(spectrum) ** 2)
        slopes[place] = 2 * np.fft.ifft2(weight * spectrum, norm="ortho").real / errors.size
    value, gradient = value_and_gradient(FocalFrequency(alpha, pieces, logarithm), prediction, target)
    assert float(value) == pytest.approx(np.mean(values), rel=1e-9)
    np.testing.assert_allclose(gradient.flatten(0, 1), slopes, atol=1e-12)


@pytest.mark.parametrize(
    ("criterion", "penalty"),
    [("l1", np.abs), ("l2", np.square), ("charbonnier", lambda error: np.hypot(error, 1e-6))],
)
def test_the_colour_loss_is_of_scikit_images_chroma(criterion, penalty):
    images = [batch.double() for batch in pair(16)]
    ours, theirs = (rgb2ycbcr(batch.numpy(), channel_axis=1)[:, 1:] / 255 for batch in images)
    expected = penalty((ours - theirs).reshape(2, 2, 4, 4, 4, 4).mean((3, 5))).mean()
    assert float(ColorLoss(criterion)(*images)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "least", "colors"),
    [
        (MSSSIMLoss(levels=2), 22, (1, 3)),
        (MSSSIMLoss(padded=True), 16, (1, 3)),
        (FocalFrequency(), 1, (1, 3)),
        (ColorLoss("charbonnier"), 4, (3,)),
        (Sharpened(L1()), 26, (1, 3)),
        (lambda prediction, target: LDL()(prediction, target, target), 4, (1, 3)),
    ],
)
def test_they_are_finite_split_evenly_ignore_autocast_and_refuse_small_images(loss, least, colors):
    assert_sound(loss, least, colors)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: VGGFeatures({"conv5_4": 1}, "vgg16"), "'conv5_4', but must be one of conv1_1"),
        (lambda: VGGFeatures(["conv5_4"]), "must map names to weights"),
        (lambda: VGGFeatures({"conv5_4": 0}), "no weight above 0"),
        (lambda: VGGFeatures({"conv5_4": -1}), "layers.conv5_4 is -1"),
        (lambda: VGGFeatures(network="vgg19_bn"), "network is 'vgg19_bn'"),
        (lambda: VGGFeatures(criterion="fro"), "criterion is 'fro'"),
        (lambda: VGGFeatures(feature_weight=0), "both 0"),
        (lambda: VGGFeatures(normalize="no"), "true or false"),
        (lambda: VGGFeatures(weights="missing.pth"), "is no file"),
        (lambda: MSSSIMLoss(levels=6), "at most 5"),
        (lambda: MSSSIMLoss()(*pair(128)), "fewer levels or padded=true"),
        (lambda: LDL(window=4), "must be odd"),
        (lambda: LDL()(*pair(8)), "of: with_average"),
        (lambda: FocalFrequency(patch_factor=3)(*pair(8)), "does not divide"),
        (lambda: FocalFrequency()(torch.ones(2, 1), torch.ones(2, 1)), "luma or RGB images"),
        (lambda: ColorLoss()(*pair(8, 1)), "Set color=rgb"),
        (lambda: Sharpened("l1"), "must be a loss"),
    ],
)
def test_mistakes_are_refused(attempt, message):
    with pytest.raises(Refusal, match=message):
        attempt()


def test_a_file_of_other_weights_is_refused(tmp_path):
    save_file({"features.0.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(Refusal, match="does not hold VGG19's weights"):
        VGGFeatures(weights=tmp_path / "other.safetensors")


def test_ldl_needs_a_moving_average(tmp_path, photos):
    words = tiny(tmp_path / "run", photos, *GAN, term("ldl", *TERMS["ldl"]), "ema_decay=null")
    assert "Set ema_decay" in refusal(*words)


@pytest.mark.slow
def test_runs_agree_under_accumulate_and_when_captured(tmp_path, photos, request):
    words = (*GAN, *(term(name, *spec) for name, spec in TERMS.items()), "steps=5", "precision=fp32")
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    split = train(tmp_path / "split", photos, *words, "fast=false", "accumulate=2")
    assert_same_updates(split, plain, 0.02)
    for name in TERMS:
        key = f"train/generator/{name}"
        assert metrics(split)[0][key] == pytest.approx(metrics(plain)[0][key], rel=1e-4)
        assert metrics(plain)[0][f"gradients/generator/norm/{name}"] > 0
    request.getfixturevalue("gpu")
    captured = train(tmp_path / "captured", photos, *words)
    assert summary(captured)["captured"]
    assert_same_updates(captured, plain, 0.05)


def test_a_run_in_luma_and_bf16_skips_no_step(tmp_path, photos):
    words = [term(name, *spec) for name, spec in TERMS.items() if name != "colour"]
    run = train(tmp_path, photos, *GAN, *words, "color=luma", "precision=bf16", "steps=2")
    assert summary(run)["skipped_steps"] == 0
