import json

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from PIL import Image
from safetensors.torch import load_file
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from cycletrain.evaluation.protocol import score
from cycletrain.images.resize import bicubic_down
from tests.support import succeed, train


@pytest.mark.parametrize("name", ["Set5", "Set14"])
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_bicubic_scores_match_the_reference(shared, name, scale):
    expected = json.loads((shared / "data/bicubic_scores.json").read_text())[f"{name} x{scale}"]
    found = json.loads(
        succeed("evaluate", "bicubic", shared / "data" / name / "HR", "--scale", scale, "--json").out
    )
    assert found["images"].keys() == expected["images"].keys()
    for ours, theirs in [
        (found, expected),
        *((found["images"][k], v) for k, v in expected["images"].items()),
    ]:
        assert ours["psnr"] == pytest.approx(theirs["psnr"], abs=0.001)
        assert ours["ssim"] == pytest.approx(theirs["ssim"], abs=2e-5)


@pytest.mark.parametrize(("color", "scale"), [("luma", 4), ("rgb", 3)])
def test_a_model_scores_what_scikit_image_gives_the_network_in_its_config(tmp_path, photos, color, scale):
    run = train(tmp_path, photos, f"color={color}", f"scale={scale}")
    found = json.loads(succeed("evaluate", run, photos, "--json").out)
    generator = instantiate(OmegaConf.load(run / "config.yaml").generator)
    generator.load_state_dict(load_file(run / "generator.safetensors"))

    def y(rgb):
        return rgb2ycbcr(rgb / 255)[..., :1]

    for path in photos.iterdir():
        hr = np.asarray(Image.open(path).convert("RGB"))
        hr = hr[: len(hr) // scale * scale, : hr.shape[1] // scale * scale]
        lr = bicubic_down(hr, scale)
        given = torch.tensor((y(lr) if color == "luma" else lr) / 255).float().permute(2, 0, 1)[None]
        output = (generator(given)[0].permute(1, 2, 0).detach().double().numpy().clip(0, 1) * 255).round()
        a, b = (
            image[scale:-scale, scale:-scale, 0]
            for image in (output if color == "luma" else y(output), y(hr))
        )
        ssim = structural_similarity(a, b, gaussian_weights=True, use_sample_covariance=False, data_range=255)
        expected = {"psnr": peak_signal_noise_ratio(a, b, data_range=255), "ssim": ssim}
        if color == "rgb":
            a, b = (image[scale:-scale, scale:-scale].astype(float) for image in (output, hr))
            expected["rgb_psnr"] = peak_signal_noise_ratio(a, b, data_range=255)
            expected["rgb_ssim"] = structural_similarity(
                a, b, gaussian_weights=True, use_sample_covariance=False, data_range=255, channel_axis=2
            )
        assert found["images"][path.stem] == pytest.approx(expected, rel=1e-4)
    assert found["psnr"] == pytest.approx(np.mean([each["psnr"] for each in found["images"].values()]))


@pytest.mark.parametrize("rows", [11, 128, 138, 139, 266, 300])
def test_an_image_of_any_height_scores_as_in_scikit_image(rows):
    chance = np.random.default_rng(rows)
    truth = chance.integers(0, 256, (rows + 4, 30, 3), np.uint8)
    # The error grows down the image, so rows that were weighed wrongly would show.
    error = chance.normal(size=truth.shape) * np.arange(len(truth))[:, None, None]
    output = (truth + error).clip(0, 255).round()
    a, b = (rgb2ycbcr(image / 255)[2:-2, 2:-2, 0] for image in (output, truth))
    ssim = structural_similarity(a, b, gaussian_weights=True, use_sample_covariance=False, data_range=255)
    found = score(torch.tensor(output / 255).permute(2, 0, 1)[None], truth, 2)
    assert found == pytest.approx((peak_signal_noise_ratio(b, a, data_range=255), ssim), abs=1e-5)
