"""Runs stored by earlier releases keep opening. Add a folder for each new format; never rewrite one."""

import json
import shutil

import pytest

from tests.support import ROOT, metrics, photo, save_image, succeed, summary, train


@pytest.fixture(params=sorted(ROOT.glob("tests/runs/stored/format_*")), ids=lambda path: path.name)
def run(request, tmp_path):
    """A tiny run on the demo photos, which therefore validated on these two."""
    for name in ("camera", "coffee"):
        save_image(tmp_path / f"hr/{name}.png", photo(name))
    return shutil.copytree(request.param, tmp_path / "run")


@pytest.mark.parametrize("model", ["", "generator.safetensors", "last.ckpt"])
def test_it_scores_what_it_did(run, tmp_path, model):
    scores = json.loads(succeed("evaluate", run / model, tmp_path / "hr", "--json").out)
    assert scores["psnr"] == pytest.approx(summary(run)["psnr"], abs=0.005)


def test_it_resumes(run):
    stored, rows = summary(run), metrics(run)
    succeed("train", f"resume={run}", f"steps={stored['steps'] + 5}")
    assert summary(run)["psnr"] == pytest.approx(stored["psnr"], abs=0.05)
    assert metrics(run)[:-1] == rows
    assert metrics(run)[-1]["step"] == stored["steps"] + 5


def test_it_starts_a_new_run(run, tmp_path, photos):
    tuned = train(tmp_path / "tuned", photos, f"init_from={run}", f"data.val_hr={tmp_path / 'hr'}")
    assert summary(tuned)["psnr"] == pytest.approx(summary(run)["psnr"], abs=0.05)
