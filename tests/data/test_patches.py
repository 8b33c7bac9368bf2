from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2ycbcr

from cycletrain.data import patches
from cycletrain.data.augment import bicubic_variants, supplied_variants
from cycletrain.data.draws import Draws, draw
from cycletrain.data.patches import PatchSampler
from cycletrain.data.pool import pool_in_memory
from cycletrain.data.source import bicubic_pair
from cycletrain.images.arrays import ImagePair
from cycletrain.images.resize import bicubic_down
from tests.support import photo


def noise(height, width, channels=3, dtype=np.uint8):
    return np.random.default_rng(height + width).integers(
        0, np.iinfo(dtype).max, (height, width, channels), dtype
    )


def sampler(variants, scale=2, patch_size=4, color="rgb", **changes):
    options = {"batch_size": 64, "flip": True, "seed": 0, "device": torch.device("cpu")}
    return PatchSampler(
        pool_in_memory(variants, color), scale=scale, patch_size=patch_size, **options | changes
    )


def as_bytes(batch):
    return [
        tuple((x * 255).round().byte().permute(1, 2, 0).numpy().tobytes() for x in pair)
        for pair in zip(*batch, strict=True)
    ]


def orientations(image):
    return [np.rot90(side, turns) for side in (image, image[::-1]) for turns in range(4)]


def all_crops(lr, hr, scale, size):
    return {
        (
            lr[y : y + size, x : x + size].tobytes(),
            hr[y * scale :, x * scale :][: size * scale, : size * scale].tobytes(),
        )
        for y in range(lr.shape[0] - size + 1)
        for x in range(lr.shape[1] - size + 1)
    }


@given(st.sampled_from([2, 3, 4, 8]), st.integers(4, 7), st.integers(4, 7))
def test_every_patch_is_of_an_image_that_was_turned_and_then_degraded(scale, height, width):
    hr = noise(height * scale, width * scale)
    possible = set().union(
        *(all_crops(bicubic_down(each, scale), each, scale, 4) for each in orientations(hr))
    )
    variants = bicubic_variants([bicubic_pair("a", hr, scale)], scale, [1], turn=True)
    assert set(as_bytes(sampler(variants, scale, batch_size=2000).batch(0))) == possible


def test_horizontal_flips_mirror_left_and_right_and_do_nothing_else():
    pair = ImagePair("a", noise(5, 6), noise(10, 12))
    possible = all_crops(pair.lr, pair.hr, 2, 4) | all_crops(pair.lr[:, ::-1], pair.hr[:, ::-1], 2, 4)
    crops = sampler(supplied_variants([pair], turn=False), flip="horizontal", batch_size=500)
    assert set(as_bytes(crops.batch(0))) == possible


@pytest.mark.parametrize("flip", [False, True])
def test_supplied_pairs_turn_together_if_at_all_and_all_crops_are_equally_likely(flip):
    pairs = [ImagePair("a", noise(5, 6), noise(10, 12)), ImagePair("b", noise(4, 4), noise(8, 8))]
    possible = set()
    for pair in pairs:
        for lr, hr in list(zip(orientations(pair.lr), orientations(pair.hr), strict=True))[
            : 8 if flip else 1
        ]:
            possible |= all_crops(lr, hr, 2, 4)
    drawn = sampler(supplied_variants(pairs, turn=flip), flip=flip)
    counts = Counter(crop for step in range(60) for crop in as_bytes(drawn.batch(step)))
    assert set(counts) == possible
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01


def test_zooms_are_degraded_after_they_are_made():
    pair = bicubic_pair("a", photo("coffee"), 4)
    zoomed = list(bicubic_variants([pair], 4, [1, 0.7, 0.001], turn=False))
    assert [each.hr.shape[:2] for each in zoomed] == [(400, 600), (280, 420)]
    assert zoomed[1].hr.mean() == pytest.approx(pair.hr.mean(), abs=0.1)
    np.testing.assert_array_equal(zoomed[1].lr, bicubic_down(zoomed[1].hr, 4))


def test_a_sample_depends_on_seed_step_and_place_alone(device):
    def batch(step, **changes):
        variants = bicubic_variants([bicubic_pair("a", photo("coffee"), 2)], 2, [1], turn=True)
        return sampler(variants, **changes).batch(step)[1].cpu()

    torch.testing.assert_close(batch(7, batch_size=8, device=device), batch(7)[:8])
    assert not batch(7).equal(batch(8))
    assert not batch(7).equal(batch(7, seed=1))


