import json
import shutil

import pytest

from tests.calibration.support import gaussian, pairs, save
from tests.support import cycletrain, refusal, succeed


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(tmp_path, pairs(gaussian(3), 3, shift=[(0, 1), (0, -1), (0, 0), (0, 0)], gain=0.9, sigma=2))


def test_it_prints_and_draws_what_it_found(folders, tmp_path):
    lines = succeed("calibrate", *folders).out.splitlines()
    name, across, down, gain, *_ = lines[1].split()
    assert (name, float(across), float(down), float(gain)) == pytest.approx(("astronaut", 1, 0, 0.9), abs=0.1)
    assert [line.partition(":")[0] for line in lines[-4:]] == ["Blur", "Spread", "Noise", "JPEG"]
    assert "data:image" in (tmp_path / "calibration.html").read_text()
    found = json.loads(succeed("calibrate", *folders, "--json", "--output", "new/page.html").out)
    assert (found["scale"], found["noise"]["sigma"]) == pytest.approx((3, 2), abs=0.2)
    assert (tmp_path / "new/page.html").exists()


def test_a_mismatch_is_named_and_sets_the_status(folders):
    shutil.copy(folders[1] / "camera.png", folders[1] / "coffee.png")
    outcome = cycletrain("calibrate", *folders)
    assert outcome.status == 1
    assert "are left out: coffee." in outcome.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lr", "hr"], "Name the HR folder first."),
        (["hr", "none"], "none does not exist."),
        (["hr", "lr", "--scale", "2"], "astronaut"),
        (["hr", "lr", "--output", "hr/camera.png"], "must be an .html file."),
    ],
)
def test_what_cannot_be_measured_is_refused(folders, tmp_path, words, message):
    assert message in refusal("calibrate", *words)
    assert not (tmp_path / "calibration.html").exists()
