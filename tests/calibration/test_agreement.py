"""A few pairs move the estimate that needs none, as far as the two agree."""

import pytest
import torch

from cycletrain.calibration.agreement import is_thin_evidence, reconciled
from cycletrain.calibration.measure import measure_few_pairs, measure_pairs
from cycletrain.calibration.record import Calibration, Noise, PairFit, kernel_side
from cycletrain.data.folders import find_images
from cycletrain.images.kernels import lens_kernel, response


def camera(width, gains=(), variation=0.2):
    kernel = lens_kernel(torch.tensor([width, 0, 0, 0.1], dtype=torch.float64), 4, kernel_side(4))
    fits = [PairFit(name="pair", verdict="matches", gain=gain) for gain in gains]
    return Calibration(
        scale=4, kernel=kernel.tolist(), spread=0, variation=variation, noise=Noise(), pairs=fits
    )


def test_pairs_that_agree_are_believed():
    paired = camera(0.45, [1.05, 1.1])
    assert reconciled(paired, camera(0.4)) == paired


@pytest.mark.parametrize(("width", "gain"), [(0.9, 1.08), (0.4, 1.4)], ids=["blurrier", "more contrast"])
def test_two_pairs_that_disagree_move_the_kernel_halfway_and_are_hardly_trained_on(width, gain):
    paired, unpaired = camera(width, [gain, gain]), camera(0.4)
    found = reconciled(paired, unpaired)
    frequencies = torch.linspace(0, 1 / 8, 9, dtype=torch.float64)
    halfway = response(camera((width + 0.4) / 2).taps, frequencies)
    assert (response(found.taps, frequencies) - halfway).abs().max() < 0.08
    assert found.real_share < 0.03 < 0.2 < paired.real_share


def test_a_shift_is_believed_as_far_as_the_rest():
    found = reconciled(camera(0.4, [1.48, 1.48]).model_copy(update={"shift_x": 1.0}), camera(0.4))
    assert (found.agreement, found.shift_x) == pytest.approx((0.25, 0.25))


def test_more_pairs_are_believed_further():
    agreements = [reconciled(camera(0.8, [1.08] * count), camera(0.4)).agreement for count in (1, 2, 4, 8)]
    assert agreements == sorted(set(agreements))


def test_an_exact_camera_and_many_pairs_need_no_second_opinion():
    assert is_thin_evidence(camera(0.9, [1, 1]))
    assert not is_thin_evidence(camera(0.9, [1, 1], variation=0))
    assert not is_thin_evidence(camera(0.9, [1] * 10))


@pytest.mark.slow
def test_two_misleading_pairs_of_a_real_camera_end_near_what_all_its_pairs_say(shared):
    folder = shared / "data/cameras/sony/train"
    every = find_images(folder / "HR", folder / "LR", 4, [])
    sharp = find_images(shared / "data/T91/HR", None, 1, [])
    two, frequency = [every[3], every[5]], torch.tensor([1 / 16], dtype=torch.float64)
    true, alone, weighed = (
        float(response(found.taps, frequency))
        for found in (measure_pairs(every, 4), measure_pairs(two, 4), measure_few_pairs(two, sharp, 4))
    )
    assert abs(weighed - true) < 0.15 < 0.25 < abs(alone - true)
