import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cycletrain import Model
from tests.support import NARROW, photo, refusal, save_image, succeed, train, weights


@pytest.fixture(scope="module")
def runs(tmp_path_factory, photos):
    """A smooth run, and a textured one whose init_from has since been deleted."""
    folder = tmp_path_factory.mktemp("blend")
    smooth = train(folder / "gone", photos, "recipe=supervised", "scale=2", *NARROW)
    textured = train(folder / "textured", photos, "experiment=texture_cpu", f"init_from={smooth}")
    return shutil.move(smooth, folder / "smooth"), textured


def test_the_ends_are_the_two_models_and_between_them_the_weights_mix(tmp_path, runs):
    smooth, textured = runs
    image = photo("chelsea")[:40, :40]
    ends = [Model(run).upscale(image) for run in runs]
    assert (ends[0] != ends[1]).any()
    for share, expected in enumerate(ends):
        for model in (textured, textured / "best", textured / "last.ckpt")[: 3 - 2 * share]:
            assert np.array_equal(Model(model, blend=share).upscale(image), expected)

    succeed("export", textured, tmp_path / "mixed.safetensors", "--blend", 0.25)
    a, b = (weights(run)["generator"] for run in runs)
    expected = {key: 0.75 * a[key] + 0.25 * b[key] for key in a}
    torch.testing.assert_close(load_file(tmp_path / "mixed.safetensors"), expected)

    save_image(tmp_path / "in/cat.png", image)
    ways = {
        "file": [tmp_path / "mixed.safetensors"],
        "run": [textured, "--blend=0.25"],
        "named": [textured / "generator.safetensors", "--blend=0.25", "--blend-with", smooth],
    }
    for name, (model, *words) in ways.items():
        succeed("upscale", model, tmp_path / "in", tmp_path / name, *words)
    assert len({(tmp_path / name / "cat.png").read_bytes() for name in ways}) == 1
    scores = [
        succeed("evaluate", model, tmp_path / "in", "--json", *words).out for model, *words in ways.values()
    ]
    assert json.loads(scores[0]) == json.loads(scores[1])


def test_a_resumed_copy_still_blends_with_the_first_weights(tmp_path, runs):
    succeed("train", f"resume={runs[1]}", f"run_dir={tmp_path}", "steps=5")
    torch.testing.assert_close(weights(tmp_path / "initial"), weights(runs[0]), rtol=0, atol=0)


def test_what_cannot_be_blended_is_refused(tmp_path, photos, runs):
    smooth, textured = runs
    other = train(tmp_path / "other", photos, "recipe=supervised", "scale=2", "generator.width=4", "steps=1")
    for (model, *words), message in {
        (smooth, "--blend=0.5"): "Name the smooth model with --blend-with",
        (textured, "--blend=50"): "from 0 to 1",
        (textured, "--blend=nan"): "from 0 to 1",
        (textured, f"--blend-with={smooth}"): "needs --blend",
        (textured, "--blend=0.5", f"--blend-with={other}"): "cannot be blended",
        ("bicubic", "--scale=2", "--blend=0.5"): "bicubic has no weights",
    }.items():
        assert message in refusal("upscale", model, photos, tmp_path / "out", *words)
    kept = textured / "initial/generator.safetensors"
    assert "part of the model itself" in refusal("export", textured, kept, "--blend=0.5")
    assert not (tmp_path / "out").exists()
