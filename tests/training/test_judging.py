"""A run is judged on its own task, by its own measure, and says when bicubic does better."""

import sys
from types import ModuleType

import pytest
from PIL import Image

from cycletrain.config.settings import check_settings
from cycletrain.reports.verdict import compare_with_baselines
from tests.calibration.support import gaussian, pairs, save
from tests.gpu.support import small
from tests.support import NARROW, ROOT, metrics, refusal, saved_config, succeed, summary, tiny, train, weights

SMALL = ("scale=2", *NARROW)


@pytest.fixture(scope="module")
def smooth(tmp_path_factory, photos):
    return train(tmp_path_factory.mktemp("smooth"), photos, "recipe=supervised", *SMALL)


@pytest.mark.parametrize("recipe", ["texture", "adversarial"])
@pytest.mark.parametrize("words", [[], ["monitor=val/psnr", "patience=9"]], ids=["default", "psnr"])
def test_a_gans_best_has_had_gan_training(tmp_path, photos, smooth, recipe, words):
    """The rate is ruinous, so the start has the best PSNR by far."""
    words = [*small(recipe, photos), *words, "validate_every=2", "optim.generator.learning_rate=0.3"]
    run = train(tmp_path, photos, f"init_from={smooth}", *words)
    start, *rows = (row for row in metrics(run) if "val/psnr" in row)
    assert start["step"] == 0
    assert start["val/psnr"] > max(row["val/psnr"] for row in rows)
    best = min(rows, key=lambda row: row["val/texture"] if "val/texture" in row else -row["val/psnr"])
    assert summary(run / "best")["steps"] == best["step"]
    assert not weights(run / "best")["generator"]["body.0.weight"].equal(
        weights(smooth)["generator"]["body.0.weight"]
    )


def test_evaluate_gives_the_texture_distances_of_validation(tmp_path, photos, smooth):
    words = (f"init_from={smooth}", *small("texture", photos), f"data.val_hr={photos}")
    scores = summary(train(tmp_path, photos, *words))
    for model, key in (([tmp_path], "texture"), (["bicubic", "--scale=2"], "bicubic_texture")):
        mean = succeed("evaluate", *model, photos, "--metrics=texture").out.splitlines()[-1]
        assert float(mean.split()[-1]) == pytest.approx(scores[key], abs=1e-4)


@pytest.mark.parametrize("words", [[], ["degradation=classic"]], ids=["bicubic", "classic"])
def test_a_loss_to_bicubic_is_said_on_synthetic_lr_too(tmp_path, photos, words):
    said = succeed(*tiny(tmp_path, photos, *SMALL, "optim.generator.learning_rate=0.3", *words)).err
    margin = summary(tmp_path)["bicubic_psnr"] - summary(tmp_path)["psnr"]
    for text in (said, (tmp_path / "report.html").read_text()):
        assert f"this run loses to bicubic interpolation by {margin:.2f} dB" in text


def test_only_a_gan_is_judged_by_texture(smooth):
    config = saved_config(smooth) | {"monitor": "val/texture"}
    plain = check_settings(config)
    config["losses"]["generator"]["dssim"]["of"] = "scores"
    gan = check_settings(config)
    rough = {"val/psnr": 25, "val/bicubic_psnr": 26, "val/texture": 0.1, "val/bicubic_texture": 0.2}
    blurry = rough | {"val/psnr": 27, "val/texture": 0.3}
    assert compare_with_baselines(rough, gan) is compare_with_baselines(blurry, plain) is None
    assert "by 1.00 dB" in compare_with_baselines(rough, plain)
    assert "in val/texture, with 0.3 against 0.2" in compare_with_baselines(blurry, gan)


def test_what_is_installed_changes_no_shipped_objective(monkeypatch):
    words = ("train", "recipe=adversarial", "--cfg", "job", "--resolve", "-p", "losses")
    without = succeed(*words).out
    monkeypatch.setitem(sys.modules, "timm", ModuleType("timm"))
    assert succeed(*words).out == without
    assert not [path for path in ROOT.glob("conf/**/*.yaml") if "installed:" in path.read_text()]


@pytest.mark.parametrize("recipe", ["cycle", "supervised", "few_pairs"])
def test_real_pairs_are_not_validated_on_bicubic_lr(tmp_path, photos, recipe):
    hr, lr = save(tmp_path, pairs(gaussian(2), 2))
    words = [f"recipe={recipe}", *SMALL, f"data.lr={lr}", f"data.val_hr={photos}"]
    words += [f"data.extra_hr={photos}"] * (recipe == "few_pairs")
    assert "Name the partners with data.val_lr" in refusal(*tiny(tmp_path / "run", hr, *words))
    assert not (tmp_path / "run").exists()


def test_a_resume_cannot_drop_the_validation_lr(tmp_path):
    hr, lr = save(tmp_path, pairs(gaussian(2), 2))
    run = train(tmp_path / "run", hr, *SMALL, f"data.lr={lr}", f"data.val_hr={hr}", f"data.val_lr={lr}")
    assert "data.val_lr" in refusal("train", f"resume={run}", "steps=5", "data.val_lr=null")


def test_pairs_that_are_bicubic_need_no_validation_lr(tmp_path, photos):
    hr, lr = save(tmp_path, pairs(gaussian(2), 2))
    for path in hr.iterdir():
        with Image.open(path) as image:
            image.resize((image.width // 2, image.height // 2), Image.BICUBIC).save(lr / path.name)
    said = succeed(*tiny(tmp_path / "run", hr, *SMALL, f"data.lr={lr}", f"data.val_hr={photos}")).err
    assert "val_lr" not in said
