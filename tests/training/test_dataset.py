import shutil

import numpy as np
import pytest
import scipy.ndimage
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from cycletrain.images.read import read_image
from tests.support import photo, refusal, save_image, succeed, summary, tiny, train, weights


def test_small_images_are_left_out_with_a_warning(tmp_path, photos):
    folder = shutil.copytree(photos, tmp_path / "hr")
    save_image(folder / "narrow.png", photo("coffee")[:200, :47])
    save_image(folder / "dot.png", photo("coffee")[:1, :1])
    said = succeed(*tiny(tmp_path / "run", folder)).err
    assert "warning: Left out 2 of 6 images, smaller than the patch" in said
    assert "dot, narrow" in said
    assert "Training on 3 images, validating on chelsea" in said


def test_held_out_images_are_never_trained_on(tmp_path, photos):
    folder = shutil.copytree(photos, tmp_path / "hr")
    save_image(folder / "chelsea.png", 255 - read_image(photos / "chelsea.png"))
    first, second = (train(tmp_path / name, hr, "steps=1") for name, hr in (("a", photos), ("b", folder)))
    assert summary(first)["bicubic_ssim"] != summary(second)["bicubic_ssim"]
    torch.testing.assert_close(weights(first), weights(second))


def test_several_folders_train_together_even_with_the_same_names(tmp_path, photos):
    said = succeed(*tiny(tmp_path / "run", f"[{photos},{shutil.copytree(photos, tmp_path / 'more')}]")).err
    assert "Training on 6 images" in said  # Neither the one that is held out, nor its copy.
    succeed("train", f"resume={tmp_path / 'run'}", "steps=5")


def test_one_image_trains_and_says_what_its_score_means(tmp_path):
    save_image(tmp_path / "hr/only.png", photo("coffee"))
    assert "the last 20% of each is held out" in succeed(*tiny(tmp_path / "run", tmp_path / "hr")).err
    said = succeed(*tiny(tmp_path / "whole", tmp_path / "hr", "data.val_share=0")).err
    assert "scores are of the training images" in said


def test_training_and_validation_problems_share_one_message(tmp_path, photos):
    save_image(tmp_path / "lr/camera.png", photo("camera")[:20, :20])
    (tmp_path / "val").mkdir()
    (tmp_path / "val/cut.png").write_bytes((photos / "camera.png").read_bytes()[:500])
    message = refusal(
        *tiny(tmp_path / "run", photos, f"data.lr={tmp_path}/lr", f"data.val_hr={tmp_path}/val")
    )
    assert message.startswith("The data has 5 problems")
    assert all(
        part in message for part in ("coffee.png has no LR partner", "is 20x20", "cut.png cannot be read")
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flip", ["auto", "true"])
@pytest.mark.slow
def test_supplied_lr_teaches_a_lopsided_blur_unless_flips_mirror_it(tmp_path, flip):
    kernel = np.zeros((6, 6))
    kernel[2:4, 2:6] = 1 / 8
    for name in ("grass", "gravel", "brick"):
        hr = photo(name)[:128, :128]
        lr = scipy.ndimage.correlate(hr.astype(float), kernel, mode="nearest")[1::2, 1::2]
        save_image(tmp_path / f"hr/{name}.png", hr)
        save_image(tmp_path / f"lr/{name}x2.png", lr.round().astype(np.uint8))
    words = [f"data.lr={tmp_path}/lr", f"data.flip={flip}", "scale=2", "steps=150", "generator.width=4"]
    words += ["degenerator=linear", "degenerator.reach=1", "optim.degenerator.learning_rate=0.03"]
    run = train(tmp_path / "run", tmp_path / "hr", *words, "losses.degenerator.cycle.weight=0")
    degenerator = instantiate(OmegaConf.load(run / "config.yaml").degenerator)
    degenerator.load_state_dict(weights(run)["degenerator"])
    error = np.abs(degenerator.kernel.detach().numpy() - kernel).max()
    assert error < 0.02 if flip == "auto" else error > 0.06