def test_draws_do_not_repeat_across_seeds_steps_and_places():
    drawn = torch.cat([draw(seed, step, torch.arange(32)) for seed in range(20) for step in range(20)])
    assert len(drawn.unique()) == len(drawn)
    assert drawn.min() >= 0


@pytest.mark.parametrize("color", ["luma", "rgb"])
def test_grey_and_16_bit_images_keep_their_values_beside_colour_ones(device, color):
    images = [noise(8, 8), noise(8, 8, 1), noise(8, 8, 3, np.uint16)]
    pairs = [ImagePair("a", image[:4, :4], image) for image in images]
    drawn = sampler(supplied_variants(pairs, turn=False), color=color, flip=False, device=device).batch(0)[1]
    for image in images:
        expected = np.broadcast_to(image / np.iinfo(image.dtype).max, (8, 8, 3))
        expected = rgb2ycbcr(expected)[..., :1] / 255 if color == "luma" else expected
        assert np.abs(drawn.cpu().permute(0, 2, 3, 1).numpy() - expected).max((1, 2, 3)).min() < 1e-5


def test_images_stay_on_the_host_if_they_would_crowd_the_gpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 1000))
    monkeypatch.setattr(patches.logger, "handlers", [caplog.handler])
    assert patches._fits(torch.zeros(500, dtype=torch.uint8), torch.device("cuda"))
    assert not patches._fits(torch.zeros(501, dtype=torch.uint8), torch.device("cuda"))
    assert "do not fit on the GPU" in caplog.text


def test_half_of_the_pairs_become_negatives_together():
    variants = list(supplied_variants([ImagePair("a", noise(5, 6), noise(10, 12))], turn=False))
    plain, mixed = (sampler(variants, batch_size=1000, invert=invert).batch(3) for invert in (False, True))
    negative = (plain[0] != mixed[0]).flatten(1).any(1)
    assert 440 < negative.sum() < 560
    for before, after in zip(plain, mixed, strict=True):
        assert torch.equal(after[negative], 1 - before[negative])
        assert torch.equal(after[~negative], before[~negative])


@given(st.sampled_from([2, 3]), st.integers(1, 3))
def test_a_margin_is_the_patchs_own_surroundings_with_the_edge_repeated(scale, margin):
    lr, hr = noise(6, 5), noise(6 * scale, 5 * scale)
    possible = set()
    for small, large in zip(orientations(lr), orientations(hr), strict=True):
        padded = np.pad(large, [(margin * scale,) * 2] * 2 + [(0, 0)], "edge")
        side = (4 + 2 * margin) * scale
        for y, x in np.ndindex(small.shape[0] - 3, small.shape[1] - 3):
            possible.add(
                (small[y:, x:][:4, :4].tobytes(), padded[y * scale :, x * scale :][:side, :side].tobytes())
            )
    variants = supplied_variants([ImagePair("a", lr, hr)], turn=True)
    assert set(as_bytes(sampler(variants, scale, margin=margin, batch_size=600).batch(0))) == possible


def test_drawn_numbers_are_normal_independent_and_a_function_of_their_place():
    draws = Draws(7, 3, torch.arange(8))
    values = draws.normal("a", 1000)
    assert scipy.stats.kstest(values.flatten(), "norm").pvalue > 0.01
    assert values[5:].equal(Draws(7, torch.tensor(3), torch.arange(5, 8)).normal("a", 1000))
    others = [draws, draws.within("b"), Draws(8, 3, draws.places), Draws(7, 4, draws.places)]
    rows = torch.cat([draws.normal("b", 1000), *(each.normal("a", 1000) for each in others)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.13


@pytest.mark.parametrize("margin", [0, 3])
def test_the_pixels_that_are_read_ahead_are_the_next_batch(margin):
    pairs = [bicubic_pair("a", noise(40, 60), 2), bicubic_pair("b", noise(24, 10), 2)]
    pool, spans = pool_in_memory(bicubic_variants(pairs, 2, [1], turn=True), "rgb"), []
    # Each pixel holds its own place in the pool.
    places = torch.arange(len(pool.pixels), dtype=torch.int16)[:, None]
    pool = pool._replace(pixels=places, read_ahead=lambda *span: spans.append(span))
    crops = PatchSampler(
        pool, scale=2, patch_size=4, batch_size=64, flip=True, seed=0, device=places.device, margin=margin
    )
    crops.seek(6)
    asked = spans.copy()
    used = [(crop * 65535).round() for side in crops.batch(7) for crop in side]
    assert asked == [(crop.min(), crop.max()) for crop in used]
