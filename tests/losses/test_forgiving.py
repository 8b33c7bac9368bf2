import numpy as np
import pytest
import scipy.ndimage
import torch

from cycletrain.losses import L1, FlatNoiseLoss, ForgivingL1, NoiseLoss
from tests.support import photo_tensor


def scipys(function, images, *arguments, **options):
    return torch.from_numpy(function(images.numpy(), *arguments, mode="nearest", **options))


@pytest.fixture
def soft():
    return scipys(scipy.ndimage.gaussian_filter, photo_tensor(dtype=torch.float64), (0, 0, 1, 1))


def test_a_shift_a_gain_and_an_offset_are_forgiven_and_a_blur_is_not(soft):
    moved = 1.2 * scipys(scipy.ndimage.shift, soft, (0, 0, 0.3, -0.2)) - 0.05
    assert ForgivingL1()(soft, moved) < 0.1 * L1()(soft, moved)
    softer = scipys(scipy.ndimage.gaussian_filter, soft, (0, 0, 1, 1))
    assert ForgivingL1()(soft, softer) > 0.8 * L1()(soft, softer)


def test_it_is_what_least_squares_leaves():
    prediction, target = torch.rand(2, 1, 1, 20, 20, dtype=torch.float64)
    padded = np.pad(prediction[0, 0].numpy(), 1, "edge")
    causes = [each[1:-1, 1:-1].ravel() for each in (padded, *np.gradient(padded), np.ones_like(padded))]
    causes, residual = np.stack(causes, 1), (prediction - target).numpy().ravel()
    left = residual - causes @ np.linalg.lstsq(causes, residual)[0]
    assert ForgivingL1()(prediction, target).item() == pytest.approx(np.abs(left).mean(), rel=1e-3)


def test_a_flat_patch_has_a_finite_gradient():
    flat = torch.zeros(2, 1, 8, 8, requires_grad=True)
    assert torch.autograd.grad(ForgivingL1()(flat, torch.rand(2, 1, 8, 8)), flat)[0].isfinite().all()


@pytest.mark.parametrize(("loss", "right"), [(FlatNoiseLoss(), True), (NoiseLoss(), False)])
def test_misalignment_is_not_taken_for_noise(soft, loss, right):
    clean = soft[:, :1]
    real = scipys(scipy.ndimage.shift, clean, (0, 0, 0.5, 0.5)) + torch.randn_like(clean) / 255
    white = torch.randn_like(clean) / 255
    best = min(np.arange(0.5, 5, 0.1), key=lambda sigma: loss(clean + sigma * white, real, clean))
    assert (best == pytest.approx(1, abs=0.25)) == right
