"""Runs stored by earlier releases keep opening. Add a folder for each new format; never rewrite one."""

import importlib
import json
import shutil

import pytest
import torch

from tests.support import ROOT, metrics, photo, save_image, succeed, summary, train, weights

STORED = ROOT / "tests/runs/stored"
RELEASED = {
    "cycletrain": "Updater StepReport lightning_updater Doctor DoctorCallback Finding check_function Model",
    "cycletrain.losses": "Charbonnier SSIMLoss L1 Perceptual CriticLoss FoolingLoss R1 GradientPenalty "
    "SpectrumLoss NoiseLoss KernelPrior",
    "cycletrain.networks": "Compact EDSR RRDB ConvDegenerator LinearDegenerator BlurDegenerator SensorNoise "
    "PatchCritic UNetCritic TextureCritic Spandrel",
    "cycletrain.data.degradations": "Pipeline Blur Resample Noise Jpeg",
    "cycletrain.recipes": "Cycle Supervised Dual FewPairs Unpaired Adversarial Pair Recipe",
    "cycletrain.engine.schedule": "Schedule",
    "cycletrain.engine.muon": "Muon",
}


@pytest.fixture(params=sorted(STORED.glob("format_*")), ids=lambda path: path.name)
def run(request, tmp_path):
    """A tiny run on the demo photos, which therefore validated on these two."""
    for name in ("camera", "coffee"):
        save_image(tmp_path / f"hr/{name}.png", photo(name))
    return shutil.copytree(request.param, tmp_path / "run")


def trust(run):
    return "users_code" in (run / "config.yaml").read_text()


def is_at_scale_1(run):
    return "\nscale: 1\n" in (run / "config.yaml").read_text()


def scores_of(model, run, tmp_path):
    flags = ["--trust"] * trust(run) + ["--lr", tmp_path / "hr"] * is_at_scale_1(run)
    return json.loads(succeed("evaluate", model, tmp_path / "hr", "--json", *flags).out)


def test_it_scores_what_it_did(run, tmp_path):
    found = [scores_of(run / model, run, tmp_path)["psnr"] for model in ("", "last.ckpt")]
    found.append(scores_of(run / "generator.safetensors", run, tmp_path)["psnr"])
    other_inputs = "degradations" in (run / "config.yaml").read_text() or is_at_scale_1(run)
    stored = found[0] if other_inputs else summary(run)["psnr"]
    assert found == pytest.approx([stored] * 3, abs=0.005)


def test_it_resumes_to_where_its_own_release_did(run, request):
    """resumed.json has the last row that the storing release logged, five steps on."""
    expected = json.loads((STORED / "resumed.json").read_text())[request.node.callspec.id]
    stored, rows = summary(run), metrics(run)
    succeed("train", f"resume={run}", f"steps={stored['steps'] + 5}", f"trust={trust(run)}")
    *earlier, last = metrics(run)
    assert earlier[: len(rows)] == rows
    assert last["step"] == stored["steps"] + 5
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=0.02)


def test_it_starts_a_new_run(run, tmp_path, photos):
    words = (f"init_from={run}", f"trust={trust(run)}", "optim.generator.learning_rate=0", "steps=1")
    tuned = train(tmp_path / "tuned", photos, *words, *["degradation=realesrgan"] * is_at_scale_1(run))
    torch.testing.assert_close(weights(tuned)["generator"], weights(run)["generator"])


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_is_still_there(module):
    assert all(callable(getattr(importlib.import_module(module), name)) for name in RELEASED[module].split())
