"""What leaves cycletrain looks as it should elsewhere, as far as that needs no spandrel."""

import os
import struct
import subprocess
import sys

import numpy as np
import png
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from cycletrain import Model
from cycletrain.runs.weights import SavedNetwork, build_network, read_model
from tests.support import photo, refusal, save_image, succeed

PICTURE = photo("coffee")[100:143, 200:258]
GREY = photo("camera")[100:140, 200:250]
_RUN_ONNX = """
import sys, numpy, onnxruntime
assert onnxruntime.__version__.startswith("1.17."), onnxruntime.__version__
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.save(sys.argv[2], session.run(None, {"input": numpy.load(sys.argv[2])})[0])
"""


def saved(path, kind, scale=2, color="rgb", role="generator", change=None, **arguments):
    """Write a small network, whose weights are stirred so that it is far from an interpolation."""
    node = {"_target_": f"cycletrain.networks.{kind}", "channels": 3 if color == "rgb" else 1, "scale": scale}
    node |= {"width": 8, "depth": 1, **arguments}
    state = build_network(node, role).state_dict()
    if change:
        change(state)
    else:
        state = {key: value + 0.03 * torch.randn_like(value) for key, value in state.items()}
    SavedNetwork(path, role, node, scale, color, state).write()
    return path


def by_onnx(path, picture):
    """Levels, not rounded. ONNXRUNTIME_1_17 may name a folder with that version, which must then agree."""
    import onnx
    import onnxruntime

    model = onnx.load(path)
    onnx.checker.check_model(model)
    # The newest that onnxruntime 1.17 reads are IR version 9 and opset 20.
    assert model.ir_version <= 9
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    images = (picture / np.float32(255)).transpose(2, 0, 1)[None]
    output = onnxruntime.InferenceSession(path).run(None, {"input": images})[0]
    if folder := os.environ.get("ONNXRUNTIME_1_17"):
        np.save(exchange := path.with_suffix(".npy"), images)
        command = [sys.executable, "-S", "-c", _RUN_ONNX, path, exchange]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": folder}, check=True)
        np.testing.assert_allclose(np.load(exchange), output, atol=1e-4, rtol=1e-4)
    return output[0].transpose(1, 2, 0).clip(0, 1) * 255


@pytest.mark.parametrize(
    ("kind", "scale", "color", "arguments"),
    [
        ("Compact", 4, "rgb", {}),
        ("Compact", 2, "luma", {}),
        ("EDSR", 3, "luma", {}),
        ("RRDB", 2, "rgb", {"unshuffle": True, "growth": 4}),
        ("ConvDegenerator", 3, "luma", {"role": "degenerator"}),
    ],
)
def test_onnx_takes_rgb_and_gives_our_picture(tmp_path, kind, scale, color, arguments):
    weights = saved(tmp_path / "model.safetensors", kind, scale, color, **arguments)
    succeed("export", weights, tmp_path / "model.onnx")
    ours = Model(weights).downscale if "role" in arguments else Model(weights).upscale
    for picture in (PICTURE, PICTURE[:3, :4]):
        assert np.abs(by_onnx(tmp_path / "model.onnx", picture) - ours(picture)).max() < 0.51


def test_a_pth_holds_the_weights_alone_and_may_be_replaced(tmp_path):
    weights = saved(tmp_path / "model.safetensors", "Compact")
    for _ in range(2):
        succeed("export", weights, tmp_path / "model.pth")
    content = torch.load(tmp_path / "model.pth", weights_only=True)
    torch.testing.assert_close(content, {"params": read_model(weights)["generator"].state}, rtol=0, atol=0)
    torch.save(content, tmp_path / "model.pth")
    assert "add --overwrite" in refusal("export", weights, tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("kind", "arguments", "reason"),
    [
        ("EDSR", {}, "reads no EDSR"),
        ("RRDB", {"scale": 3}, "reads no RRDB"),
        ("RRDB", {"growth": 33}, "reads no RRDB"),
        ("Compact", {"color": "luma"}, "color=luma"),
    ],
)
def test_weights_that_other_tools_would_get_wrong_are_refused(tmp_path, kind, arguments, reason):
    weights = saved(tmp_path / "model.safetensors", kind, **arguments)
    for output in (tmp_path / "out.pth", tmp_path / "out.safetensors"):
        assert reason in refusal("export", weights, output)
        assert not output.exists()
    succeed("export", weights, output, "--any-weights")
    assert np.array_equal(Model(output).upscale(PICTURE), Model(weights).upscale(PICTURE))
    assert "always checked" in refusal("export", weights, tmp_path / "out.onnx", "--any-weights")


