"""The fast ways to survey and compare images give what the plain ways would."""

import numpy as np
import pytest
from PIL import Image

from cycletrain.data import landmarks, scenes
from cycletrain.data.survey import _facts_of


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize("height", [1, 255, 256, 385, 1357])
def test_an_rgb_file_has_the_facts_of_its_whole_array(tmp_path, height):
    image = Image.fromarray(noise(height, 121, 3))
    image.save(tmp_path / "rgb.png")
    image.convert("RGBA").save(tmp_path / "rgba.png")  # With alpha, it is read as an array.
    assert _facts_of(tmp_path / "rgb.png") == _facts_of(tmp_path / "rgba.png")._replace(kind="8-bit RGB")


def test_landmarks_do_not_depend_on_the_bands(monkeypatch):
    grey = noise(200, 150)
    whole = landmarks.landmarks_of(grey)
    monkeypatch.setattr(landmarks, "_PIXELS_PER_BAND", 1)
    assert len(whole) == 64
    assert landmarks.landmarks_of(grey).tobytes() == whole.tobytes()


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 5), (4, 3)])
def test_resizing_many_boxes_at_once_matches_pillow(rows, columns):
    images, random = noise(300, 16, 16), np.random.default_rng(0)
    # In sixths of a pixel, so that many edges fall on a pixel's centre.
    boxes = np.sort([random.choice(97, 2, replace=False) for _ in range(600)]).reshape(-1, 2, 2) / 6
    resized = scenes._box_resized(images, boxes, rows, columns)
    for image, ((top, bottom), (left, right)), ours in zip(images, boxes, resized, strict=True):
        expected = Image.fromarray(image.astype(np.float32)).resize(
            (columns, rows), Image.Resampling.BOX, (left, top, right, bottom)
        )
        np.testing.assert_array_max_ulp(ours, np.asarray(expected), 1)
