import kornia
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity
from torchmetrics.functional.image import peak_signal_noise_ratio

from cycletrain.errors import Refusal
from cycletrain.images.similarity import psnr
from cycletrain.losses import L1, Charbonnier, SSIMLoss
from tests.recipes import reference
from tests.support import photo_tensor

ORACLES = [
    (L1(), reference.l1),
    (Charbonnier(), lambda a, b: torch.hypot(a - b, torch.tensor(1e-3, dtype=a.dtype)).mean()),
    (Charbonnier(1.0), lambda a, b: kornia.losses.charbonnier_loss(a, b, "mean") + 1),
    (SSIMLoss(), lambda a, b: 1 - reference.ssim(a, b)),
]
LOSSES = [L1(), Charbonnier(), SSIMLoss()]


def noisy_photo(dtype=torch.float32):
    target = photo_tensor(dtype=dtype)
    return target + 0.02 * torch.randn_like(target), target


def value_and_gradient(loss, prediction, target):
    prediction = prediction.detach().requires_grad_()
    value = loss(prediction, target)
    return value, torch.autograd.grad(value, prediction)[0]


@given(st.integers(11, 40), st.integers(11, 40), st.sampled_from([1, 3]), st.floats(0, 0.5))
def test_ssim_is_scikit_images(height, width, channels, noise):
    target = photo_tensor(dtype=torch.float64)[:1, :channels, :height, :width]
    prediction = target + noise * torch.randn_like(target)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}
    expected = structural_similarity(prediction[0].numpy(), target[0].numpy(), **options)
    assert 1 - SSIMLoss()(prediction, target).item() == pytest.approx(expected, abs=1e-10)


def test_ssim_is_kornias_without_padding():
    def kornias(a, b):
        return 1 - kornia.metrics.ssim(a, b, 11, padding="valid").mean()

    images = noisy_photo(torch.float64)
    expected = value_and_gradient(kornias, *images)
    torch.testing.assert_close(value_and_gradient(SSIMLoss(), *images), expected, rtol=1e-4, atol=1e-8)


def test_training_psnr_is_torchmetrics_per_image():
    prediction, target = noisy_photo()
    prediction[0] += 0.1
    expected = peak_signal_noise_ratio(prediction, target, data_range=1.0, dim=(1, 2, 3))
    torch.testing.assert_close(psnr(prediction, target), expected)


@pytest.mark.parametrize(("loss", "oracle"), ORACLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_value_and_gradient_hold_under_autocast_and_tf32(device, loss, oracle, dtype):
    prediction, target = (image.to(dtype) for image in noisy_photo())
    value, gradient = value_and_gradient(oracle, prediction.double(), target.double())
    prediction = prediction.to(device).requires_grad_()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            found = loss(prediction, target.to(device))
            (found * 65536).backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(value.item(), abs=2e-5)
    error = (prediction.grad.cpu().double() / 65536 - gradient).norm() / gradient.norm()
    assert error < max(torch.finfo(dtype).eps, 3e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_first_and_second_derivatives(loss):
    images = [torch.rand(1, 1, 12, 13, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(loss, images)
    assert torch.autograd.gradgradcheck(loss, images, fast_mode=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_equal_flat_images_have_a_finite_gradient(loss):
    value, gradient = value_and_gradient(loss, torch.zeros(1, 1, 11, 11), torch.zeros(1, 1, 11, 11))
    assert value.item() == pytest.approx(0, abs=1.1e-3)
    assert gradient.isfinite().all()


@pytest.mark.parametrize("loss", LOSSES)
def test_shapes_that_would_broadcast_are_refused(loss):
    with pytest.raises(Refusal, match=r"\(1, 1, 16, 16\), but the target \(1, 3, 16, 16\)"):
        loss(torch.zeros(1, 1, 16, 16), torch.zeros(1, 3, 16, 16))


def test_ssim_refuses_an_image_smaller_than_its_window():
    with pytest.raises(Refusal, match="needs 11 pixels a side, but the image is 16x10"):
        SSIMLoss()(torch.zeros(1, 1, 10, 16), torch.zeros(1, 1, 10, 16))
