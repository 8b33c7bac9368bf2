"""Export, and other people's weights and networks as far as that needs no spandrel."""

import importlib.util
import warnings

import numpy as np
import pytest
import torch

from cycletrain.runs.weights import read_model
from tests.support import ROOT, metrics, photo_tensor, refusal, succeed, tiny, train

HAS_SPANDREL = importlib.util.find_spec("spandrel") is not None
SMALL = ("generator.width=8", "generator.depth=1", "optim.generator.learning_rate=0.01")


def network(model, role="generator", trust=False):
    return read_model(model)[role].rebuild(trust=trust).eval()


@pytest.mark.parametrize(
    ("words", "role"),
    [
        (["generator=rrdb", "scale=3"], "generator"),
        (["degenerator=blur"], "degenerator"),
    ],
)
@pytest.mark.slow
def test_onnx_equals_pytorch_at_other_sizes(tmp_path, photos, words, role):
    import onnxruntime

    run = train(tmp_path / "run", photos, *words, *SMALL)
    succeed("export", run / f"{role}.safetensors", tmp_path / "new/model.onnx")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.onnx"]
    assert str(ROOT).encode() not in (tmp_path / "new/model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "new/model.onnx")
    for images in (photo_tensor(side=20)[:1], photo_tensor(side=72)[..., :44]):
        found = session.run(None, {"input": images.contiguous().numpy()})[0]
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
    images = photo_tensor()
    torch.testing.assert_close(network(tmp_path / "model.safetensors")(images), network(run)(images))
    assert "part of the model itself" in refusal("export", run, run / "degenerator.safetensors")
    assert "belongs to a run" in refusal("export", run, run / "best/generator.safetensors")
    assert "must end in" in refusal("export", run, tmp_path / "model.bin")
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
