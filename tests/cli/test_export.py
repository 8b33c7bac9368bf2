"""Export, and models that spandrel reads. CI runs the tests that need spandrel where it is installed."""

import importlib.util
import json
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cycletrain import Model
from cycletrain.runs.weights import read_model
from tests.support import ROOT, metrics, photo, photo_tensor, refusal, succeed, summary, tiny, train

HAS_SPANDREL = importlib.util.find_spec("spandrel") is not None
needs_spandrel = pytest.mark.skipif(not HAS_SPANDREL, reason="needs the spandrel extra")
SMALL = ("generator.width=8", "generator.depth=1", "optim.generator.learning_rate=0.01")


def network(model, role="generator", trust=False):
    return read_model(model)[role].rebuild(trust=trust).eval()


@pytest.mark.parametrize(
    ("words", "role"),
    [
        (["color=rgb"], "generator"),
        (["generator=rrdb", "scale=3"], "generator"),
        (["degenerator=blur"], "degenerator"),
    ],
)
def test_onnx_equals_pytorch_at_other_sizes(tmp_path, photos, words, role):
    import onnxruntime

    run = train(tmp_path / "run", photos, *words, *SMALL)
    succeed("export", run / f"{role}.safetensors", tmp_path / "new/model.onnx")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.onnx"]
    assert str(ROOT).encode() not in (tmp_path / "new/model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "new/model.onnx")
    for images in (photo_tensor(side=20)[:1], photo_tensor(side=72)[..., :44]):
        images = images[:, : 3 if "color=rgb" in words else 1].contiguous()
        found = session.run(None, {"input": images.numpy()})[0]
        np.testing.assert_allclose(found, network(run, role)(images).detach(), atol=1e-5)


def test_onnx_that_has_frozen_a_size_is_not_written(tmp_path, photos):
    words = ("generator._target_=tests.plugins.SizeBound", "~generator.width", "~generator.depth")
    run = train(tmp_path / "run", photos, *words)
    assert "matches PyTorch at every size" in refusal("export", run, tmp_path / "model.onnx", "--trust")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize("words", [["ema_decay=0.9"], ["generator=rrdb", "generator.growth=4"]])
def test_exported_weights_are_the_same_model(tmp_path, photos, words):
    run = train(tmp_path / "run", photos, *words, *SMALL)
    succeed("export", run / "last.ckpt", tmp_path / "model.safetensors")
    images = photo_tensor()[:, :1]
    torch.testing.assert_close(network(tmp_path / "model.safetensors")(images), network(run)(images))
    assert "part of the model itself" in refusal("export", run, run / "degenerator.safetensors")
    assert "must end in" in refusal("export", run, tmp_path / "model.pth")
    assert "no weights" in refusal("export", "bicubic", tmp_path / "model.onnx")


@pytest.mark.skipif(HAS_SPANDREL, reason="spandrel is installed")
def test_without_the_extra_the_refusal_says_how_to_get_it(tmp_path, photos):
    torch.save({"params": {"a": torch.ones(1)}}, tmp_path / "other.pth")
    assert "pip install '.[spandrel]'" in refusal("evaluate", tmp_path / "other.pth", photos)
    assert "pip install '.[spandrel]'" in refusal(*tiny(tmp_path / "run", photos, "generator=spandrel"))


def test_a_strangers_weights_run_no_code(tmp_path, photos):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "mark").mkdir, ()

    torch.save({"params": Marker()}, tmp_path / "pickled.pth")
    assert "It was not loaded" in refusal(
        "upscale", tmp_path / "pickled.pth", photos, tmp_path / "out", "--trust"
    )
    assert not (tmp_path / "mark").exists()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(torch.nn.Conv2d(1, 1, 1)).save(str(tmp_path / "scripted.pt"))
    assert "is TorchScript" in refusal("upscale", tmp_path / "scripted.pt", photos, tmp_path / "out")


def test_a_generator_that_changes_its_input_does_not_corrupt_the_cycle(tmp_path, photos):
    own = ("~generator.width", "~generator.depth")
    rude, polite = (
        train(tmp_path / name, photos, f"generator._target_=tests.plugins.{name}", *own)
        for name in ("InPlace", "OutOfPlace")
    )
    assert metrics(rude) == metrics(polite)


