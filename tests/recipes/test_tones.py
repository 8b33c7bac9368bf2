"""CycleGAN's tone curves, against scikit-image's histogram matching and the true change."""

import numpy as np
import pytest
import torch
from skimage.exposure import match_histograms

from cycletrain.recipes import ToneCurves
from cycletrain.recipes.base.tones import tones_of
from tests.support import TINY, photo, refusal, save_image, succeed, summary, tiny

CHANGES = {
    "washed out": lambda image: image * np.array([0.6, 0.55, 0.5]) + np.array([0.33, 0.28, 0.2]),
    "dark": lambda image: image**1.5 * np.array([0.7, 0.8, 1.0]),
}


def crops(count, seed):
    """Of real photos, with values from 0 to 1."""
    rng, photos = np.random.default_rng(seed), [photo(name) for name in ("astronaut", "chelsea", "coffee")]
    corners = rng.integers(0, 140, (count, 2))
    return [
        photos[place % 3][top : top + 160 : 4, left : left + 160 : 4] / 255
        for place, (top, left) in enumerate(corners)
    ]


def batch(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None].float()


def fitted(lr, hr, match="auto"):
    curves = ToneCurves(match)
    curves.fit(*([tones_of(batch(image)) for image in side] for side in (lr, hr)))
    return curves


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_the_curves_match_histograms_both_ways(change):
    lr, hr = list(map(change, crops(60, 0))), crops(60, 1)
    curves, all_lr, all_hr = fitted(lr, hr), np.concatenate(lr), np.concatenate(hr)
    assert curves.amount == 1
    for apply, source, target in ((curves.as_hr, all_lr, all_hr), (curves.as_lr, all_hr, all_lr)):
        expected = batch(match_histograms(source, target, channel_axis=2))
        assert (apply(batch(source)) - expected).abs().mean() < 2 / 255


@pytest.mark.parametrize("seed", range(5))
def test_other_scenes_and_noise_are_no_change_of_tones(seed):
    rng = np.random.default_rng(seed)
    lr = [(image + rng.normal(0, 0.05, image.shape)).clip(0, 1) for image in crops(9, seed)]
    hr = crops(9, seed + 100)
    assert fitted(lr, hr).as_hr(batch(lr[0])).equal(batch(lr[0]))
    assert not fitted(lr, hr, True).as_hr(batch(lr[0])).equal(batch(lr[0]))


def test_an_unknown_choice_is_refused(tmp_path, photos):
    words = ("recipe=cyclegan", f"data.lr={photos}", "recipe.match_tones=always")
    assert "must be auto, true or false" in refusal(*tiny(tmp_path, photos, *words))


@pytest.mark.slow
def test_cyclegan_undoes_a_change_of_colour_and_contrast(tmp_path):
    change, tested = CHANGES["washed out"], crops(6, 2)
    folders = {
        "lr": map(change, crops(40, 0)),
        "hr": crops(40, 1),
        "val_lr": map(change, tested),
        "val_hr": tested,
    }
    for key, images in folders.items():
        for place, image in enumerate(images):
            save_image(tmp_path / key / f"{place}.png", (255 * image).round().astype(np.uint8))
    words = ["recipe=cyclegan", *TINY, *(f"data.{key}={tmp_path / key}" for key in folders)]
    words += ["steps=400", "generator.depth=1", "degenerator.depth=1", "critic.width=8"]
    assert "tones are matched by 100%" in succeed("train", f"run_dir={tmp_path / 'run'}", *words).err
    assert summary(tmp_path / "run")["psnr"] > summary(tmp_path / "run")["bicubic_psnr"] + 5
