"""Against real spandrel. CI runs these where it is installed."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cycletrain import Model
from tests.cli.test_export import HAS_SPANDREL, SMALL, network
from tests.support import metrics, photo, photo_tensor, refusal, succeed, summary, tiny, train

pytestmark = pytest.mark.skipif(not HAS_SPANDREL, reason="needs the spandrel extra")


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
        "denoiser": lambda: DnCNN.DnCNN(in_nc=3, out_nc=3, nc=8, nb=17),
    }[name]()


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
    start, first = metrics(run)[:2]
    assert (start["step"], first["train/degenerator/psnr"] > 25) == (0, True)
    succeed("train", f"resume={run}", "steps=30")
    assert (summary(run)["skipped_steps"], summary(run)["psnr"] > before["psnr"]) == (0, True)
    theirs = spandrel.ModelLoader().load_from_file(run / "generator.safetensors")
    torch.testing.assert_close(theirs.model.eval()(photo_tensor()), network(run)(photo_tensor()))
    succeed("export", run, tmp_path / "model.onnx")


def test_an_architecture_trains_from_scratch(tmp_path, photos):
    words = ("generator=spandrel", "color=rgb", "scale=3", "+generator.arguments.feature_channels=8")
    assert summary(train(tmp_path / "run", photos, *words))["skipped_steps"] == 0
    assert "The nearest is SwinIR" in refusal(
        *tiny(tmp_path / "other", photos, *words, "generator.architecture=swinir")
    )
    assert "need color=rgb" in refusal(*tiny(tmp_path / "other", photos, "generator=spandrel", "color=luma"))
    torch.save(foreign("denoiser").state_dict(), tmp_path / "x1.pth")
    denoiser = f"init_from={tmp_path / 'x1.pth'}"
    assert "the input would be the target itself" in refusal(*tiny(tmp_path / "other", photos, denoiser))
    assert summary(train(tmp_path / "x1", photos, denoiser, "degradation=classic"))["skipped_steps"] == 0
    torch.save({"a": torch.ones(1)}, tmp_path / "unknown.pth")
    assert "spandrel does not know it" in refusal("evaluate", tmp_path / "unknown.pth", photos)
