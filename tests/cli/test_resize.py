"""upscale and downscale: the commands, and `Model`."""

import io
import json
import shutil
import struct
import zlib
from dataclasses import replace

import numpy as np
import png
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms
from skimage.color import rgb2ycbcr
from torch import nn

from cycletrain import Model
from cycletrain.evaluation.reach import plan_tiles
from cycletrain.evaluation.resizer import Resizer
from cycletrain.images.read import read_picture
from cycletrain.networks import EDSR, RRDB, Compact, ConvDegenerator, LinearDegenerator
from cycletrain.runs.weights import read_model
from tests.plugins import EvenOnly
from tests.support import cycletrain, photo, refusal, save_image, snapshot, succeed, train

PHOTO = photo("coffee")[100:140, 200:260]
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
pytestmark = pytest.mark.xdist_group("resize")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("runs")
    return {
        color: train(folder / color, photos, "scale=2", f"color={color}", "steps=12")
        for color in ("luma", "rgb")
    }


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def stirred(network):
    """With weights large enough that its whole reach shows in 8 bits."""
    for parameter in network.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return network


@settings(max_examples=12)
@given(st.integers(0, 5), st.integers(1, 75), st.integers(1, 75), st.integers(7, 40))
def test_tiles_equal_the_whole_image(kind, height, width, tile):
    torch.manual_seed(0)
    resizer = [
        Resizer(3, True),
        Resizer(2, True, stirred(Compact(3, 2, 8, 16))),
        Resizer(4, True, stirred(EDSR(1, 4, 8, 3)), "luma"),
        Resizer(2, True, stirred(RRDB(3, 2, 8, 1, 4))),
        Resizer(4, False, stirred(ConvDegenerator(3, 4, 8, 2))),
        Resizer(3, False, stirred(LinearDegenerator(1, 3, 3)), "luma"),
    ][kind]
    unit = 1 if resizer.enlarges else resizer.scale
    image = photo("astronaut")[: height * unit, 100 : 100 + width * unit]
    assert resizer.tiling.blend == 0
    assert np.abs(resizer(image, tile=tile).astype(int) - resizer(image, tile=0)).max() <= 1


def test_the_reach_that_is_found_is_the_networks_own():
    lopsided = nn.Sequential(nn.Conv2d(1, 4, (3, 21), padding=(1, 10)), nn.PixelShuffle(2))
    found = [plan_tiles(network, 1, 2, 1).context for network in (Compact(1, 2, 4, 9), lopsided)]
    assert found == [11, 10]


def test_a_strided_network_meets_each_tile_in_phase():
    resizer = Resizer(2, True, EvenOnly(3, 2))
    image = photo("astronaut")[:70, :90]
    whole = resizer(image, tile=0)
    assert np.abs(resizer(image, tile=13).astype(int) - whole).max() <= 1


def test_a_network_that_looks_everywhere_is_blended_without_seams():
    class Levelling(nn.Upsample):
        def forward(self, lr):
            return super().forward(lr) - lr.mean() + 0.5

    ramp = np.tile(np.linspace(60, 200, 192), (40, 1)).round().astype(np.uint8)[..., None]
    resizer = Resizer(2, True, Levelling(scale_factor=2))
    assert resizer.tiling.blend
    result = resizer(ramp, tile=32).astype(int)
    resizer.__dict__["tiling"] = replace(resizer.tiling, blend=0)
    seamed = resizer(ramp, tile=32).astype(int)
    assert 3 * np.abs(np.diff(result, axis=1)).max() < np.abs(np.diff(seamed, axis=1)).max()


def test_an_rgb_model_gives_its_networks_own_output(runs, tmp_path):
    save_image(tmp_path / "in.png", PHOTO)
    image = torch.from_numpy(PHOTO.copy()).permute(2, 0, 1)[None] / 255
    for command, role in (("upscale", "generator"), ("downscale", "degenerator")):
        succeed(command, runs["rgb"], tmp_path / "in.png", tmp_path / "out.png")
        expected = read_model(runs["rgb"])[role].rebuild(trust=False)(image)[0].permute(1, 2, 0).detach()
        assert np.abs(pixels(tmp_path / "out.png") - 255 * expected.clamp(0, 1).numpy()).max() < 0.501


