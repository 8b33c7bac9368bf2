import numpy as np
import pytest
import torch

from cycletrain.calibration.compression import UNCOMPRESSED, jpeg_quality
from cycletrain.images.pixels import to_tensor
from cycletrain.networks import CameraNoise
from tests.calibration.support import compress, gaussian, scene, shoot
from tests.support import photo


@pytest.mark.parametrize("quality", [20, 50, 75, 90])
@pytest.mark.parametrize("cropped", [0, 3])
def test_the_quality_is_read_from_the_pixels(quality, cropped):
    pixels = compress(photo("astronaut")[:160, 150:310], quality)[cropped:, 2 * cropped :]
    assert jpeg_quality(np.ascontiguousarray(pixels)) == pytest.approx(quality, abs=3)


def test_what_was_never_a_jpeg_has_none():
    shrunk = [shoot(scene(name), gaussian(2), 2) for name in ("camera", "coffee")]
    for pixels in (*shrunk, photo("checkerboard")[..., None], np.zeros((64, 64, 1), np.uint8)):
        assert jpeg_quality(pixels) == UNCOMPRESSED


@pytest.mark.parametrize("color", ["luma", "rgb"])
def test_the_noise_network_compresses_as_pillow_does_and_keeps_that_in_its_weights(color):
    pixels = np.ascontiguousarray(photo("chelsea")[100:164, 150:214])
    clean, expected = (to_tensor(each, color) for each in (pixels, compress(pixels, 30)))
    taught, loaded = (CameraNoise(clean.shape[1]).eval() for _ in range(2))
    assert not loaded(clean, 0 * clean).any()
    taught.compress_at([30])
    loaded.load_state_dict(taught.state_dict())
    error = clean + loaded(clean, 0 * clean) - expected
    assert error.abs().mean() < 0.25 * (clean - expected).abs().mean()


def test_patches_lie_anywhere_on_the_grid_of_blocks():
    noise = CameraNoise(1)
    noise.compress_at([10])
    clean = to_tensor(scene("coffee", 32), "luma").expand(64, -1, -1, -1)
    jumps = (clean + noise(clean, torch.randn_like(clean))).diff(dim=3).abs().mean((1, 2))
    assert len(jumps[:, :24].view(64, 3, 8).mean(1).argmax(1).unique()) == 8
