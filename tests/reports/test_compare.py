"""Seeds, rankings, JSON and CSV."""

import csv
import json
import shutil

import numpy as np
import pytest

from cycletrain.reports.crops import shared_crops
from tests.support import refusal, succeed, summary, tiny

pytestmark = pytest.mark.xdist_group("compare")


@pytest.fixture(scope="module")
def grid(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("grid") / "=1+1"
    words = ("recipe=supervised", "monitor=val/ssim", "+metrics.mae._target_=torchmetrics.MeanAbsoluteError")
    refusal(*tiny(folder, photos, "-m", *words, "optim.generator.learning_rate=0.1,0.003,-1", "seed=0,1"))
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_seeds_are_grouped_and_ranked_by_the_monitor(grid):
    found = json.loads(succeed("compare", "--json", grid).out)
    assert (found["by"], [each["run"] for each in found["failed"]]) == ("val/ssim", ["=1+1/4", "=1+1/5"])
    for group, jobs in zip(found["groups"], ("23", "01"), strict=True):
        scores = [summary(grid / job)["ssim"] for job in jobs]
        assert (group["mean"], group["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
        assert (group["count"], group["seeds"], list(group["settings"])) == (
            2,
            [0, 1],
            ["optim.generator.learning_rate"],
        )
    table = succeed("compare", grid).out
    assert f"{found['groups'][0]['mean']:.4f} ± {found['groups'][0]['std']:.4f}" in table
    assert "failed: =1+1/4: Job 4 (optim.generator.learning_rate=-1 seed=0): " in table


def test_by_takes_any_metric_with_a_direction(grid):
    assert "no known direction" in refusal("compare", grid, "--by", "val/mae")
    assert "The nearest is val/psnr" in refusal("compare", grid, "--by", "val/pnsr")
    for mode, sign in (("min", 1), ("max", -1)):
        first, second = json.loads(succeed("compare", grid, "--by", "mae", "--mode", mode, "--json").out)[
            "groups"
        ]
        assert sign * first["mean"] < sign * second["mean"]


def test_the_csv_keeps_text_as_text(grid, tmp_path):
    assert "over bicubic" in succeed("compare", grid, "--csv", "table.csv", "--json", "table.json").out
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [row["runs"] for row in rows] == ["'=1+1/2, =1+1/3", "'=1+1/0, =1+1/1", "'=1+1/4", "'=1+1/5"]
    assert (
        float(rows[0]["val/ssim mean"])
        == json.loads((tmp_path / "table.json").read_text())["groups"][0]["mean"]
    )
    assert "belongs to a run" in refusal("compare", grid, "--csv", grid / "0/metrics.csv")


def test_an_unfinished_run_is_not_averaged_in(grid, tmp_path):
    cut_off = shutil.copytree(grid / "3", tmp_path / "cut_off")
    (cut_off / "summary.json").write_text(json.dumps(summary(cut_off) | {"steps": 2}))
    assert [
        each["count"] for each in json.loads(succeed("compare", grid / "2", cut_off, "--json").out)["groups"]
    ] == [1, 1]
    table = succeed("compare", grid / "2", cut_off).out
    assert table.count("[unfinished]") == table.count("cut_off [unfinished]") == 1


def test_the_page_has_the_same_crop_from_each_run(grid, tmp_path):
    succeed("compare", grid)
    assert all(f'alt="=1+1/{job}"' in (tmp_path / "compare.html").read_text() for job in range(4))
    crops = {
        name: np.asarray(crop, float) for name, crop in shared_crops({job: grid / job for job in "02"})[0]
    }
    assert np.abs(crops["2"] - crops["HR"]).mean() < np.abs(crops["0"] - crops["HR"]).mean()