def test_a_luma_model_gives_its_own_luma_and_bicubics_chroma(runs):
    muted = PHOTO // 2 + 60
    ours, bicubic = (rgb2ycbcr(Model(model, scale=2).upscale(muted)) for model in (runs["luma"], "bicubic"))
    generator = read_model(runs["luma"])["generator"].rebuild(trust=False)
    luma = 255 * generator(torch.from_numpy(rgb2ycbcr(muted)[None, None, ..., 0]).float() / 255)
    assert np.abs(ours[..., 0] - luma[0, 0].detach().numpy()).max() < 0.5
    assert np.abs(ours[..., 1:] - bicubic[..., 1:]).max() < 0.6


@pytest.mark.parametrize("color", ["luma", "rgb"])
@pytest.mark.parametrize("planes", [1, 2, 3, 4])
def test_alpha_and_16_bits_survive(runs, tmp_path, color, planes):
    alpha = np.tile(np.linspace(0, 255, 60), (40, 1))[..., None].astype(np.uint8)
    shallow = np.dstack([PHOTO[..., : 1 if planes < 3 else 3], alpha][: 2 - planes % 2])
    with (tmp_path / "in.png").open("wb") as file:
        writer = png.Writer(60, 40, greyscale=planes < 3, alpha=planes % 2 == 0, bitdepth=16)
        writer.write(file, (shallow.astype(np.uint16) * 257).reshape(40, -1))
    succeed("upscale", runs[color], tmp_path / "in.png", tmp_path / "out.png")
    *_, rows, info = png.Reader(bytes=(tmp_path / "out.png").read_bytes()).read()
    deep = np.array([list(row) for row in rows]).reshape(80, 120, planes)
    assert info["bitdepth"] == 16
    assert (deep % 257).any()
    assert np.abs(deep / 257 - Model(runs[color]).upscale(shallow)).max() < 1.5
    if planes % 2 == 0:
        assert np.abs(deep[0, :, -1] / 257 - np.linspace(0, 255, 120)).max() < 2.5
    succeed("upscale", runs[color], tmp_path / "in.png", tmp_path / "out.TIF")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.TIF").reshape(deep.shape), deep)
    assert "would lose the input's 16 bits" in refusal(
        "upscale", runs[color], tmp_path / "in.png", tmp_path / "a.jpg"
    )


@pytest.mark.parametrize(
    ("given", "made"), [("jpg", "png"), ("png", "jpg"), ("tif", "webp"), ("webp", "tif")]
)
def test_a_colour_profile_survives(tmp_path, given, made):
    Image.fromarray(PHOTO).save(tmp_path / f"in.{given}", icc_profile=PROFILE)
    succeed("downscale", "bicubic", tmp_path / f"in.{given}", tmp_path / f"out.{made}", "--scale", 3)
    result = Image.open(tmp_path / f"out.{made}")
    assert (result.size, result.info["icc_profile"]) == ((20, 13), PROFILE)


def test_every_png_keeps_its_transparency(shared):
    for path in sorted((shared / "files/pngsuite").glob("*.png")):
        *size, rows, info = png.Reader(bytes=path.read_bytes()).asDirect()
        samples = read_picture(path).samples
        assert (samples.shape[2] % 2 == 0) == info["alpha"], path.name
        if info["alpha"]:
            alpha = np.array([list(row) for row in rows]).reshape(*size[::-1], -1)[..., -1] / (
                2 ** info["bitdepth"] - 1
            )
            assert np.abs(samples[..., -1] / np.iinfo(samples.dtype).max - alpha).max() < 0.01, path.name


def test_bicubic_downscaling_gives_matlabs_files(shared, tmp_path):
    succeed("downscale", "bicubic", shared / "data/Set5/HR", tmp_path, "--scale", 3)
    scores = (
        json.loads(
            succeed("evaluate", "bicubic", shared / "data/Set5/HR", "--lr", lr, "--scale", 3, "--json").out
        )
        for lr in (tmp_path, shared / "data/Set5/LR_x3")
    )
    assert next(scores) == next(scores)


def test_downscaling_makes_a_training_set_with_the_learned_noise(tmp_path, photos):
    words = "recipe=few_pairs", f"data.extra_hr={photos}", "calibration=null", "color=rgb", "steps=1"
    run = train(tmp_path / "run", photos, *words)
    for name, *flags in (("noisy",), ("again",), ("clean", "--no-noise")):
        succeed("downscale", run, photos, tmp_path / name, *flags)
    noisy, again, clean = (pixels(tmp_path / name / "coffee.png") for name in ("noisy", "again", "clean"))
    assert (noisy == again).all()
    assert (noisy - clean).std() == pytest.approx(np.hypot(1, 0.41), rel=0.1)
    train(tmp_path / "next", photos, f"data.lr={tmp_path / 'noisy'}")


