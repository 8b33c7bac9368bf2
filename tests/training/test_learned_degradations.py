"""few_pairs and unpaired, as commands: what they learn, and which folders they need."""

import shutil

import numpy as np
import pytest
import scipy.ndimage
import torch
from PIL import Image

from cycletrain.evaluation.kernel import kernel_plot
from cycletrain.networks import ConvDegenerator, LinearDegenerator
from cycletrain.runs.weights import read_model
from tests.support import metrics, photo, refusal, save_image, succeed, summary, tiny, train, wandb_history

Y, X = np.mgrid[:14, :14] - 6.5
SLANTED = np.exp(-((X + Y) ** 2 / 1.8**2 + (X - Y) ** 2 / 0.8**2) / 4)
SLANTED /= SLANTED.sum()
SMALL = ("scale=2", "generator.width=4", "generator.depth=1", "batch_size=8", "compile=false")


def photograph(hr, kernel, sigma, seed):
    blurred = scipy.ndimage.correlate(hr.astype(float), kernel, mode="mirror", origin=-1)[::2, ::2]
    return (
        (blurred + np.random.default_rng(seed).normal(0, sigma, blurred.shape))
        .round()
        .clip(0, 255)
        .astype(np.uint8)
    )


def write_pairs(folder, kernel, sigma, side):
    for seed, name in enumerate(("astronaut", "chelsea")):
        hr = photo(name)[:side, 100 : 100 + side, 1]
        save_image(folder / "hr" / f"{name}.png", hr)
        save_image(folder / "lr" / f"{name}.png", photograph(hr, kernel, sigma, seed))
    return f"data.hr={folder / 'hr'}", f"data.lr={folder / 'lr'}"


def learned_kernel(run):
    return read_model(run)["degenerator"].rebuild(trust=False).kernel.detach().numpy()


@pytest.mark.slow
def test_two_pairs_give_away_a_lopsided_blur_and_its_noise(tmp_path, photos):
    lopsided = np.roll(SLANTED, 1, axis=1)
    words = ("recipe=few_pairs", *write_pairs(tmp_path, lopsided, 3, 200), f"data.extra_hr={photos}")
    run = tmp_path / "run"
    words += ("color=luma", "steps=200", "wandb.mode=offline", "wandb.log_images=true")
    said = succeed(*tiny(run, photos, *SMALL, *words)).err
    assert "the last 20% of each is held out" in said
    assert "because they show a validation scene (1): astronaut" in said
    assert "Training on 2 images and 3 extra HR" in said
    assert np.linalg.norm(learned_kernel(run) - lopsided) < 0.2 * np.linalg.norm(lopsided)
    assert metrics(run)[-1]["train/noise/sigma"] == pytest.approx(3 * 219 / 255, rel=0.1)
    assert Image.open(run / "kernel.png").width >= 280
    assert any(key.startswith("val/kernel") for key in wandb_history(run)[-1])
    assert set(read_model(run)) == set(read_model(run / "last.ckpt")) == {"generator", "degenerator", "noise"}


@pytest.mark.slow
def test_unrelated_images_give_away_a_slanted_blur_and_its_noise(tmp_path):
    for name in ("astronaut", "camera", "chelsea", "coffee"):
        image = np.atleast_3d(photo(name))[:288, :448, 0]
        for row, column in np.ndindex(3, 4):
            tile = image[96 * row :, 112 * column :][:96, :112]
            side = ("hr", "lr")[(row + column) % 2]
            tile = tile if side == "hr" else photograph(tile, SLANTED, 3, row * 4 + column)
            save_image(tmp_path / side / f"{side}-{name}{row}{column}.png", tile)
    run = tmp_path / "run"
    words = ("recipe=unpaired", f"data.lr={tmp_path / 'lr'}", *SMALL, "steps=1000", "critic.width=16")
    words += ("color=luma",)
    assert "own degenerator makes" in succeed(*tiny(run, tmp_path / "hr", *words)).err
    assert np.linalg.norm(learned_kernel(run) - SLANTED) < 0.35 * np.linalg.norm(SLANTED)
    assert metrics(run)[-1]["train/noise/sigma"] == pytest.approx(3 * 219 / 255, rel=0.25)
    assert summary(run)["psnr"] > summary(run)["bicubic_psnr"] - 1


