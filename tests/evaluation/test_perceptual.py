"""LPIPS and DISTS on the Hub's VGG16, against their authors' own packages. CI runs these in .venv-vision."""

import importlib.util
import json
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from cycletrain.evaluation import perceptual
from tests.support import NARROW, metrics, photo, refusal, save_image, succeed, summary, tiny, train

HAS_EXTRA = importlib.util.find_spec("timm") is not None
needs_extra = pytest.mark.skipif(not HAS_EXTRA, reason="needs the perceptual extra")
SMALL = (*NARROW, "recipe=supervised", "scale=2")


@pytest.fixture(scope="module")
def convolutions():
    from huggingface_hub import hf_hub_download

    state = load_file(hf_hub_download(perceptual.HUB_MODEL, "model.safetensors"))
    return {key: value for key, value in state.items() if key.startswith("features.")}


@pytest.fixture
def crops(tmp_path):
    for name in ("astronaut", "camera"):
        save_image(tmp_path / f"crops/{name}.png", photo(name)[100:164, 200:280])
    return tmp_path / "crops"


def scores(model, crops, *words):
    return json.loads(succeed("evaluate", model, crops, "--json", *words).out)


@pytest.mark.skipif(HAS_EXTRA, reason="the extra is installed")
def test_without_the_extra_nothing_is_trained_or_scored(tmp_path, photos):
    assert "'.[perceptual]'" in refusal(*tiny(tmp_path / "run", photos, "monitor=val/lpips"))
    assert not (tmp_path / "run").exists()
    assert "'.[perceptual]'" in refusal("evaluate", "bicubic", photos, "--scale=2", "--metrics=dists")


def test_what_would_have_no_effect_is_refused(tmp_path, photos):
    bicubic = "evaluate", "bicubic", photos, "--scale=2"
    assert "The nearest is lpips" in refusal(*bicubic, "--metrics=lpip")
    assert "Add --metrics" in refusal(*bicubic, "--perceptual-weights=vgg.pth")
    assert "no metric uses it" in refusal(*tiny(tmp_path, photos, "perceptual.weights=vgg.pth"))
    assert "'lpips', 'dists' or 'texture'" in refusal(*tiny(tmp_path, photos, "perceptual.metrics=[fid]"))


@needs_extra
@pytest.mark.parametrize("color", ["luma", "rgb"])
def test_they_are_the_authors_values_for_the_files_that_upscale_writes(
    tmp_path, photos, crops, convolutions, monkeypatch, color
):
    import torchvision

    def vgg16(**_):
        features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        features.load_state_dict({key.removeprefix("features."): each for key, each in convolutions.items()})
        return SimpleNamespace(features=features)

    def read(path):
        return torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 255

    run = train(tmp_path / "run", photos, *SMALL, f"color={color}")
    found = scores(run, crops, "--metrics", "LPIPS, dists")
    succeed("downscale", "bicubic", crops, tmp_path / "lr", "--scale=2")
    succeed("upscale", run, tmp_path / "lr", tmp_path / "up")

    monkeypatch.setattr(torchvision.models, "vgg16", vgg16)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        lpips = importlib.import_module("lpips").LPIPS(net="vgg", verbose=False)
        dists = importlib.import_module("DISTS_pytorch").DISTS()
        for name, ours in found["images"].items():
            pair = read(tmp_path / f"up/{name}.png"), read(crops / f"{name}.png")
            assert ours["lpips"] == pytest.approx(float(lpips(*pair, normalize=True)), rel=1e-3)
            assert ours["dists"] == pytest.approx(float(dists(*pair)), rel=1e-3)
    assert found["lpips"] == pytest.approx(np.mean([each["lpips"] for each in found["images"].values()]))
    assert found["psnr"] == scores(run, crops)["psnr"]


@needs_extra
def test_a_local_file_of_either_kind_stands_in_for_the_hub(tmp_path, crops, convolutions, monkeypatch):
    words = "--scale=2", "--metrics=lpips"
    expected = scores("bicubic", crops, *words)
    save_file(convolutions, tmp_path / "vgg.safetensors")
    torch.save(convolutions, tmp_path / "vgg.pth")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: open(tmp_path / "no network"))  # noqa: SIM115, PTH123
    for name in ("vgg.safetensors", "vgg.pth"):
        assert scores("bicubic", crops, *words, "--perceptual-weights", tmp_path / name) == expected
    assert (
        "LPIPS" in succeed("evaluate", "bicubic", crops, *words, "--perceptual-weights", tmp_path / name).out
    )

    save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    for weights, message in {
        "null": "Name a local copy with perceptual.weights",
        tmp_path / "missing.pth": "is no file",
        tmp_path / "other.safetensors": "does not hold VGG16's weights",
    }.items():
        run = tiny(tmp_path / "run", crops, "monitor=val/dists", f"perceptual.weights={weights}")
        assert message in refusal(*run)
        assert not (tmp_path / "run").exists()


@needs_extra
def test_as_monitor_the_lowest_is_best_and_it_is_what_evaluate_gives(tmp_path, photos, crops):
    words = *SMALL, f"data.val_hr={crops}", "validate_every=1"
    run = train(tmp_path / "run", photos, *words, "monitor=val/lpips", "perceptual.metrics=dists")
    curve = [row["val/lpips"] for row in metrics(run)]
    assert summary(run / "best")["lpips"] == pytest.approx(min(curve)) and min(curve) < max(curve)
    found = scores(run, crops, "--metrics=lpips,dists")
    assert (summary(run)["lpips"], summary(run)["dists"]) == pytest.approx((found["lpips"], found["dists"]))
    assert summary(train(tmp_path / "unwatched", photos, *words))["psnr"] == summary(run)["psnr"]


@needs_extra
def test_large_images_are_scored_in_pieces_and_small_ones_refused(tmp_path, crops, monkeypatch):
    words = "--scale=2", "--metrics=lpips"
    whole = scores("bicubic", crops, *words)["lpips"]
    monkeypatch.setattr(perceptual, "_MOST_SIDE", 64)
    assert whole != scores("bicubic", crops, *words)["lpips"] == pytest.approx(whole, rel=0.15)
    save_image(crops / "tiny.png", photo("camera")[:15, :40])
    assert "tiny is 40x15, but lpips needs 16" in refusal(
        "evaluate", "bicubic", crops, "--scale=1", f"--lr={crops}", words[1]
    )
