"""Against real spandrel. CI runs these where it is installed."""

import json

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from cycletrain import Model
from cycletrain.config.defaults import CONF_DIR
from cycletrain.networks import Spandrel
from cycletrain.runs.conventions import layout_of
from cycletrain.runs.weights import SavedNetwork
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "millions"), [("swinir_m", 11.9), ("hat_s", 9.6), ("realplksr", 7.4)])
def test_named_sizes_have_their_published_numbers_of_parameters(name, millions):
    node = yaml.safe_load((CONF_DIR / f"generator/{name}.yaml").read_text())
    parameters = Spandrel(node["architecture"], 3, 4, node["arguments"]).parameters()
    assert round(sum(parameter.numel() for parameter in parameters) / 1e6, 1) == millions


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["SwinIR", "HAT"])
def test_transformers_train_with_their_default_window_and_take_any_size(tmp_path, photos, name):
    import spandrel

    words = ("generator=spandrel", f"generator.architecture={name}", "recipe=supervised", "steps=1")
    small = "+generator.arguments={embed_dim:30,depths:[2],num_heads:[2]}"
    run = train(tmp_path / "run", photos, *words, small, "patch_size=18", "batch_size=1")
    ours, theirs = network(run), spandrel.ModelLoader().load_from_file(run / "generator.safetensors")
    for height, width in ((1, 3), (17, 33)):
        image = torch.rand(1, 3, height, width)
        torch.testing.assert_close(ours(image).clamp(0, 1), theirs(image))


@pytest.mark.filterwarnings("ignore")
def test_a_named_size_loads_weights_from_another_patch_size_and_scale(tmp_path, photos):
    from spandrel.architectures.SwinIR import SwinIR

    small = {"embed_dim": 12, "depths": [2], "num_heads": [2]}
    state = SwinIR(
        img_size=16, window_size=8, mlp_ratio=2, upscale=4, upsampler="pixelshuffle", **small
    ).state_dict()
    torch.save({"params": state}, tmp_path / "x4.pth")
    words = (f"init_from={tmp_path / 'x4.pth'}", "recipe=supervised", "steps=1", "batch_size=1")
    sized = ["generator=swinir_m", *(f"generator.arguments.{key}={value}" for key, value in small.items())]
    for name, more in (("named", sized), ("x2", ["scale=2", "partial_weights=true"])):
        first = load_file(train(tmp_path / name, photos, *words, *more) / "initial/generator.safetensors")
        assert all(first[key].equal(state[key]) for key in first if "attn_mask" not in key)
        assert ("upsample.2.weight" in first) == (name == "named")


@pytest.mark.parametrize("scale", [2, 4, 8])
def test_esrgans_old_names_load_into_rrdb(tmp_path, scale):
    import spandrel
    from spandrel.architectures.ESRGAN import ESRGAN

    shape = {"in_nc": 12, "shuffle_factor": 2} if scale == 2 else {"scale": scale}
    torch.save(ESRGAN(num_filters=8, num_blocks=2, **shape).state_dict(), file := tmp_path / "old.pth")
    node = {"_target_": "cycletrain.networks.RRDB", "channels": 3, "scale": scale, "width": 8, "depth": 2}
    state = torch.load(file)
    saved = SavedNetwork(file, "generator", node | layout_of(state, node), scale, "rgb", state, plain=True)
    image = photo_tensor(side=9)
    expected = spandrel.ModelLoader().load_from_file(file)(image)
    torch.testing.assert_close(saved.rebuild(trust=False)(image).clamp(0, 1), expected)
