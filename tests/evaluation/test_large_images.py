"""A large image is scored in tiles, and a large set one image at a time. The scores are the same."""

import json
import math

import pytest
import torch

from cycletrain.evaluation import outputs, pairs
from cycletrain.evaluation.protocol import score
from cycletrain.images.arrays import ImagePair
from cycletrain.images.resize import bicubic_down
from cycletrain.networks import Compact
from cycletrain.training.callbacks import saving
from tests.support import assert_same_weights, metrics, photo, succeed, tiny, train

SEEN = []


def steps_saved(prediction, target):
    folder, found = SEEN[0], {}
    for path in folder.glob("*.ckpt"):
        found[path.stem] = torch.load(path, weights_only=True)["global_step"]
    SEEN.append(found)
    return prediction.mean()


@pytest.fixture
def tiled(monkeypatch):
    def switch_on():
        monkeypatch.setattr(outputs, "_MOST_WHOLE", 0)
        monkeypatch.setattr(outputs, "_TILE", 64)
        monkeypatch.setattr(pairs, "_MOST_PIXELS_KEPT", 0)
        monkeypatch.setattr(saving, "_MANY_PIXELS", 0)

    return switch_on


@pytest.mark.parametrize("color", ["luma", "rgb"])
def test_tiles_change_no_score(tmp_path, photos, tiled, color):
    words = f"color={color}", f"data.val_hr={photos}", "steps=1", "perceptual.metrics=[texture]"
    whole = train(tmp_path / "whole", photos, *words)
    scores = json.loads(succeed("evaluate", whole, photos, "--json").out)
    tiled()
    assert "Validating" in succeed(*tiny(tmp_path / "tiled", photos, *words)).err
    assert_same_weights(whole, tmp_path / "tiled")
    assert "val/round_trip/ssim" in metrics(whole)[-1]
    assert metrics(tmp_path / "tiled")[-1] == pytest.approx(metrics(whole)[-1], abs=1e-4)
    assert json.loads(succeed("evaluate", whole, photos, "--json").out)["psnr"] == pytest.approx(
        scores["psnr"], abs=1e-4
    )


def test_a_network_that_has_diverged_has_no_score(tiled):
    hr, network = photo("coffee")[:96, :96], Compact(1, 4, 8, 1)
    tiled()
    network.register_forward_hook(lambda _, given, output: output * (math.inf if given[0].std() > 0 else 1))
    assert math.isnan(
        score(outputs.upscale(network, ImagePair("", bicubic_down(hr, 4), hr), "luma"), hr, 4).psnr
    )


def test_a_checkpoint_is_saved_before_a_long_validation(tmp_path, photos, tiled):
    tiled()
    SEEN[:] = [tmp_path]
    train(
        tmp_path,
        photos,
        "validate_every=2",
        f"+metrics.saved={{_target_:{__name__}.steps_saved,_partial_:true}}",
    )
    assert SEEN[-2:] == [{"last": 2}, {"last": 4, "previous": 2}]
    assert torch.load(tmp_path / "previous.ckpt", weights_only=True)["global_step"] == 2
