"""Exports and imports against the picture that spandrel makes. CI runs these where it is installed."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from safetensors.torch import load_file
from skimage.metrics import peak_signal_noise_ratio

from cycletrain import Model
from cycletrain.runs.weights import SavedNetwork, build_network
from tests.cli.test_export import HAS_SPANDREL
from tests.cli.test_shipping import GREY, PICTURE, by_onnx, saved
from tests.support import ROOT, photo, refusal, save_image, succeed, train

pytestmark = [
    pytest.mark.skipif(not HAS_SPANDREL, reason="needs the spandrel extra"),
    pytest.mark.filterwarnings("ignore"),
]


def by_spandrel(path, picture):
    """Levels, not rounded."""
    import spandrel

    images = torch.from_numpy(np.atleast_3d(picture) / np.float32(255)).permute(2, 0, 1)[None]
    return 255 * spandrel.ModelLoader().load_from_file(path)(images)[0].permute(1, 2, 0).squeeze(-1).numpy()


def wrapped(path, architecture, **arguments):
    node = {"_target_": "cycletrain.networks.Spandrel", "architecture": architecture, "channels": 3}
    node |= {"scale": 2, "arguments": arguments}
    state = build_network(node, "generator").state_dict()
    SavedNetwork(path, "generator", node, 2, "rgb", state).write()
    return path


@pytest.mark.parametrize("arguments", [{}, {"rgb_mean": [0.5, 0.5, 0.5]}, {"img_range": 1.0}], ids=str)
def test_an_argument_that_the_weights_lack_is_refused_by_name(tmp_path, arguments):
    weights = wrapped(tmp_path / "span.safetensors", "SPAN", feature_channels=8, **arguments)
    for output in (tmp_path / "out.pth", tmp_path / "out.safetensors"):
        if arguments:
            assert f"assumes {next(iter(arguments))}=" in refusal("export", weights, output)
            assert not output.exists()
        else:
            succeed("export", weights, output)
            assert np.abs(by_spandrel(output, PICTURE) - Model(weights).upscale(PICTURE)).max() < 0.51


@pytest.mark.parametrize("scale", [1, 2])
def test_an_unshuffling_esrgan_ships_in_every_format(tmp_path, scale):
    weights = saved(tmp_path / "model.safetensors", "RRDB", scale, unshuffle=True, growth=4)
    succeed("export", weights, tmp_path / "model.pth")
    theirs = by_spandrel(tmp_path / "model.pth", PICTURE)
    assert np.abs(theirs - Model(weights).upscale(PICTURE)).max() < 0.51
    succeed("export", tmp_path / "model.pth", tmp_path / "model.onnx")
    assert np.abs(theirs - by_onnx(tmp_path / "model.onnx", PICTURE)).max() < 0.01


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        (
            "SwinIR",
            {
                "embed_dim": 12,
                "depths": [2],
                "num_heads": [2],
                "upsampler": "pixelshuffledirect",
                "window_size": 8,
            },
        ),
        # The tracer would freeze DySample's grid, so this one takes torch.export.
        ("RealPLKSR", {"dim": 16, "n_blocks": 1, "dysample": True}),
    ],
    ids=["SwinIR", "DySample"],
)
@pytest.mark.slow
def test_onnx_follows_a_network_that_computes_with_the_size(tmp_path, architecture, arguments):
    weights = wrapped(tmp_path / "model.safetensors", architecture, **arguments)
    succeed("export", weights, tmp_path / "model.onnx")
    for picture in (PICTURE, PICTURE[:40, :8]):
        assert np.abs(by_onnx(tmp_path / "model.onnx", picture) - by_spandrel(weights, picture)).max() < 0.05
    if architecture == "SwinIR":  # Its graph would mix up the images of a batch.
        import onnx

        assert onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


def test_another_trainers_grey_model_always_sees_full_range_grey(tmp_path, photos):
    from spandrel.architectures.Compact import Compact

    state, public = (
        Compact(num_in_ch=1, num_out_ch=1, num_feat=8, num_conv=1, upscale=2).state_dict(),
        tmp_path / "a.pth",
    )
    torch.save({"params": state}, public)
    theirs = by_spandrel(public, GREY)
    assert np.abs(Model(public).upscale(GREY) - theirs).max() < 0.51

    muted = GREY // 4 + 96  # Luma is clipped further out than grey is.
    theirs = by_spandrel(public, muted)
    save_image(tmp_path / "lr/a.png", muted)
    save_image(tmp_path / "hr/a.png", truth := muted.repeat(2, 0).repeat(2, 1))
    scores = json.loads(succeed("evaluate", public, tmp_path / "hr", "--lr", tmp_path / "lr", "--json").out)
    psnr = peak_signal_noise_ratio(truth[2:-2, 2:-2] / 255, theirs[2:-2, 2:-2] / 255) + 20 * np.log10(
        255 / 219
    )
    assert scores["images"]["a"]["psnr"] == pytest.approx(psnr, abs=0.05)

    run = train(tmp_path / "run", photos, f"init_from={public}", "recipe=supervised", "steps=2")
    succeed("export", run, tmp_path / "tuned.pth")
    assert np.abs(Model(run).upscale(GREY) - by_spandrel(tmp_path / "tuned.pth", GREY)).max() < 0.51


@pytest.mark.slow
def test_the_guide_leads_from_published_weights_to_a_better_model_in_spandrel(tmp_path, monkeypatch):
    """Runs the guide's `yml`, `bash` and `py` blocks, with a smaller network and fewer steps."""
    from spandrel.architectures.Compact import Compact

    monkeypatch.chdir(tmp_path)
    folders = {"pairs": ("astronaut", "coffee", "rocket"), "test_pairs": ("chelsea",)}
    for folder, names in folders.items():
        for name in names:
            hr = Image.fromarray(photo(name)[100:196, 150:246])
            save_image(Path(folder, "hr", f"{name}.png"), np.asarray(hr))
            lr = hr.filter(ImageFilter.GaussianBlur(1)).reduce(4)
            save_image(Path(folder, "lr", f"{name}.png"), np.asarray(lr))
    published = Compact(num_feat=8, num_conv=1, upscale=4).state_dict()
    torch.save({"params": published}, "realesr-general-x4v3.pth")

    page = (ROOT / "docs/fine-tune.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(yml|bash|py)\n(.*?)^```", page, re.M | re.S))
    options = blocks["yml"]
    for key, value in {"num_feat": 8, "num_conv": 1, "gt_size": 32, "total_iter": 20}.items():
        options = re.sub(rf"{key}: \d+", f"{key}: {value}", options)
    Path("finetune.yml").write_text(options)
    scores = []
    for _, command, *words in map(shlex.split, blocks["bash"].splitlines()):
        extra = {"train": ["wandb.mode=disabled"], "evaluate": ["--json"]}.get(command, [])
        said = succeed(command, *words, *extra).out
        if command == "evaluate":
            scores.append(json.loads(said)["images"]["chelsea"]["psnr"])
    exec(blocks["py"], {})

    assert scores[1] > scores[0] + 0.2
    torch.testing.assert_close(load_file("runs/finetune/initial/generator.safetensors"), dict(published))
    ours = Model("runs/finetune/best").upscale(PICTURE)
    assert np.abs(by_spandrel("4x_mine.pth", PICTURE) - ours).max() < 0.51
