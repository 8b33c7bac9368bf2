import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cycletrain.errors import Refusal
from cycletrain.losses import GridLoss, TextureLoss
from tests.support import photo, photo_tensor


def grass(top=0, side=96):
    return torch.from_numpy(photo("grass")[top : top + side, :side] / 255)[None, None]


def test_the_texture_loss_equals_scipys_filters():
    def amounts(image, window):
        found = []
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
            for behind, centre, gain in ((0, -1, 1), (1, -2, 0.6)):
                kernel = np.zeros((3, 3))
                kernel[1 + down, 1 + across], kernel[1, 1], kernel[1 - down, 1 - across] = 1, centre, behind
                size = abs(ndimage.correlate(image, kernel * gain / np.hypot(down, across)))[1:-1, 1:-1]
                windows = np.lib.stride_tricks.sliding_window_view(size, (window, window))
                found.append(windows[:: window // 2, :: window // 2].mean((2, 3)))
        return np.array(found)

    a, b = (photo_tensor(name, dtype=torch.float64)[:1] for name in ("astronaut", "chelsea"))
    expected = []
    for shrink, contrast in ((1, 1.44), (2, 1.2), (4, 1)):
        side = 48 // shrink
        ours, theirs = (
            amounts(each.numpy().reshape(3, side, shrink, side, shrink).mean((0, 2, 4)), 8 // shrink)
            for each in (a, b)
        )
        expected.append(np.mean(np.log((ours + 0.007) / (contrast * theirs + 0.007)) ** 2))
    assert float(TextureLoss(1.44)(a, b)) == pytest.approx(np.mean(expected))
    assert TextureLoss(1.44, scale=2)(a, b) == TextureLoss()(a, b) != TextureLoss(1.44, scale=3)(a, b)


def test_other_grass_is_nearer_to_grass_than_its_own_blur_is():
    blurred = F.avg_pool2d(grass(), 5, 1, 2, count_include_pad=False)
    assert F.l1_loss(blurred, grass()) < F.l1_loss(grass(200), grass())
    assert TextureLoss()(blurred, grass()) > 2 * TextureLoss()(grass(200), grass()) > 0


@given(st.sampled_from([2, 3, 4, 8]), st.integers(0, 2**31), st.booleans())
def test_the_grid_loss_sees_a_fixed_pattern_and_noise_that_favours_some_places(scale, seed, fixed):
    draws = torch.Generator().manual_seed(seed)
    noise = 0.02 * torch.randn(1, 1, 32 * scale, 32 * scale, generator=draws)
    places = torch.zeros(scale, scale)
    places[seed % scale, 0] = 1
    places = places.repeat(1, 1, 32, 32)
    grid = 0.02 * places if fixed else noise * places
    assert GridLoss(scale)(0.5 + grid) > 2 * GridLoss(scale)(0.5 + noise)


def test_flat_images_give_finite_gradients_and_small_ones_are_refused():
    flat = torch.full((2, 3, 24, 27), 0.5, requires_grad=True)
    loss = TextureLoss()(flat, flat.detach()) + GridLoss(4)(flat)
    assert loss == 0 and not torch.autograd.grad(loss, flat)[0].any()
    with pytest.raises(Refusal, match="needs 16 pixels a side"):
        TextureLoss()(flat[..., :15], flat[..., :15])
    with pytest.raises(Refusal, match="contrast is 0"):
        TextureLoss(0)
