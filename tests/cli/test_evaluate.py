import json

import numpy as np
import pytest
import tifffile

from cycletrain.images.arrays import crop_to_multiple
from cycletrain.images.read import read_image
from cycletrain.images.resize import bicubic_down
from tests.support import refusal, save_image, succeed, train


def bicubic(*words):
    return json.loads(succeed("evaluate", "bicubic", *words, "--scale", 2, "--json").out)


@pytest.fixture(scope="module")
def run(tmp_path_factory, photos):
    return train(tmp_path_factory.mktemp("run"), photos, "ema_decay=0.9")


def test_the_table_lists_each_image_and_the_mean(photos):
    lines = [line.split() for line in succeed("evaluate", "bicubic", photos, "--scale", 2).out.splitlines()]
    assert [line[0] for line in lines] == ["image", "astronaut", "camera", "chelsea", "coffee", "mean"]
    assert lines[-1][1] == f"{bicubic(photos)['psnr']:.3f}"


def test_supplied_lr_is_what_gets_enlarged(tmp_path, photos):
    for path in photos.iterdir():
        lr = bicubic_down(crop_to_multiple(read_image(path), 2), 2)
        save_image(tmp_path / f"{path.stem}x2.png", lr // 2 if path.stem == "coffee" else lr)
    made, supplied = bicubic(photos)["images"], bicubic(photos, "--lr", tmp_path)["images"]
    assert supplied.pop("coffee")["psnr"] < made.pop("coffee")["psnr"] - 10
    assert supplied == made


def test_a_16_bit_file_is_scored_as_its_8_bit_rounding(tmp_path, photos):
    deep = read_image(photos / "coffee.png").astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "coffee.tif", deep | 3, photometric="rgb")
    assert bicubic(tmp_path)["images"]["coffee"] == bicubic(photos)["images"]["coffee"]


def test_a_perfect_score_is_still_json(tmp_path):
    save_image(tmp_path / "black.png", np.zeros((32, 32), np.uint8))
    assert bicubic(tmp_path)["images"]["black"] == pytest.approx(
        {"psnr": 100, "ssim": 1, "rgb_psnr": 100, "rgb_ssim": 1}, abs=1e-4
    )


def test_folder_weights_and_checkpoint_are_the_same_model(run, photos):
    models = (run, run / "generator.safetensors", run / "last.ckpt")
    assert len({succeed("evaluate", model, photos, "--json").out for model in models}) == 1


def test_refusals(run, photos, tmp_path):
    save_image(tmp_path / "stamp.png", np.zeros((12, 40), np.uint8))
    (tmp_path / "text.png").write_text("hello")
    message = refusal("evaluate", run, tmp_path)
    assert "stamp is too small to score" in message
    assert "text.png cannot be read" in message
    assert "needs --scale" in refusal("evaluate", "bicubic", photos)
    assert "trained for scale 4" in refusal("evaluate", run, photos, "--scale", 2)
    assert "holds a degenerator" in refusal("evaluate", run / "degenerator.safetensors", photos)
    assert "does not exist" in refusal("evaluate", tmp_path / "nothing", photos)
    assert "is not a model" in refusal("evaluate", run / "config.yaml", photos)
    assert "not a trained run" in refusal("evaluate", tmp_path, photos)