@needs_spandrel
@pytest.mark.parametrize(
    "words",
    [
        ["color=rgb"],
        ["scale=3"],
        ["generator=rrdb", "color=rgb"],
        ["generator=rrdb", "generator.growth=4", "scale=2"],
        ["generator=rrdb", "generator.growth=4", "scale=8", "patch_size=11"],
    ],
)
def test_spandrel_loads_our_exports_with_the_same_output(tmp_path, photos, words):
    import spandrel

    run = train(tmp_path / "run", photos, *words, *SMALL)
    succeed("export", run, tmp_path / "model.safetensors")
    theirs = spandrel.ModelLoader().load_from_file(tmp_path / "model.safetensors")
    images = photo_tensor(side=20)[:, : theirs.input_channels]
    torch.testing.assert_close(theirs.model.eval()(images), network(run)(images))


def foreign(name):
    from spandrel.architectures import ESRGAN, RCAN, SPAN, DnCNN, SwinIR

    return {
        "SPAN": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2),
        "RCAN": lambda: RCAN.RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=16),
        "SwinIR": lambda: SwinIR.SwinIR(
            embed_dim=12, depths=[2], num_heads=[2], window_size=4, upscale=3, upsampler="pixelshuffle"
        ),
        "unshuffling": lambda: ESRGAN.ESRGAN(in_nc=12, num_filters=8, num_blocks=1, shuffle_factor=2),
        "denoiser": lambda: DnCNN.DnCNN(in_nc=3, out_nc=3, nc=8, nb=3),
    }[name]()


@needs_spandrel
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["SPAN", "RCAN", "SwinIR", "unshuffling", "denoiser"])
def test_any_weights_that_spandrel_reads_are_a_model(tmp_path, name):
    import spandrel

    state = foreign(name).state_dict()
    torch.save({"params_ema": state}, tmp_path / "other.pth")
    save_file({key: value.clone() for key, value in state.items()}, tmp_path / "other.safetensors")
    succeed("export", tmp_path / "other.pth", tmp_path / "ours.safetensors")
    assert load_file(tmp_path / "ours.safetensors").keys() == state.keys()
    image = photo("coffee")[100:137, 200:251]
    theirs = spandrel.ModelLoader().load_from_file(tmp_path / "other.pth")
    expected = (
        255 * theirs(torch.from_numpy(image.copy()).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0).numpy()
    )
    for file in ("other.pth", "other.safetensors", "ours.safetensors"):
        assert np.abs(Model(tmp_path / file).upscale(image) - expected).max() < 0.51


@needs_spandrel
@pytest.mark.parametrize("name", ["SPAN", "RCAN"])
def test_they_can_be_fine_tuned_resumed_and_handed_back(tmp_path, photos, name):
    import spandrel

    torch.save(foreign(name).state_dict(), tmp_path / "other.pth")
    before = json.loads(succeed("evaluate", tmp_path / "other.pth", photos, "--json").out)["images"][
        "chelsea"
    ]
    run = train(
        tmp_path / "run",
        photos,
        f"init_from={tmp_path / 'other.pth'}",
        "ema_decay=0.5",
        "optim.generator.learning_rate=3e-3",
    )
    # RCAN would have multiplied the degenerator's output by 255 before its loss was taken.
    assert metrics(run)[0]["train/degenerator/psnr"] > 25
    succeed("train", f"resume={run}", "steps=30")
    assert (summary(run)["skipped_steps"], summary(run)["psnr"] > before["psnr"]) == (0, True)
    theirs = spandrel.ModelLoader().load_from_file(run / "generator.safetensors")
    torch.testing.assert_close(theirs.model.eval()(photo_tensor()), network(run)(photo_tensor()))
    succeed("export", run, tmp_path / "model.onnx")


@needs_spandrel
def test_an_architecture_trains_from_scratch(tmp_path, photos):
    words = ("generator=spandrel", "color=rgb", "scale=3", "+generator.arguments.feature_channels=8")
    assert summary(train(tmp_path / "run", photos, *words))["skipped_steps"] == 0
    assert "The nearest is SwinIR" in refusal(
        *tiny(tmp_path / "other", photos, *words, "generator.architecture=swinir")
    )
    torch.save({"a": torch.ones(1)}, tmp_path / "unknown.pth")
    assert "spandrel does not know it" in refusal("evaluate", tmp_path / "unknown.pth", photos)
