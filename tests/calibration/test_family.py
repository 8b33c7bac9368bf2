import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F

from cycletrain.calibration.family import Family, departures
from cycletrain.calibration.record import Calibration, Noise
from cycletrain.data.draws import Draws
from tests.calibration.support import gaussian
from tests.support import photo_tensor


def camera(variation):
    kernel = gaussian(2, 0.6, 0.6).tolist()
    return Calibration(scale=2, kernel=kernel, spread=0, variation=variation, noise=Noise())


def test_the_kernels_keep_the_brightness_and_lie_on_both_sides_of_the_measured_one():
    changes = departures(camera(0.2))
    assert changes.sum((1, 2)).abs().max() < 1e-9
    assert 0.35 < (changes[:, 7, 7] > 0).double().mean() < 0.65


@pytest.mark.parametrize("variation", [0.05, 0.2])
def test_each_patch_follows_the_definition(variation):
    hr, draws, amount = photo_tensor(dtype=torch.float64), Draws(0, 3, torch.arange(2)), variation / 0.2

    def blurred(image, kernel):
        return scipy.ndimage.correlate(image, kernel[None])[:, 1::2, 1::2][:, 3:-3, 3:-3]

    usual = np.stack([blurred(each, gaussian(2)) for each in hr.numpy()])
    lr, target = Family(camera(variation)).double()(torch.from_numpy(usual), hr, 3, draws)

    lens = gaussian(2, 0.5, 0.5)[4:-4, 4:-4]
    lens /= lens.sum()
    for place, (member, bleed, contrast) in enumerate(draws.uniform("camera", 3).tolist()):
        image = hr[place].numpy()
        expected = usual[place] + blurred(image, departures(camera(variation))[int(128 * member)].numpy())
        expected += amount * 1.2 * bleed * (blurred(image**2, lens) ** 0.5 - blurred(image, lens))
        expected += amount * (0.2 * contrast - 0.02) * (expected - expected.mean((1, 2), keepdims=True))
        assert lr[place].numpy() == pytest.approx(expected, abs=1e-6)
    enlarged = F.interpolate(lr, scale_factor=2, mode="bicubic")
    torch.testing.assert_close(target, (1 - amount / 5) * hr[..., 6:-6, 6:-6] + amount / 5 * enlarged)
