import numpy as np
import pytest
from PIL import Image

from cycletrain.calibration.measure import measure_unpaired
from cycletrain.data.source import Source
from tests.calibration.support import NAMES, gaussian, response, sharpened, shoot
from tests.support import photo


def calibrated(camera, most=None):
    """On a chequerboard of tiles, so that no pixel is on both sides."""
    hr, lr = [], []
    for name in NAMES:
        image = np.atleast_3d(photo(name))[:288, :448, :1]
        for row, column in np.ndindex(3, 4):
            tile = np.ascontiguousarray(image[96 * row :, 112 * column :][:96, :112])
            side, pixels = (lr, camera(tile)) if (row + column) % 2 else (hr, tile)
            side.append(Source.holding(name, pixels, None))
    return measure_unpaired(hr, lr[:most], 2)


def error(found, true):
    return np.abs(response(found, 2) - response(true, 2)).mean()


def test_a_slanted_blur_is_taken_as_it_seems():
    kernel = gaussian(2, 0.9, 0.4)
    found = calibrated(lambda tile: shoot(tile, kernel, 2, sigma=3))
    assert error(found.kernel, kernel) < error(found.bicubic, kernel) / 3
    assert found.noise.sigma == pytest.approx(3, rel=0.3)
    assert found.variation < 0.05
    assert not found.weak


def test_a_round_blur_is_taken_for_a_camera_that_sharpens():
    found = calibrated(lambda tile: shoot(tile, sharpened(2), 2))
    assert error(found.kernel, sharpened(2)) < error(found.bicubic, sharpened(2)) / 2
    assert found.irregularity > 0.3
    assert max(found.lens_room) < 0.05


def test_bicubic_lr_is_left_at_the_safe_assumption():
    found = calibrated(lambda tile: np.array(Image.fromarray(tile[..., 0]).resize((56, 48)))[..., None])
    assert "cannot tell this camera from bicubic" in found.weak
    assert found.lens == [0] * 4
    assert error(found.kernel, found.bicubic) < 0.06
    assert found.variation == 0


def test_two_pictures_are_too_few():
    found = calibrated(lambda tile: shoot(tile, gaussian(2), 2), most=2)
    assert found.weak == "fewer than 3 LR pictures have bold edges"
    assert found.lens == [0] * 4
