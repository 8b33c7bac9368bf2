import numpy as np
import pytest

from cycletrain.data.folders import read_pairs
from tests.support import save_image


def flat(path, width, height, level=0):
    save_image(path, np.full((height, width, 3), level, np.uint8))


@pytest.mark.parametrize("pattern", ["{}.png", "{}x4.png", "{}_X4.BMP"])
def test_partners_are_found_by_name(tmp_path, pattern):
    for level, stem in enumerate(["0001", "00010", "box4", "é (1)"]):
        flat(tmp_path / f"hr/{stem}.png", 34, 19, level)
        flat(tmp_path / "lr" / pattern.format(stem), 8, 4, level)
    flat(tmp_path / "lr/0001x2.png", 17, 9)
    for stray in (".DS_Store", "._0001.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "hr" / stray).write_text("not an image")
    pairs, problems = read_pairs(tmp_path / "hr", tmp_path / "lr", 4)
    assert problems == []
    assert [(pair.hr[0, 0, 0], pair.lr[0, 0, 0]) for pair in pairs] == [(level, level) for level in range(4)]
    assert {pair.hr.shape for pair in pairs} == {(16, 32, 3)}


def test_every_problem_is_found_in_one_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hr, lr = tmp_path.joinpath("hr").relative_to(tmp_path), tmp_path.joinpath("lr").relative_to(tmp_path)
    for stem in ("good", "alone", "size", "broken", "twice", "half"):
        flat(hr / f"{stem}.png", 128, 96)
    flat(hr / "good.bmp", 128, 96)
    for stem in ("good", "orphan", "twice", "twicex4", "halfx2"):
        flat(lr / f"{stem}.png", 32, 24)
    flat(lr / "size.png", 120, 80)
    (lr / "broken.png").write_text("oops")
    assert sorted(read_pairs(hr, lr, 4)[1]) == [
        "hr/alone.png has no LR partner in lr.",
        "hr/good.bmp and hr/good.png have the same stem. Rename or remove one.",
        "hr/half.png has no LR partner in lr. halfx2.png is not for scale 4.",
        "hr/twice.png has two LR partners, lr/twice.png and lr/twicex4.png. Remove one.",
        "lr/broken.png cannot be read: it is not a PNG, JPEG, WebP, TIFF, BMP, AVIF or HEIC image.",
        "lr/orphan.png has no HR partner in hr.",
        "lr/size.png is 120x80, but hr/size.png at scale 4 needs 32x24.",
    ]


def test_a_folder_without_images_says_what_it_has(tmp_path):
    flat(tmp_path / "X4/0001.png", 8, 8)
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/0001.dng").touch()
    assert "images. It has 0001.dng." in read_pairs(tmp_path / "raw", None, 4)[1][0]
    assert "does not exist" in read_pairs(tmp_path / "nowhere", None, 4)[1][0]
    assert "is a file. Name a folder" in read_pairs(tmp_path / "X4/0001.png", None, 4)[1][0]
