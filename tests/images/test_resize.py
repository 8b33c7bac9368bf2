import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cycletrain.images.arrays import crop_to_multiple
from cycletrain.images.read import read_image
from cycletrain.images.resize import bicubic_down, bicubic_up
from tests.support import photo

SCALES = st.sampled_from([2, 3, 4, 8])


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("name", ["baby", "bird", "butterfly", "head", "woman"])
def test_lr_equals_matlabs_file(shared, scale, name):
    hr = crop_to_multiple(read_image(shared / f"data/Set5/HR/{name}.png"), scale)
    matlab = np.asarray(Image.open(shared / f"data/Set5/LR_x{scale}/{name}.png"))
    np.testing.assert_array_equal(bicubic_down(hr, scale), matlab)


def pillow_resize(values, height, width, margin_in, margin_out):
    """Pillow has MATLAB's kernel but not its borders, so it gets an image that is padded already."""
    padded = Image.fromarray(np.pad(values.astype(np.float32), [(m, m) for m in margin_in], "symmetric"))
    top, left = margin_out
    resized = padded.resize((width + 2 * left, height + 2 * top), Image.Resampling.BICUBIC)
    return np.asarray(resized)[top : top + height, left : left + width]


def assert_is_rounding_of(found, exact, peak=255):
    assert np.abs(found - exact.clip(0, peak)).max() <= 0.5 + peak * 1e-6


@given(SCALES, st.integers(1, 40), st.integers(1, 40), st.sampled_from([np.uint8, np.uint16]))
def test_any_size_shrinks_as_pillow_does_on_a_mirrored_image(scale, height, width, dtype):
    peak = np.iinfo(dtype).max
    hr = np.random.default_rng(height * width).integers(0, peak + 1, (height * scale, width * scale), dtype)
    rows = pillow_resize(hr, height, width * scale, (2 * scale, 0), (2, 0))
    rows = np.floor(rows.astype(float) + 0.5).clip(0, peak)
    expected = pillow_resize(rows, height, width, (0, 2 * scale), (0, 2))
    # Pillow's float32 can round the first pass the other way.
    assert np.abs(bicubic_down(hr[..., None], scale)[..., 0] - expected.clip(0, peak)).max() < 1.2


@given(SCALES, st.integers(1, 30), st.integers(1, 30))
def test_any_size_enlarges_as_pillow_does_on_a_mirrored_image(scale, height, width):
    lr = photo("camera")[150 : 150 + height, 230 : 230 + width]
    expected = pillow_resize(lr, height * scale, width * scale, (2, 2), (2 * scale, 2 * scale))
    assert_is_rounding_of(bicubic_up(lr[..., None], scale)[..., 0], expected)


def test_halves_round_up():
    stripes = np.tile(np.array([2, 3], np.uint8), (2, 12))[..., None]
    assert bicubic_down(stripes, 2)[0, 6, 0] == 3