@pytest.mark.parametrize("recipe", ["few_pairs", "unpaired"])
@pytest.mark.slow
def test_they_run_on_the_demo_photos_and_with_any_degenerator(tmp_path, recipe):
    words = (f"recipe={recipe}", "degenerator=conv", "color=rgb", "scale=3", "generator.depth=1")
    assert summary(train(tmp_path, "null", *words))["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["recipe=few_pairs"], "Name them with data.extra_hr."),
        (["recipe=few_pairs", "data.extra_hr=/no/such"], "/no/such does not exist."),
        (["recipe=few_pairs", "data.extra_hr=PHOTOS", "recipe.real_share=2"], "real_share is 2"),
        (["recipe=few_pairs", "data.extra_hr=PHOTOS", "degradation=classic"], "learns the degradation"),
        (["recipe=unpaired"], "Name them with data.lr."),
        (
            ["recipe=unpaired", "data.lr=PHOTOS", "+losses.noise.a.loss._target_=torch.nn.L1Loss"],
            "another's loss",
        ),
        (["recipe=few_pairs", "data.extra_hr=PHOTOS", "calibration.jpeg=0"], "calibration.jpeg"),
        (["+calibration={variation:0.1}"], "calibration is set"),
        (["data.extra_hr=PHOTOS"], "would not use it"),
        (["degradation=classic", "data.lr=PHOTOS"], "Give one of them."),
        (["degradation=classic", "degradation.scale=2"], "but returned (1, 3, 24, 24)."),
        (["degradation=classic", "degradation.stages.jpeg.quality=500"], "quality"),
        (["gan=hinge"], "this recipe trains no critic."),
        (["recipe=adversarial", "gan=hing"], "The nearest is hinge"),
        (["recipe=adversarial", "critic.channels=1"], "The critic failed on a patch"),
        (["recipe=adversarial", "+losses.critic.adversarial.every=2"], "needs a term with every=1"),
        (["recipe=adversarial", "losses.critic.adversarial.loss.kind=vanilla"], "must be one of"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, photos, words, message):
    words = [word.replace("PHOTOS", str(photos)) for word in words]
    assert message in refusal(*tiny(tmp_path / "run", photos, *words))
    assert not (tmp_path / "run").exists()


def test_resuming_notices_other_extra_images(tmp_path, photos):
    extra = shutil.copytree(photos, tmp_path / "extra")
    run = train(tmp_path / "run", photos, "recipe=few_pairs", f"data.extra_hr={extra}")
    (extra / "camera.png").unlink()
    assert "not the ones this run was trained on" in refusal("train", f"resume={run}", "steps=6")


def test_a_synthetic_degradation_gives_every_run_the_same_validation_images(tmp_path, photos):
    runs = [train(tmp_path / str(seed), photos, "degradation=classic", f"seed={seed}") for seed in (0, 1)]
    clean = train(tmp_path / "clean", photos)
    assert (
        summary(runs[0])["bicubic_psnr"] == summary(runs[1])["bicubic_psnr"] < summary(clean)["bicubic_psnr"]
    )


def test_the_plot_of_any_degenerator_shows_its_kernel():
    linear = LinearDegenerator(1, 2, reach=3)
    linear.weight.data = torch.from_numpy(4 * np.roll(SLANTED, 1, axis=1)).float()
    hidden = torch.nn.Sequential(linear)
    own, probed = (np.asarray(kernel_plot(each, 2, "luma"), int)[:280] for each in (linear, hidden))
    assert np.abs(own - probed).max() <= 1
    assert own[150, 170, 1] < 100 < own[150, 90, 1]
    assert kernel_plot(ConvDegenerator(3, 8), 8, "rgb") is not None