def test_a_model_that_colours_grey_gives_colour(tmp_path):
    def redden(state):
        state["body.4.bias"][:4] += 0.02

    weights = saved(tmp_path / "model.safetensors", "Compact", change=redden)
    model = Model(weights)
    expected = model.upscale(np.dstack([GREY] * 3))
    assert np.array_equal(model.upscale(GREY), expected)
    assert np.array_equal(model.upscale(np.dstack([GREY, 255 + 0 * GREY]), tile=16)[..., :3], expected)
    save_image(tmp_path / "grey.png", GREY)
    succeed("upscale", weights, tmp_path / "grey.png", tmp_path / "out.png")
    assert np.array_equal(Image.open(tmp_path / "out.png"), expected)
    plain = saved(tmp_path / "plain.safetensors", "Compact", change=lambda state: None)
    assert Model(plain).upscale(GREY).shape == (80, 100)


def chunks_of(path):
    return dict(png.Reader(bytes=path.read_bytes()).chunks())


@pytest.mark.parametrize(
    ("kind", "data", "is_srgb"),
    [
        (b"gAMA", struct.pack(">I", 100000), False),
        (b"gAMA", struct.pack(">I", 45455), True),
        (b"cHRM", struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000), False),
        (b"cICP", bytes([9, 16, 0, 1]), False),
        (b"cICP", bytes([1, 13, 0, 1]), True),
        (b"sRGB", b"\0", True),
    ],
)
def test_a_pngs_colour_space_is_kept_or_the_format_is_refused(tmp_path, kind, data, is_srgb):
    info = PngImagePlugin.PngInfo()
    info.add(kind, data)
    Image.fromarray(PICTURE).save(tmp_path / "in.png", pnginfo=info)
    for command in ("upscale", "downscale"):
        words = (command, "bicubic", "--scale", 2, tmp_path / "in.png")
        succeed(*words, tmp_path / "out.png")
        assert chunks_of(tmp_path / "out.png")[kind] == data
    for output in (tmp_path / "out.jpg", tmp_path / "out.tif"):
        if is_srgb:
            succeed(*words, output)
        else:
            assert f"colour space ({kind.decode()})" in refusal(*words, output)


def test_other_formats_colour_spaces_become_pngs_chunks(tmp_path):
    import pillow_heif

    image, source = Image.fromarray(PICTURE), tmp_path / "in"
    source.mkdir()
    pillow_heif.from_pillow(image).save(source / "hdr.heic", color_primaries=9, transfer_characteristics=16)
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    image.save(source / "adobe.jpg", exif=exif)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image.save(source / "profiled.jpg", exif=exif, icc_profile=profile)
    image.save(source / "plain.avif")
    succeed("upscale", "bicubic", source, tmp_path / "out", "--scale", 2)
    assert chunks_of(tmp_path / "out/hdr.png")[b"cICP"] == bytes([9, 16, 0, 1])
    adobe = Image.open(tmp_path / "out/adobe.png").info
    assert (round(1 / adobe["gamma"], 2), adobe["chromaticity"][4:6]) == (2.2, (0.21, 0.71))
    for name in ("profiled", "plain"):
        assert not {b"cICP", b"gAMA", b"cHRM"} & chunks_of(tmp_path / f"out/{name}.png").keys()


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ({"outscale": 3.5}, (203, 151)),
        ({"outscale": 5}, (290, 215)),
        ({"width": 100}, (100, 74)),
        ({"height": 86}, (116, 86)),
        ({"width": 64, "height": 200}, (64, 200)),
    ],
)
def test_any_size_is_the_models_result_resized(tmp_path, size, expected):
    weights = saved(tmp_path / "model.safetensors", "Compact", scale=4)
    save_image(tmp_path / "in.png", PICTURE)
    flags = [f"--{name}={value}" for name, value in size.items()]
    for model, large in ((weights, Model(weights).upscale(PICTURE)), ("bicubic", PICTURE)):
        succeed("upscale", model, tmp_path / "in.png", tmp_path / "out.png", *flags)
        found = np.asarray(Image.open(tmp_path / "out.png"))
        planes = [Image.fromarray(plane) for plane in large.astype(np.float32).transpose(2, 0, 1)]
        by_pillow = np.dstack([plane.resize(expected, Image.Resampling.BICUBIC) for plane in planes])
        # Pillow treats the border otherwise.
        assert np.abs(found - by_pillow.clip(0, 255))[10:-10, 10:-10].max() < 0.51
    assert np.array_equal(Model("bicubic", scale=1).upscale(PICTURE, **size), found)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--outscale=nan", "positive number"),
        ("--width=0", "positive whole number"),
        ("--outscale=2 --height=9", "only one"),
        ("--outscale=1e300", "1000 megapixels"),
    ],
)
def test_a_size_that_cannot_be_made_is_refused(tmp_path, photos, flags, reason):
    assert reason in refusal("upscale", "bicubic", photos / "camera.png", tmp_path / "a.png", *flags.split())
