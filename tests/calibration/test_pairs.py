import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cycletrain.calibration.correction import corrected
from cycletrain.calibration.measure import measure_pairs
from cycletrain.calibration.words import cautions
from cycletrain.data.folders import find_images
from cycletrain.data.source import Source
from tests.calibration.support import NAMES, gaussian, pairs, response, scene, sharpened, shoot

SHIFTS = [(1.3, -0.6), (-1.3, 0.6), (0.4, 2.2), (-0.4, -2.2)]
GAINS, OFFSETS = [0.8, 0.9, 1.0, 0.7], [20, -3, 0, 35]


@pytest.mark.parametrize(("scale", "shape"), [(2, gaussian), (3, sharpened), (4, gaussian), (4, sharpened)])
def test_misalignment_and_tones_are_taken_for_neither_blur_nor_noise(scale, shape):
    kernel = shape(scale)
    found = measure_pairs(pairs(kernel, scale, shift=SHIFTS, gain=GAINS, offset=OFFSETS, sigma=1), scale)
    assert np.array([(each.shift_y, each.shift_x) for each in found.pairs]) == pytest.approx(
        np.array(SHIFTS), abs=0.15
    )
    assert [each.gain for each in found.pairs] == pytest.approx(GAINS, abs=0.02)
    assert [each.offset for each in found.pairs] == pytest.approx(OFFSETS, abs=2.5)
    assert np.abs(response(found.kernel, scale) - response(kernel, scale)).max() < 0.08
    assert found.noise.sigma == pytest.approx(1.04, abs=0.15)
    assert found.variation < 0.05
    assert found.symmetric == (shape is sharpened)
    assert not found.jpeg
    assert not cautions(found)


@settings(max_examples=6)
@given(st.floats(-30, 30), st.floats(-30, 30))
def test_a_pair_may_lie_many_pixels_off(down, across):
    fits = measure_pairs(pairs(gaussian(4), 4, NAMES[:2], shift=[(down, across), (0, 0)]), 4).pairs
    apart = fits[0].shift_y - fits[1].shift_y, fits[0].shift_x - fits[1].shift_x
    assert apart == pytest.approx((down, across), abs=0.2)


def test_binned_pixels_are_one_exact_kernel():
    box = np.pad(np.full((4, 4), 1 / 16), 12)
    found = measure_pairs(pairs(box, 4, NAMES[:2]), 4)
    assert np.abs(response(found.kernel, 4) - response(box, 4)).max() < 0.03
    assert found.variation < 0.02


def test_a_shift_that_all_pairs_share_is_the_cameras():
    found = measure_pairs(pairs(gaussian(4), 4, shift=(0, 1)), 4)
    moved = np.roll(gaussian(4), -1, axis=1)
    assert np.abs(response(found.kernel, 4) - response(moved, 4)).max() < 0.08


def test_noise_that_grows_with_the_light_is_measured_at_both_ends():
    noise = measure_pairs(pairs(gaussian(2), 2, sigma=lambda level: (1 + 24 * level / 255) ** 0.5), 2).noise
    assert (noise.black, noise.white) == pytest.approx((1, 5), abs=0.5)


def test_a_blur_that_differs_between_photos_has_a_spread():
    widths = [0.8, 1.2, 0.9, 1.1]
    sources = [pairs(gaussian(4, 0.55 * w, 0.55 * w), 4, [n])[0] for w, n in zip(widths, NAMES, strict=True)]
    found = measure_pairs(sources, 4)
    assert found.spread == pytest.approx(np.log(widths).std(), rel=0.35)
    assert np.argsort([each.width for each in found.pairs]).tolist() == np.argsort(widths).tolist()
    assert found.irregularity == 1


@pytest.mark.parametrize("spoil", [np.fliplr, np.rot90, lambda _: pairs(gaussian(4), 4)[3].load()[1]])
def test_a_pair_that_does_not_match_is_named_and_changes_nothing(spoil):
    good = pairs(gaussian(4), 4, NAMES[:3])
    hr, lr = good[0].load()
    found = measure_pairs([*good, Source.holding("odd", hr, np.ascontiguousarray(spoil(lr)))], 4)
    assert [each.verdict for each in found.pairs] == [*["matches"] * 3, "mismatch"]
    assert "1 of 4 pairs do not match, and are left out: odd." in cautions(found)[0]
    assert found.kernel == measure_pairs(good, 4).kernel


@pytest.mark.parametrize("side", [16, 240])
def test_pictures_with_nothing_in_them_leave_the_blur_bicubic(side):
    sky = np.full((side, side, 1), 140, np.uint8)
    found = measure_pairs([Source.holding("sky", sky, shoot(sky, gaussian(4), 4, sigma=2))], 4)
    assert found.taps == pytest.approx(found.bicubic, abs=1e-9)
    assert "The evidence is weak" in cautions(found)[0]


def test_a_corrected_pair_is_what_a_steady_camera_would_have_shot():
    sources = pairs(gaussian(4), 4, shift=[(5.3, -0.6), (-5.3, 0.6)], gain=0.8, offset=9, names=NAMES[2:])
    found = measure_pairs(sources, 4)
    hr, lr = corrected(*sources[0].load(), found.pairs[0], found)
    assert hr.shape[:2] == (4 * lr.shape[0], 4 * lr.shape[1]) != scene("chelsea").shape[:2]
    assert np.abs(lr / 257 - shoot(hr, gaussian(4), 4))[4:-4, 4:-4].mean() < 0.7


@pytest.mark.parametrize("camera", ["canon", "sony"])
@pytest.mark.slow
def test_real_cameras_match_have_little_noise_and_are_irregular(shared, camera):
    folder = shared / "data/cameras" / camera / "train"
    found = measure_pairs(find_images(folder / "HR", folder / "LR", 4, [])[:4], 4)
    assert not cautions(found)
    assert 0.3 < found.noise.sigma < 1.3
    assert found.irregularity == 1