def bomb(side):
    buffer = io.BytesIO()
    Image.new("1", (1, 1)).save(buffer, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + buffer.getvalue()[24:29]
    return buffer.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + buffer.getvalue()[33:]


def test_a_tree_as_people_have_it(runs, tmp_path):
    source, odd = tmp_path / "my photos [2], é", "sub dir/a, b (é) [1].v2"
    save_image(source / "clean.png", PHOTO)
    for name, kind in ((f"{odd}.PNG", "PNG"), ("wrong.jpg", "TIFF"), ("b.BMP", "BMP"), ("w.WebP", "WEBP")):
        (source / name).parent.mkdir(exist_ok=True)
        Image.fromarray(PHOTO).save(source / name, kind, lossless=True)
    Image.fromarray(PHOTO).convert("CMYK").save(source / "cmyk.tiff")
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PHOTO)).save(source / "turned.png", exif=exif)
    for name in (".DS_Store", "._clean.png", "Thumbs.db", "notes.txt"):
        (source / name).write_text("junk")
    (source / "sub dir/loop").symlink_to(source)
    assert "Wrote 7 images" in succeed("upscale", runs["luma"], source, tmp_path / "out").err
    results = snapshot(tmp_path / "out")
    assert tmp_path / f"out/{odd}.png" in results
    assert (len(results), len(set(results.values()))) == (7, 1)

    (source / "cut.png").write_bytes((source / "clean.png").read_bytes()[:500])
    (source / "huge.png").write_bytes(bomb(16_000))
    shutil.copy(source / "b.BMP", source / "b.png")
    outcome = cycletrain("upscale", runs["luma"], source, tmp_path / "second")
    assert (outcome.status, len(snapshot(tmp_path / "second"))) == (1, 6)
    for words in (
        "cut.png cannot be read",
        "huge.png is too large",
        f"b.BMP and {source}/b.png have the same stem",
    ):
        assert words in outcome.err


def test_inputs_are_never_overwritten(tmp_path):
    for name in ("a.png", "b.png", "big/b.png", "in/in/c.png", "in/c.png"):
        save_image(tmp_path / name, PHOTO)
    (tmp_path / "link").symlink_to(tmp_path / "big")
    before, command = snapshot(tmp_path), ("upscale", "bicubic", "--scale", 2)
    for source, target in (("a.png", "a.png"), ("a.png", "."), ("big", "link"), ("big/b.png", "link/b.png")):
        assert "never overwritten" in refusal(*command, tmp_path / source, tmp_path / target)
    assert "did not write it" in refusal(*command, tmp_path / "b.png", tmp_path / "big")
    for source, target in (("in", "."), (".", "big")):
        refusal(*command, tmp_path / source, tmp_path / target)
    assert "never overwritten" in refusal(*command, tmp_path / "in", tmp_path, "--overwrite")
    assert before == snapshot(tmp_path)
    assert not (tmp_path / "big/big").exists()


def test_refusals(runs, tmp_path, photos):
    one, out = photos / "coffee.png", tmp_path / "out"
    save_image(tmp_path / "dot.png", PHOTO[:1, :1])
    assert "needs --scale" in refusal("upscale", "bicubic", one, out)
    assert "trained for scale 2" in refusal("upscale", runs["rgb"], one, out, "--scale", 4)
    assert "no degenerator" in refusal("downscale", runs["rgb"] / "generator.safetensors", one, out)
    assert "does not exist" in refusal("upscale", runs["rgb"], tmp_path / "nothing", out)
    assert "holds no PNG" in refusal(
        "upscale", runs["rgb"], tmp_path.joinpath("empty").mkdir() or tmp_path / "empty", out
    )
    assert "must be a folder, or end in" in refusal("upscale", runs["rgb"], one, tmp_path / "a.gif")
    assert "must be one too" in refusal("upscale", runs["rgb"], photos, tmp_path / "a.png")
    assert "tile is -1" in refusal("upscale", runs["rgb"], one, out, "--tile", -1)
    assert "too small to shrink by 2" in refusal("downscale", runs["rgb"], tmp_path / "dot.png", out)
    assert not out.exists()
    with pytest.raises(ValueError, match="must be uint8 or uint16"):
        Model(runs["rgb"]).upscale(PHOTO / 255)
    with pytest.raises(ValueError, match="of mode P"):
        Model(runs["rgb"]).upscale(Image.fromarray(PHOTO).convert("P"), tile=np.int64(32))
