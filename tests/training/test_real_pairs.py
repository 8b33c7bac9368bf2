"""Training on pairs as people shoot them, and what is said of the scores."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from skimage.metrics import peak_signal_noise_ratio

from cycletrain.calibration.compression import jpeg_quality
from cycletrain.data.source import Source
from cycletrain.evaluation.linear import linear_scores, sums_of
from cycletrain.evaluation.pairs import Pairs
from cycletrain.images.read import read_image
from cycletrain.runs.checkpoint import RECORD_KEY
from tests.calibration.support import NAMES, compress, gaussian, pairs, response, save
from tests.support import (
    assert_same_weights,
    cycletrain,
    metrics,
    refusal,
    save_image,
    succeed,
    summary,
    tiny,
    train,
    wandb_runs,
    weights,
)

SIGNAL = "+losses.generator.own.loss={_target_:tests.plugins.Signalling,at:[2]}"
SMALL = ("scale=2", "color=luma", "generator.width=4", "generator.depth=1")


def few(folder, sources, extra):
    hr, lr = save(folder, sources)
    return hr, "recipe=few_pairs", f"data.lr={lr}", f"data.extra_hr={extra}", *SMALL


def calibration_of(run):
    return torch.load(run / "last.ckpt", weights_only=True)[RECORD_KEY]["calibration"]


def test_training_starts_from_what_calibrate_prints_and_leaves_a_mismatch_out(tmp_path, photos):
    words = few(tmp_path, pairs(gaussian(2), 2, shift=[(1, 0), (-1, 0), (0, 0), (0, 0)], sigma=2), photos)
    shutil.copy(tmp_path / "lr/camera.png", tmp_path / "lr/coffee.png")
    validation = f"data.val_hr={words[0]}", f"data.val_lr={tmp_path / 'lr'}"
    said = succeed(*tiny(tmp_path / "run", *words, *validation)).err
    assert "coffee.png. They are left out." in said
    assert "Training on 3 images" in said
    for side in ("hr", "lr"):
        (tmp_path / side / "coffee.png").unlink()
    page = tmp_path / "page.html"
    printed = json.loads(succeed("calibrate", words[0], tmp_path / "lr", "--json", "--output", page).out)
    assert np.array(calibration_of(tmp_path / "run")["kernel"]) == pytest.approx(np.array(printed["kernel"]))
    kernel = weights(tmp_path / "run")["degenerator"]["weight"].numpy() / 4
    assert np.abs(response(kernel, 2) - response(gaussian(2), 2)).max() < 0.08
    assert metrics(tmp_path / "run")[-1]["train/noise/sigma"] == pytest.approx(2 * 219 / 255, rel=0.2)


def test_pairs_of_which_none_matches_are_refused(tmp_path, photos):
    first, second = (each.load() for each in pairs(gaussian(2), 2, NAMES[:2]))
    words = few(tmp_path, [Source.holding("a", first[0], second[1])], photos)
    assert "use recipe=unpaired" in refusal(*tiny(tmp_path / "run", *words))
    stored = (*words, "data.strict=false")
    assert "use recipe=unpaired" in refusal(*tiny(tmp_path / "run", *stored))
    assert calibration_of(train(tmp_path / "run", *stored, "calibration=null")) is None


@pytest.mark.parametrize("extra", ["other photos", "the pairs' own HR"])
def test_held_out_pixels_have_no_say_in_the_weights(tmp_path, photos, extra):
    runs = []
    for name in ("plain", "painted"):
        sources = pairs(gaussian(2), 2, NAMES[:2])
        for pixels in (each for source in sources for each in source.load()):
            if name == "painted":
                pixels[len(pixels) * 4 // 5 :] //= 2
        words = few(tmp_path / name, sources, photos if extra == "other photos" else tmp_path / name / "hr")
        runs.append(train(tmp_path / name / "run", *words, "recipe.real_share=0.5", "batch_size=16"))
    assert_same_weights(*runs)
    assert summary(runs[0])["psnr"] != summary(runs[1])["psnr"]


@pytest.mark.parametrize("recipe", ["few_pairs", "supervised"])
def test_a_run_with_real_pairs_says_when_it_loses(tmp_path, photos, recipe):
    hr, _, lr, extra, *_ = few(tmp_path, pairs(gaussian(2), 2), photos)
    words = (f"recipe={recipe}", lr, *SMALL, *[extra] * (recipe == "few_pairs"))
    outcome = succeed(*tiny(tmp_path / "run", hr, *words))
    scores = summary(tmp_path / "run")
    loss = f"a 9 x 9 linear filter by {scores['linear_psnr'] - scores['psnr']:.2f} dB."
    assert scores["linear_psnr"] > scores["bicubic_psnr"] + 1
    assert loss in outcome.err
    assert loss in (tmp_path / "run/report.html").read_text()
    assert "linear filter:" in outcome.out


def test_the_linear_filter_is_numpys_least_squares():
    fitted, scored = (each.pair(2) for each in pairs(gaussian(2), 2, NAMES[:2], sigma=1))

    def luma(pixels):
        return 16 + pixels[..., 0] * (219 / 255)

    def inputs(pair):
        windows = sliding_window_view(np.pad(luma(pair.lr), 4, "edge"), (9, 9)).reshape(-1, 81)
        return np.pad(windows, [(0, 0), (0, 1)], constant_values=1)

    blocks = luma(fitted.hr).reshape(120, 2, 120, 2).swapaxes(1, 2).reshape(-1, 4)
    made = inputs(scored) @ np.linalg.lstsq(inputs(fitted), blocks)[0]
    made = made.reshape(120, 120, 2, 2).swapaxes(1, 2).reshape(240, 240).round().clip(0, 255)
    expected = peak_signal_noise_ratio(luma(scored.hr)[2:-2, 2:-2], made[2:-2, 2:-2], data_range=255)
    assert linear_scores(Pairs.of([scored]), [sums_of(fitted, 2)], 2)[0].psnr == pytest.approx(
        expected, abs=0.03
    )


def test_scores_on_made_lr_say_so_wherever_they_are_shown(tmp_path, photos):
    run = tmp_path / "run"
    outcome = succeed(
        *tiny(run, photos, "recipe=unpaired", f"data.lr={photos}", *SMALL, "wandb.mode=offline")
    )
    assert "not on real LR" in outcome.out
    assert summary(run)["made_lr"]
    assert "linear_psnr" not in summary(run)
    assert "say nothing of real photos" in (run / "report.html").read_text()
    assert "made-lr" in wandb_runs(run)[0].tags
    assert "[on its own LR]" in succeed("compare", run, "--output", tmp_path / "page.html").out


def test_compression_is_found_kept_by_a_resume_and_applied_by_downscale(tmp_path, photos, monkeypatch):
    loaded = {each.name: each.load() for each in pairs(gaussian(2), 2, NAMES[:2])}
    sources = [Source.holding(name, hr, compress(lr, 40)) for name, (hr, lr) in loaded.items()]
    words = (*few(tmp_path, sources, photos), "calibration.variation=0.2", SIGNAL)
    whole = train(tmp_path / "whole", *words)
    stopped = tmp_path / "stopped"
    with monkeypatch.context() as patch:
        patch.setenv("SEND_SIGNAL", "SIGINT")
        assert cycletrain(*tiny(stopped, *words)).status == 130
    succeed("train", f"resume={stopped}", "trust=true")
    assert_same_weights(whole, stopped)
    save_image(tmp_path / "new/coffee.png", pairs(gaussian(2), 2)[3].load()[0])
    succeed("downscale", whole, tmp_path / "new", tmp_path / "made")
    assert jpeg_quality(read_image(tmp_path / "made/coffee.png")) == pytest.approx(40, abs=3)
    blind = train(tmp_path / "blind", *words, "calibration.jpeg=null")
    assert not weights(blind)["noise"]["qualities"].any()
