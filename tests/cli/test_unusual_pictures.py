"""What `upscale` must not lose or spoil in silence."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from cycletrain import Model
from cycletrain.images.read import read_picture
from tests.support import cycletrain, photo, refusal, succeed, train


def frames():
    return [Image.fromarray(photo("coffee")[top : top + 24, :24]) for top in (0, 50, 100)]


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "avif"])
def test_several_frames_are_refused(tmp_path, suffix):
    first, *others = frames()
    (tmp_path / "in").mkdir()
    first.save(path := tmp_path / f"in/a.{suffix}", save_all=True, append_images=others)
    assert f"{path} has 3 " in refusal("upscale", "bicubic", path, tmp_path / "b.png", "--scale=2")
    assert "Only the first frame" in succeed("evaluate", "bicubic", path.parent, "--scale=2").err
    first.save(tmp_path / "in/b.png")
    assert cycletrain("upscale", "bicubic", path.parent, tmp_path / "out", "--scale=2").status == 1
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["b.png"]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("extra", [("unspecified",), ("unassalpha", "unspecified")])
def test_a_band_that_is_not_alpha_is_refused(tmp_path, dtype, extra):
    bands = np.full((8, 8, 3 + len(extra)), 200, dtype)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=extra)
    message = refusal("upscale", "bicubic", tmp_path / "a.tif", tmp_path / "b.tif", "--scale=2")
    assert f"{3 + len(extra)} bands" in message or "cannot be read" in message


def test_a_preview_is_no_frame(tmp_path):
    first, second, _ = frames()
    first.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[second])
    with tifffile.TiffWriter(tmp_path / "b.tif") as file:
        file.write(np.asarray(first))
        file.write(np.asarray(first)[::2, ::2], subfiletype=1)
    found = [read_picture(tmp_path / name) for name in ("a.jpg", "b.tif")]
    assert [(each.unread, each.samples.shape) for each in found] == [("", (24, 24, 3))] * 2


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_colour_under_transparent_pixels_stays_out_of_sight(tmp_path, photos, dtype):
    top = np.iinfo(dtype).max
    inside = np.hypot(*np.ogrid[-24:24, -24:24]) < 12
    on_black = (inside[..., None] * np.full(4, top)).astype(dtype)
    on_white = np.dstack([np.full_like(on_black[..., :3], top), on_black[..., 3]])
    bicubic = Model("bicubic", scale=4)
    for resize in (bicubic.upscale, bicubic.downscale, Model(train(tmp_path, photos, "steps=1")).upscale):
        ours, ideal = resize(on_black).astype(int), resize(on_white).astype(int)
        assert (ours[..., 3] == ideal[..., 3]).all()
        assert np.abs(ours - ideal)[ours[..., 3] > 0].max() <= top // 255
